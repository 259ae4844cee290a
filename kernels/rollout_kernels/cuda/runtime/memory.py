"""Addresses stay, memory comes and goes: graphs outlive a sleep, and nothing is sized in advance."""

import math
import os
import weakref
from collections.abc import Callable

from rollout_kernels.cuda.runtime import ITEM_BYTES, Pointer, Runtime
from rollout_kernels.frameworks import imported_frameworks

SLAB_BYTES = 256 << 20  # mapping costs about the same for any size up to this
DRIVER_BYTES = 256 << 20  # left free, for the kernels and graphs that the driver loads later


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def on_drop(owner: object, close: Callable[[], None]) -> "weakref.finalize[[], object]":
    """Not in a forked process, which owns nothing on the GPU, nor at exit, when the driver may be gone."""
    process = os.getpid()
    finalizer = weakref.finalize(owner, lambda: close() if os.getpid() == process else None)
    finalizer.atexit = False
    return finalizer


class Arena:
    """A range of addresses whose first `size` bytes have memory behind them."""

    def __init__(self, runtime: Runtime, capacity: int) -> None:
        self.address = runtime.reserve(round_up(capacity, runtime.properties.granularity))
        self.slabs: list[tuple[int, int]] = []  # start and size. An interrupted call may leave some past `size`.
        self.size = 0


class Layout:
    """Hands out aligned pieces of a range of addresses."""

    def __init__(self, address: int) -> None:
        self._address = address
        self.size = 0

    def take(self, dtype: str, *shape: int) -> Pointer:
        pointer = Pointer(self._address + self.size, dtype)
        self.size += round_up(math.prod(shape) * ITEM_BYTES[dtype], 256)
        return pointer


class DeviceMemory:
    """One engine's arenas, under one budget."""

    def __init__(self, runtime: Runtime, ordinal: int, max_memory: int | None) -> None:
        self._runtime = runtime
        self._ordinal = ordinal
        self._max_memory = max_memory
        self._arenas: list[Arena] = []
        self.expert_buffers = 0  # bytes that DeepEP holds for the engine

    @property
    def held(self) -> int:
        return sum(arena.size for arena in self._arenas) + self.expert_buffers

    def has_room(self, size: int) -> bool:
        return self._room(size) >= size

    def empty_trainers_caches(self) -> None:
        for framework in imported_frameworks():
            framework.empty_cache(self._ordinal)

    def arena(self) -> Arena:
        self._arenas.append(Arena(self._runtime, self._runtime.properties.memory))
        return self._arenas[-1]

    def require(self, arena: Arena, size: int, purpose: str) -> None:
        """Grow to `size` bytes, or raise and stay as it was."""
        missing = round_up(size, self._runtime.properties.granularity) - arena.size
        if missing > 0 and not (self.has_room(missing) and self._map(arena, missing)):
            cap = "" if self._max_memory is None else f" within max_memory={self._max_memory}"
            raise MemoryError(
                f"{purpose} need {missing / 2**20:.0f} MiB, but gpu:{self._ordinal} has room for only "
                f"{self._room(missing) / 2**20:.0f} MiB{cap}"
            )

    def grow(self, arena: Arena, size: int) -> None:
        """Grow by at least a slab to at least `size` bytes, or by as much as there is."""
        missing = size - arena.size
        if missing > 0:
            wanted = round_up(max(missing, SLAB_BYTES), self._runtime.properties.granularity)
            if slab := min(wanted, self._room(wanted)):
                self._map(arena, slab)

    def release(self, arena: Arena) -> None:
        arena.size = 0
        self._trim(arena)

    def release_all(self, keep: Arena | None = None) -> None:
        self._runtime.mark()()
        for arena in self._arenas:
            if arena is not keep:
                self.release(arena)

    def close(self) -> None:
        with self._runtime.active():
            self.release_all()
        self._runtime.close()

    def _room(self, wanted: int) -> int:
        allowed = (self._max_memory or self._runtime.properties.memory) - self.held
        free = self._runtime.free_bytes() - DRIVER_BYTES
        if free < min(wanted, allowed):
            self.empty_trainers_caches()
            free = self._runtime.free_bytes() - DRIVER_BYTES
        granularity = self._runtime.properties.granularity
        return max(min(allowed, free), 0) // granularity * granularity

    def _map(self, arena: Arena, slab: int) -> bool:
        self._trim(arena)
        arena.slabs.append((arena.size, slab))
        if mapped := self._runtime.map(arena.address + arena.size, slab):
            arena.size += slab
        else:
            arena.slabs.pop()
        return mapped

    def _trim(self, arena: Arena) -> None:
        while arena.slabs and arena.slabs[-1][0] >= arena.size:
            start, size = arena.slabs[-1]
            self._runtime.unmap(arena.address + start, size)
            arena.slabs.pop()
