"""Who may use an engine: the process that built it, one call at a time."""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rollout.errors import RolloutError

Method = TypeVar("Method", bound=Callable[..., Any])


class Guard:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._running: str | None = None  # the call
        self.serving = False
        self._queued: set[int] = set()  # threads
        self._process = os.getpid()

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def run(self, call: str, action: Callable[[], Any]) -> Any:
        """Other threads wait. Not a context manager, whose exit Ctrl-C could skip."""
        if self.forked:
            raise RolloutError(f"the engine belongs to process {self._process}: build another after a fork")
        if self._queued:
            time.sleep(0.001)  # locks are not fair, so a thread that steps would starve the others
        self._queued.add(threading.get_ident())
        with self.lock:
            self._queued.discard(threading.get_ident())
            if self.serving or self._running:  # this may be a signal handler, or a source of weights
                raise RolloutError(f"{call}() cannot run during {self._running or 'serve_prefill'}()")
            try:
                self._running = call
                return action()
            finally:
                self._running = None


def guarded(call: str) -> Callable[[Method], Method]:
    """For the methods of an object that has a `_guard`."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def run(self: Any, *args: Any, **options: Any) -> Any:
            return self._guard.run(call, lambda: method(self, *args, **options))

        return cast(Method, run)

    return decorate
