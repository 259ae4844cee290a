"""The contract between the engine and a device: the memory that a model runs in, and its steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollout_kernels.interface.batch import Batch, SamplerOutput
from rollout_kernels.interface.copies import Copy
from rollout_kernels.interface.sequence_table import Ints


class Limits(NamedTuple):
    request_slots: int  # most sequences that run at once
    prefill_tokens: int  # most tokens in a step
    token_budget: int  # a step of up to this many tokens takes little longer than reading the weights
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


class Peer(Protocol):
    """Host messages to and from another engine. Every method raises if that engine is gone or silent."""

    timeout: float

    def send(self, message: Any) -> None:
        """Send a JSON value."""

    def receive(self, kind: Any = Any) -> Any:
        """The next message, which must be of that type."""

    def send_array(self, array: np.ndarray) -> None: ...

    def receive_into(self, array: np.ndarray) -> None:
        """Fill it with the bytes of the next array sent."""

    def check(self) -> None:
        """Never waits."""


class Channel(Protocol):
    """Carries pages one way, from one engine's cache to another's. Both make the same calls, each with its own pages.

    `receive` and `finish` may run on another thread, while the backend runs steps that do not use those pages.
    """

    def follow(self) -> None:
        """Have later transfers wait for the work that the backend has queued so far."""

    def send(self, layer: int, pages: Ints) -> None: ...

    def receive(self, layer: int, pages: Ints) -> None: ...

    def finish(self) -> None:
        """Wait for the transfers so far."""

    def store(self) -> None:
        """On the backend's thread. Pages that were received and finished are in the cache afterwards."""

    def close(self) -> None:
        """Needs nothing from the other engine. Afterwards nothing more is written to the cache."""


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

    def fingerprint(self) -> str:
        """A hash of the weights as they are stored."""

    def transport(self) -> Callable[[Peer, bool], Channel]:
        """What opens a channel with a peer, as the sender or not. Raises `ImportError` if its library cannot load."""

    def acquire_workspace(self) -> None:
        """Take what `run` needs besides weights and pages, unless it is held already."""

    def connect(self) -> None:
        """With several ranks, take what they talk through, unless it is held already. Collective, as `run`,
        `release` and `close` then are; called once every rank has its workspace."""

    def grow_cache(self, pages: int) -> int:
        """Try to hold `pages` pages, keeping their contents. Returns how many are held, which may be more or fewer."""

    def run(self, batch: Batch) -> Callable[[], SamplerOutput]:
        """Queue a step. The function returned waits for it, and gives the tokens that it drew."""

    def release(self, keep_weights: bool) -> None:
        """Wait for queued steps, then give back the cache, the workspace and, unless they are kept, the weights."""

    def memory(self) -> Memory: ...

    def close(self) -> None:
        """Give back everything, for good."""
