"""A trainer's process group, as much of it as the engine borrows."""

import importlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import numpy as np

from rollout_kernels.frameworks import Framework, framework_of, imported_frameworks

Result = TypeVar("Result")


class Store(Protocol):
    """The key-value server through which the group's ranks found each other."""

    def set(self, key: str, value: str) -> None: ...

    def get(self, key: str) -> bytes:
        """Blocks until the key is set, for as long as the trainer has allowed."""

    def add(self, key: str, amount: int) -> int:
        """Never waits: a missing key counts as 0."""


class ProcessGroup(Protocol):
    native: Any  # the framework's own object
    rank: int
    global_ranks: list[int]
    store: Store

    def split(self, size: int, nonce: int, timeout: float) -> "ProcessGroup | None":
        """A new group of this rank's run of `size`, if it can be made. Collective, with one random 24-bit `nonce`."""

    def sum(self, values: np.ndarray, timeout: float) -> np.ndarray:
        """All-reduce. May overwrite `values`. Raises `ConnectionError` or `TimeoutError` if a rank is gone."""

    def destroy(self) -> None:
        """Only for a group that `split` made."""


def borrow(native: Any, model: Any = None) -> ProcessGroup:
    """None stands for all ranks, in the model's framework if both have a group. Raises `ValueError`."""
    if native is not None:
        framework = framework_of(native)
        if framework is None or not _module(framework).is_group(native):
            raise ValueError(f"group must be a Paddle or PyTorch process group that has this rank, not {native!r:.80}")
        return _module(framework).BorrowedGroup(native)
    for framework in filter(None, [framework_of(model), *imported_frameworks()]):
        if (world := _module(framework).world()) is not None:
            return borrow(world)
    raise ValueError(
        "there is no process group: start with paddle.distributed.launch or torchrun, and call "
        "paddle.distributed.init_parallel_env() or torch.distributed.init_process_group() first"
    )


def world_ranks() -> list[int]:
    """This process's global rank, in each framework whose process group has started."""
    modules = map(_module, imported_frameworks())
    return [module.dist.get_rank() for module in modules if module.world() is not None]


def within(timeout: float, call: Callable[[], Result]) -> Result:
    """For a framework's call that waits for other ranks and takes no time limit. A late one is left to its thread."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout)
    if not outcome.done():
        raise TimeoutError(f"the trainer's process group did not answer in {timeout:g} s")
    if error := outcome.exception():
        raise ConnectionError(f"the trainer's process group failed: {error}") from error
    return outcome.result()


def _module(framework: Framework) -> Any:
    return importlib.import_module(f"{__package__}.{framework.LAYOUT}.group")
