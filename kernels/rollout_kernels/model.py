"""What a backend knows about a model: its weights, its sizes, and the ops that it is wired from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rollout_kernels.batch import Floats

if TYPE_CHECKING:
    from rollout_kernels.vision import VisionSpec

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


class LatentWeights(NamedTuple):
    down: Weight  # to the queries or their latent, then the latent that is cached, then the rotated part of the key
    query: tuple[Weight, Weight] | None  # the norm of the queries' latent, and the projection from it
    norm: Weight
    up: Weight  # [heads * (key_dim + value_dim), rank]: each head's unrotated key, then its value


class Experts(NamedTuple):
    """One layer's mixture. Its experts' matrices are stacked along their rows, those that this rank holds only."""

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


class Latent(NamedTuple):
    """Attention over one compressed vector a token, which all heads share. `head_dim` channels more are rotated."""

    rank: int  # of that vector
    query_rank: int  # 0 if the queries are projected in one step
    key_dim: int  # the channels of a head's query and key that are not rotated
    value_dim: int
    norm_eps: float


class Ops(Protocol):
    """One step's operations, each as large as what a GPU fuses. Only the backend looks inside the activations.

    `hidden` is the residual stream. An op may overwrite its inputs and the last result of the same op. What is
    multiplied by an FP8 weight is first rounded to FP8 too, with a scale for each token and FP8_BLOCK channels.
    """

    @property
    def decoding(self) -> bool: ...

    @property
    def runs_last_layer(self) -> bool:
        """False if the step may end once the cache is full: it is prefill, and nobody needs its experts or routing."""

    @property
    def has_images(self) -> bool:
        """The step has `Visuals`, here or on a rank that shares its experts."""

    def embed(self, table: Weight) -> Any:
        """Start the residual stream. A finished seat gets any finite or non-finite values: nothing reads them."""

    def place_images(self, hidden: Any) -> Any:
        """Run the step's rounds, so that features replace the placeholders' embeddings."""

    def project_qkv(
        self, hidden: Any, norm: Weight, qkv: Linear, head_norms: tuple[Weight, Weight] | None, layer: int
    ) -> Any:
        """RMS norm, project to all queries, keys, then values, RMS norm each query and key head, and rotate.

        Writes the keys and values to the cache, except those of finished seats, and returns the queries.
        """

    def project_latent(self, hidden: Any, norm: Weight, weights: LatentWeights, layer: int) -> Any:
        """`project_qkv` for latent attention. The queries absorb the keys' half of `up`, and so meet the latent."""

    def attend(self, queries: Any, layer: int) -> Any:
        """One softmax over each token's span and its shared span."""

    def expand_values(self, attended: Any, up: Weight) -> Any:
        """From each head's mean latent to its value."""

    def project_gated(self, hidden: Any, norm: Weight, gate_up: Linear) -> Any:
        """RMS norm, project to all gates and then all ups, and return silu(gate) * up."""

    def add_projection(self, hidden: Any, inputs: Any, linear: Linear) -> Any:
        """Return the residual stream plus the projection of `inputs`, summed over the tensor shard."""

    def add_experts(self, hidden: Any, norm: Weight, experts: Experts, image_experts: Experts | None) -> Any:
        """RMS norm, and return the residual stream plus the mixture's result. A finished seat goes to no expert.

        With `image_experts`, split the rows by modality and merge their results. The shared MLP serves both.
        """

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
    vision: "VisionSpec | None" = None
    vocab_limit_is_guess: bool = False

    @property
    def key_width(self) -> int:
        """Of one head, as `attend` sees it. A latent key's first `value_width` channels also serve as its value."""
        return self.latent.rank + self.head_dim if self.latent else self.head_dim

    @property
    def value_width(self) -> int:
        return self.latent.rank if self.latent else self.head_dim

    @property
    def slot_width(self) -> int:
        """Numbers cached for one token in one layer."""
        return self.key_width if self.latent else 2 * self.kv_heads * self.head_dim

    @property
    def score_scale(self) -> float:
        return self.scales.attention * (self.head_dim + (self.latent.key_dim if self.latent else 0)) ** -0.5
