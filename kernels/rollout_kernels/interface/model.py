"""What a backend knows about a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rollout_kernels.interface.layers import (
    MLAConfig,
    MoEConfig,
    Rotary,
    Scales,
    Weight,
)
from rollout_kernels.interface.ops import Ops
from rollout_kernels.interface.vision import VisionSpec


@dataclass(frozen=True)
class ModelSpec:
    """All that a backend knows about a model. Heads and MLP sizes are this rank's."""

    dtype: str  # "bfloat16", "float16" or "float32"
    layers: int
    hidden_size: int
    intermediate_size: int  # of the widest MLP that is not a routed expert
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    vocab_limit: int
    max_pages: int  # the width of the page table
    norm_eps: float
    rotary: Rotary
    weights: Sequence[Weight]
    forward: Callable[[Ops], None]  # up to the last norm
    head: Weight
    moe: MoEConfig | None = None
    scales: Scales = field(default_factory=Scales)
    padding_idx: int | None = None  # a token that is embedded as zeros, as by a Paddle embedding
    mla: MLAConfig | None = None  # then there is one KV head
    quantization: str | None = None
    vision: VisionSpec | None = None
    vocab_limit_is_guess: bool = False

    @property
    def key_width(self) -> int:
        """Of one head, as `attend` sees it. A latent key's first `value_width` channels also serve as its value."""
        return self.mla.rank + self.head_dim if self.mla else self.head_dim

    @property
    def value_width(self) -> int:
        return self.mla.rank if self.mla else self.head_dim

    @property
    def slot_width(self) -> int:
        """Numbers cached for one token in one layer."""
        return self.key_width if self.mla else 2 * self.kv_heads * self.head_dim

    @property
    def score_scale(self) -> float:
        return self.scales.attention * (self.head_dim + (self.mla.key_dim if self.mla else 0)) ** -0.5
