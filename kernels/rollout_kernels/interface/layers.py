"""The weights and settings that a model's layers are made of."""

from dataclasses import dataclass
from typing import NamedTuple

from rollout_kernels.interface.sequence_table import Floats

FP8_BLOCK = 128  # a scale covers this many channels of a token, and at most this many rows and columns of a weight


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that the backend stores for the model. Matrices are [out, in]."""

    name: str
    shape: tuple[int, ...]
    dtype: str | None = None  # if not the model's
    # Of an FP8 matrix. Each copy into it starts new blocks, so a scale is stored for every so many rows.
    scale_rows: int = 0


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None = None


class MLAWeights(NamedTuple):
    down: Weight  # to the queries or their latent, then the latent that is cached, then the rotated part of the key
    query: tuple[Weight, Weight] | None  # the norm of the queries' latent, and the projection from it
    norm: Weight
    up: Weight  # [heads * (key_dim + value_dim), rank]: each head's unrotated key, then its value


class MoEWeights(NamedTuple):
    """One layer's MoE. Its experts' matrices are stacked along their rows, those that this rank holds only."""

    router: Weight  # [all experts, hidden]
    choice_bias: Weight | None  # float32; counts when experts are chosen, but not in their weights
    gate_up: Weight  # [local experts * 2 * size, hidden]: each expert's gates, then its ups
    down: Weight  # [local experts * hidden, size]
    shared: tuple[Linear, Linear] | None  # the gate_up and down of an MLP that every token goes through


class MoEConfig(NamedTuple):
    """Experts are scored by a float32 softmax over all, or a sigmoid of each, and a token takes the `top_k` highest."""

    layer_ids: frozenset[int]  # the other layers have a dense MLP
    experts: int
    top_k: int
    expert_size: int  # in a `ModelSpec`: this rank's part, of a text or an image expert, whichever is wider
    normalize: bool = True  # the chosen scores are divided by their sum, or by `least_sum` if that is more
    sigmoid: bool = False
    groups: int = 1  # of adjacent experts. A group ranks by the sum of its two highest,
    top_groups: int = 1  # and a token chooses only within this many.
    scale: float = 1.0  # multiplies the chosen experts' weights
    shared_size: int = 0  # of the one MLP that the shared experts form, over all ranks
    image_expert_size: int = 0  # of as many experts again, which serve images only, over all ranks

    @property
    def layers(self) -> int:
        return len(self.layer_ids)

    @property
    def least_sum(self) -> float:
        return 1e-20 if self.sigmoid else 1e-12


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float = 1.0  # of the scores, besides the usual 1 / sqrt(a key's channels)
    residual: float = 1.0  # of all that is added to the residual stream
    logits: float = 1.0


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Floats  # [head_dim / 2], radians per position
    scale: float  # multiplies cos and sin
    interleaved: bool  # rotates channels (2i, 2i + 1) rather than (i, i + head_dim / 2)


class MLAConfig(NamedTuple):
    """Multi-head latent attention: all heads share one compressed vector a token, and `head_dim` rotated channels."""

    rank: int  # of the compressed vector
    query_rank: int  # 0 if the queries are projected in one step
    key_dim: int  # the channels of a head's query and key that are not rotated
    value_dim: int
    norm_eps: float


class AttentionSpec(NamedTuple):
    """This rank's heads, and what the KV cache holds for a token: full keys and values, or with `mla` one latent."""

    heads: int
    kv_heads: int
    head_dim: int
    mla: MLAConfig | None = None  # then there is one KV head

    @property
    def query_width(self) -> int:
        """Of one head, as it is projected."""
        return self.head_dim + (self.mla.key_dim if self.mla else 0)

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


class LayerSpec(NamedTuple):
    """How one decoder layer computes, apart from its weights."""

    number: int
    attention: AttentionSpec
    rotary: Rotary  # layers that hold the same object share a step's cosines and sines
    norm_eps: float
    head_norms: bool = False
    moe_index: int | None = None  # among the layers that have a MoE. None if its MLP is dense
