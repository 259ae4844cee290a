"""What a backend knows about a model: its weights, its sizes, and the ops that it is wired from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rollout_kernels.batch import Floats


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that the backend stores for the model. Matrices are [out, in]."""

    name: str
    shape: tuple[int, ...]
    dtype: str | None = None  # if not the model's


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None = None


class Experts(NamedTuple):
    """One layer's mixture. Its experts' matrices are stacked along their rows, those that this rank holds only."""

    router: Weight  # [all experts, hidden]
    choice_bias: Weight | None  # float32; counts when experts are chosen, but not in their weights
    gate_up: Weight  # [held * 2 * size, hidden]: each expert's gates, then its ups
    down: Weight  # [held * hidden, size]
    shared: tuple[Linear, Linear] | None  # the gate_up and down of an MLP that every token goes through


class Routing(NamedTuple):
    """A float32 softmax over all experts, of which a token takes the `top_k` likeliest."""

    experts: int
    top_k: int
    normalize: bool  # their probabilities are divided by their sum, or by 1e-12 if that is more
    expert_size: int  # on this rank
    layers: int  # that have experts


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float = 1.0  # of the scores, besides head_dim ** -0.5
    residual: float = 1.0  # of all that is added to the residual stream
    logits: float = 1.0


class Rotary(NamedTuple):
    frequencies: Floats  # [head_dim / 2], radians per position
    scale: float  # multiplies cos and sin
    interleaved: bool  # rotates channels (2i, 2i + 1) rather than (i, i + head_dim / 2)


class Latent(NamedTuple):
    """Attention over one compressed vector a token, which all heads share. `head_dim` channels more are rotated."""

    rank: int  # of that vector
    query_rank: int  # 0 if the queries are projected in one step
    key_dim: int  # the channels of a head's query and key that are not rotated
    value_dim: int


class Ops(Protocol):
    """One step's operations, each as large as what a GPU fuses. Only the backend looks inside the activations.

    `hidden` is the residual stream. An op may overwrite its inputs and the last result of the same op.
    """

    @property
    def decoding(self) -> bool: ...

    @property
    def runs_last_layer(self) -> bool:
        """False if the step may end once the cache is full: it is prefill, and nobody needs its experts or routing."""

    def embed(self, table: Weight) -> Any:
        """Start the residual stream. A finished seat gets any finite or non-finite values: nothing reads them."""

    def project_qkv(
        self, hidden: Any, norm: Weight, qkv: Linear, head_norms: tuple[Weight, Weight] | None, layer: int
    ) -> Any:
        """RMS norm, project to all queries, keys, then values, RMS norm each query and key head, and rotate.

        Writes the keys and values to the cache, except those of finished seats, and returns the queries.
        """

    def attend(self, queries: Any, layer: int) -> Any:
        """One softmax over each token's span and its shared span, with scores scaled by head_dim ** -0.5."""

    def project_gated(self, hidden: Any, norm: Weight, gate_up: Linear) -> Any:
        """RMS norm, project to all gates and then all ups, and return silu(gate) * up."""

    def add_projection(self, hidden: Any, inputs: Any, linear: Linear) -> Any:
        """Return the residual stream plus the projection of `inputs`, summed over the tensor shard."""

    def add_experts(self, hidden: Any, norm: Weight, experts: Experts) -> Any:
        """RMS norm, and return the residual stream plus the mixture's result. A finished seat goes to no expert."""

    def sample(self, hidden: Any, norm: Weight, head: Weight) -> None:
        """RMS norm, project to float32 logits and draw each row's token, which its seat remembers."""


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
    forward: Callable[[Ops], None]
    routing: Routing | None = None
    scales: Scales = field(default_factory=Scales)
    blank_token: int | None = None  # is embedded as zeros, like the `padding_idx` of a Paddle embedding
    latent: Latent | None = None  # then there is one KV head
    quantization: str | None = None

    @property
    def slot_width(self) -> int:
        """Values cached for one token in one layer: its keys and values, or a latent key that also serves as value."""
        return self.latent.rank + self.head_dim if self.latent else 2 * self.kv_heads * self.head_dim
