"""What a backend knows about a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rollout_kernels.interface.layers import AttentionSpec, LayerSpec, MoEConfig, Rotary, Scales, Weight
from rollout_kernels.interface.ops import Ops
from rollout_kernels.interface.vision import VisionSpec


@dataclass(frozen=True)
class ModelSpec:
    """All that a backend knows about a model. Heads and MLP sizes are this rank's."""

    dtype: str  # "bfloat16", "float16" or "float32"
    layers: Sequence[LayerSpec]
    hidden_size: int
    intermediate_size: int  # of the widest MLP that is not a routed expert
    vocab_size: int
    vocab_limit: int
    max_pages: int  # the width of the page table
    norm_eps: float  # of the norms outside the layers
    weights: Sequence[Weight]
    forward: Callable[[Ops], None]  # up to the last norm
    head: Weight
    moe: MoEConfig | None = None
    scales: Scales = field(default_factory=Scales)
    padding_idx: int | None = None  # a token that is embedded as zeros, as by a Paddle embedding
    quantization: str | None = None
    vision: VisionSpec | None = None
    vocab_limit_is_guess: bool = False

    @cached_property
    def attention(self) -> AttentionSpec:
        """What all layers share, for one page table and one plan of attention serve them all."""
        if len(kinds := {layer.attention: layer.number for layer in self.layers}) > 1:
            found = "; ".join(f"layer {number} has {kind}" for kind, number in kinds.items())
            raise ValueError(f"the layers of a paged KV cache must share one page shape and head count, but {found}")
        return self.layers[0].attention

    @cached_property
    def rotaries(self) -> list[Rotary]:
        return list(dict.fromkeys(layer.rotary for layer in self.layers))

    @property
    def score_scale(self) -> float:
        return self.scales.attention * self.attention.query_width**-0.5
