"""Shares the host's GEMMs among threads that sleep when they wait.

OpenBLAS gives each of its threads a fixed part of a GEMM and spins until the last is done, so one thread that has
lost its core to another process holds up every GEMM. Here OpenBLAS runs on the calling thread alone, and a piece
goes to whichever thread is free. The pieces are the same whoever takes them, so results do not depend on timing.
"""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from rollout_kernels.paddle.runtime.mappings import can_map

SPARE_BYTES = 1 << 30  # of address space, to start a helper: OpenBLAS ends the process if it cannot map its buffer

Operands = tuple[np.ndarray, np.ndarray, np.ndarray]  # two factors and their GEMM
Multiply = Callable[[np.ndarray, np.ndarray, np.ndarray], object]


class OpenBlas:
    """NumPy's. Its number of threads is the whole process's, so it is restored when the last engine's step ends."""

    def __init__(self) -> None:
        module = sys.modules.get("numpy._core._multiarray_umath") or sys.modules["numpy.core._multiarray_umath"]
        library = ctypes.PyDLL(module.__file__)  # also finds the symbols of the libraries that it links to
        # As NumPy 2's wheels, NumPy 1's and distributions name them. Any other BLAS keeps its own threads.
        names = ("scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads64_", "openblas_{}_num_threads")
        name = next((name for name in names if hasattr(library, name.format("get"))), None)
        self.get_threads: Callable[[], int] = library[name.format("get")] if name else lambda: 1
        self.set_threads: Callable[[int], object] = library[name.format("set")] if name else lambda threads: None
        self._lock = threading.RLock()
        self._holders: dict[object, int] = {}  # and the number of threads to restore
        os.register_at_fork(after_in_child=self._forget_other_threads)

    def hold(self, holder: object) -> int:
        """Confine it to the calling thread. Returns how many threads it had."""
        return self._locked(self._hold, holder)

    def release(self, holder: object) -> None:
        self._locked(self._release, holder)

    def _locked(self, action: Callable[[object], Any], holder: object) -> Any:
        # On one line, or an exception from a debugger's or a test's trace function could skip the unlocking.
        with self._lock: return action(holder)  # noqa: E701  # fmt: skip

    def _hold(self, holder: object) -> int:
        self._holders[holder] = threads = next(iter(self._holders.values()), None) or self.get_threads()
        self.set_threads(1)
        return threads

    def _release(self, holder: object) -> None:
        if list(self._holders) == [holder]:
            self.set_threads(self._holders[holder])
        self._holders.pop(holder, None)

    def _forget_other_threads(self) -> None:
        self._lock = threading.RLock()
        for holder in list(self._holders):
            self.release(holder)


OPENBLAS = OpenBlas()


class Task(NamedTuple):
    multiply: Multiply
    pieces: Iterator[Operands]  # those that no thread has taken yet
    outcomes: SimpleQueue[Exception | None]  # of the pieces that helpers took


class Threads:
    """Helpers start when a GEMM first needs them, and end at `stop` or when this is dropped."""

    def __init__(self) -> None:
        self.count = 1  # with the caller's, as of the latest step
        self._helpers: list[threading.Thread] = []
        self._open_queue()

    def during(self, step: Callable[[], Any]) -> Any:
        try:
            self.count = OPENBLAS.hold(self)
            return step()
        finally:
            OPENBLAS.release(self)

    def share(self, multiply: Multiply, pieces: Sequence[Operands], threads: int) -> None:
        """Waits only for pieces that a helper has begun, and never for a helper to get a core."""
        task, left = Task(multiply, iter(pieces), SimpleQueue()), len(pieces)
        for helper in range(min(threads, left) - 1):
            if helper == len(self._helpers) and not self._add_helper():
                break
            self._tasks.put(task)
        for piece in task.pieces:
            multiply(*piece)
            left -= 1
        for _ in range(left):
            if error := task.outcomes.get():
                raise error

    def stop(self) -> None:
        OPENBLAS.release(self)  # in case Ctrl-C came just as a step was doing so
        self._dismiss()
        self._open_queue()
        while self._helpers:
            self._helpers.pop().join()

    def _open_queue(self) -> None:
        tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._tasks, self._dismiss = tasks, weakref.finalize(self, tasks.put, None)

    def _add_helper(self) -> bool:
        if not can_map(SPARE_BYTES):
            return False
        helper = threading.Thread(target=_help, args=[self._tasks], name="rollout-products", daemon=True)
        try:
            helper.start()
        except RuntimeError:  # the system has no more threads to give
            return False
        self._helpers.append(helper)
        return True


def _help(tasks: SimpleQueue[Task | None]) -> None:
    with np.errstate(all="ignore"):  # results report non-finite values
        for task in iter(tasks.get, None):
            # No variable keeps a piece: a daemon thread that frees a Paddle tensor at exit aborts the process.
            for outcome in map(_attempt, repeat(task.multiply), task.pieces):
                task.outcomes.put(outcome)
    tasks.put(None)  # for the next helper


def _attempt(multiply: Multiply, piece: Operands) -> Exception | None:
    try:
        multiply(*piece)
    except Exception as error:
        return error
    return None
