"""The weights and settings that a model's layers are made of."""

from dataclasses import dataclass
from typing import NamedTuple

from rollout_kernels.interface.batch import Floats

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
    gate_up: Weight  # [held * 2 * size, hidden]: each expert's gates, then its ups
    down: Weight  # [held * hidden, size]
    shared: tuple[Linear, Linear] | None  # the gate_up and down of an MLP that every token goes through


class Routing(NamedTuple):
    """A float32 softmax over all experts, or a sigmoid of each, of which a token takes the `top_k` highest."""

    experts: int
    top_k: int
    normalize: bool  # their scores are divided by their sum, or by `least_sum` if that is more
    expert_size: int  # on this rank; the larger, if there are image experts too
    layers: int  # that have experts
    sigmoid: bool = False
    groups: int = 1  # of adjacent experts. A group ranks by the sum of its two highest,
    top_groups: int = 1  # and a token chooses only within this many.
    scale: float = 1.0  # multiplies the chosen experts' weights

    @property
    def least_sum(self) -> float:
        return 1e-20 if self.sigmoid else 1e-12


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float = 1.0  # of the scores, besides the usual 1 / sqrt(a key's channels)
    residual: float = 1.0  # of all that is added to the residual stream
    logits: float = 1.0


class Rotary(NamedTuple):
    frequencies: Floats  # [head_dim / 2], radians per position
    scale: float  # multiplies cos and sin
    interleaved: bool  # rotates channels (2i, 2i + 1) rather than (i, i + head_dim / 2)


class MLAConfig(NamedTuple):
    """Attention over one compressed vector a token, which all heads share. `head_dim` channels more are rotated."""

    rank: int  # of that vector
    query_rank: int  # 0 if the queries are projected in one step
    key_dim: int  # the channels of a head's query and key that are not rotated
    value_dim: int
    norm_eps: float
