"""The contract between the engine and a device: the ops that models are wired from, and the memory they run in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rollout_kernels.batch import Batch, Drawn, Floats


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that the backend stores for the model, in the model's dtype. Matrices are [out, in]."""

    name: str
    shape: tuple[int, ...]


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None = None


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
        """Return the residual stream plus the projection of `inputs`."""

    def sample(self, hidden: Any, norm: Weight, head: Weight) -> None:
        """RMS norm, project to float32 logits and draw each row's token, which its seat remembers."""


@dataclass(frozen=True)
class ModelSpec:
    """All that a backend knows about a model."""

    dtype: str  # "bfloat16", "float16" or "float32"
    layers: int
    hidden_size: int
    intermediate_size: int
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


class Copy(NamedTuple):
    """Whole rows of a source tensor, bound for rows of a weight. A vector's rows are its elements."""

    source: int  # index into the tensors given with it
    transposed: bool  # the source is [in, out], so its columns are the rows meant here
    source_row: int
    rows: int
    target: Weight
    target_row: int
    verify: bool = False  # write nothing: the weight must already hold these values, once they are cast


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
    """Runs one model on one device. Built as `Backend(spec, device, max_memory)`, holding no device memory.

    A method that needs more memory than the device has, or than `max_memory` allows, raises `MemoryError` and
    holds no more than it did before.
    """

    limits: Limits

    def acquire_weights(self) -> None:
        """Take memory for the weights, unless it is held already. New memory holds garbage."""

    def write_weights(self, tensors: Sequence[Any], copies: Sequence[Copy]) -> list[Copy]:
        """Cast and copy from NumPy, Paddle or PyTorch tensors, after the work that their framework has queued.

        Verifying copies run last. Returns, once the tensors are no longer needed, the copies that failed: those
        with a value that is not finite after the cast, and verifying ones that differ.
        """

    def acquire_workspace(self) -> None:
        """Take what `run` needs besides weights and pages, unless it is held already."""

    def grow_cache(self, pages: int) -> int:
        """Try to hold `pages` pages, keeping their contents. Returns how many are held, which may be more or fewer."""

    def run(self, batch: Batch) -> Callable[[], Drawn | None]:
        """Queue a step. The function returned waits for it, and gives a decode step's tokens."""

    def release(self, keep_weights: bool) -> None:
        """Wait for queued steps, then give back the cache, the workspace and, unless they are kept, the weights."""

    def memory(self) -> Memory: ...

    def close(self) -> None:
        """Give back everything, for good."""
