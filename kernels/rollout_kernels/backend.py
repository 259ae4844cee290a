"""The contract between the engine and a device: the memory that a model runs in, and its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rollout_kernels.batch import Batch, Drawn
from rollout_kernels.copies import Copy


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
