"""The contract between the engine and a device: the ops that models are wired from, and the memory they run in."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rollout_kernels.batch import Batch, Drawn, Floats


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


class Adapted(NamedTuple):
    """A source tensor that stands for `base + scale * left @ right`, a matrix or a stack of them.

    A copy forms that sum in float32, a tile at a time, and rounds it once.
    """

    base: Any
    left: Any
    right: Any
    scale: float

    def with_parts(self, parts: Iterable[Any]) -> "Adapted":
        base, left, right = parts
        return Adapted(base, left, right, self.scale)


def parts_of(source: Any) -> tuple[Any, ...]:
    """The tensor itself, or the base and the two factors of an `Adapted`."""
    return source[:3] if isinstance(source, Adapted) else (source,)


class Copy(NamedTuple):
    """Part of a source tensor, bound for whole rows of a weight. A vector's rows are its elements."""

    source: int  # index into the tensors given with it, any of which may be `Adapted`
    transposed: bool  # the source is [in, out], so its columns are the rows meant here
    source_row: int
    rows: int
    target: Weight
    target_row: int
    verify: bool = False  # write nothing: the weight must already hold these values, once they are cast
    source_column: int = 0  # the first of as many as the weight has
    source_matrix: int | None = None  # which one, if the source is a 3-D stack of matrices

    def oriented(self, parts: Sequence[Any]) -> Sequence[Any]:
        """The source's `parts_of`, with the factor that has the weight's rows before the one that has its columns."""
        return (parts[0], *parts[:0:-1]) if self.transposed else parts


class Limits(NamedTuple):
    seats: int  # most rows in a decode step
    prefill_tokens: int  # most tokens in a prefill step
    lag: int  # steps that may still be running while the next one is planned
    page_bytes: int  # over all layers


@dataclass(frozen=True)
class Memory:
    """Bytes of device memory held now."""

    weights: int = 0
    kv: int = 0
    expert_buffers: int = 0
    workspace: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.expert_buffers + self.workspace


class Backend(Protocol):
    """Runs one model on one device. Built as `Backend(spec, device, max_memory, ranks)`, holding no device memory.

    A method that needs more memory than the device has, or than `max_memory` allows, raises `MemoryError` and
    holds no more than it did before. One that waits for a dead or silent rank raises `ConnectionError` or
    `TimeoutError`.
    """

    limits: Limits
    exchange: str | None  # what carries tokens between expert ranks: "deep_ep", "nccl" or "collectives"

    def acquire_weights(self) -> None:
        """Take memory for the weights, unless it is held already. New memory holds garbage."""

    def write_weights(self, tensors: Sequence[Any], copies: Sequence[Copy]) -> list[Copy]:
        """Cast and copy from NumPy, Paddle or PyTorch tensors, after the work that their framework has queued.

        Verifying copies run last. Returns, once the tensors are no longer needed, the copies that failed: those
        with a value that is not finite after the cast, and verifying ones that differ.
        """

    def acquire_workspace(self) -> None:
        """Take what `run` needs besides weights and pages, unless it is held already."""

    def connect(self) -> None:
        """With several ranks, take what they talk through, unless it is held already. Collective, as `run`,
        `release` and `close` then are; called once every rank has its workspace."""

    def grow_cache(self, pages: int) -> int:
        """Try to hold `pages` pages, keeping their contents. Returns how many are held, which may be more or fewer."""

    def run(self, batch: Batch) -> Callable[[], Drawn | None]:
        """Queue a step. The function returned waits for it, and gives a decode step's tokens."""

    def release(self, keep_weights: bool) -> None:
        """Wait for queued steps, then give back the cache, the workspace and, unless they are kept, the weights."""

    def memory(self) -> Memory: ...

    def close(self) -> None:
        """Give back everything, for good."""
