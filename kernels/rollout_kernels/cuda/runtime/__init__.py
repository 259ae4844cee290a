"""All that the backend asks of a GPU. It is narrow so that the tests can run the whole backend on the host."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollout_kernels.frameworks.views import FLOAT_BYTES

ITEM_BYTES = FLOAT_BYTES | {"int32": 4, "int64": 8, "int8": 1}


class Pointer(NamedTuple):
    """Kernels are compiled for addresses that are multiples of 16."""

    address: int
    dtype: str

    def plus(self, elements: int) -> "Pointer":
        return Pointer(self.address + elements * ITEM_BYTES[self.dtype], self.dtype)

    def cast(self, dtype: str) -> "Pointer":
        return Pointer(self.address, dtype)


class Launch(NamedTuple):
    """A Triton kernel call. `args` are its leading parameters; `constants` are the rest, except PDL."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Pointer | int | None, ...]
    constants: dict[str, Any]
    warps: int
    stages: int


def launch(
    kernel: Any, grid: tuple[int, ...], *args: Pointer | int | None, warps: int = 4, stages: int = 1, **constants: Any
) -> Launch:
    return Launch(kernel, grid, args, constants, warps, stages)


class Call(NamedTuple):
    """Has another library queue work on the runtime's stream."""

    action: Callable[[], None]


class BlasGemm(NamedTuple):
    """out[rows, width] = inputs[rows, depth] @ weight[width, depth].T, accumulated in float32 by cuBLAS."""

    out: Pointer
    inputs: Pointer
    weight: Pointer
    rows: int
    width: int
    depth: int
    scratch: Pointer
    add: bool  # to what `out` holds
    scales: tuple[Pointer, Pointer] | None = None  # under FP8: the inputs' [blocks, rows], and the weight's


GEMM_SCRATCH_BYTES = 32 << 20  # what cuBLAS asks for on Hopper

Program = Sequence[Launch | BlasGemm | Call]


class DeviceProperties(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # the most that one block can have
    memory: int
    granularity: int  # of mapped memory
    has_blockwise_blas: bool = False  # cuBLAS multiplies FP8 with a scale for each block
    cuda_version: int = 12030  # of the driver: 12030 for CUDA 12.3

    @property
    def overlaps_kernels(self) -> bool:
        return self.capability >= 90 and self.cuda_version >= 12030  # since which graphs can hold such launches


class Runtime(Protocol):
    """One stream on one GPU. Every other method is called inside `active()`."""

    properties: DeviceProperties
    stream: int
    timeout: float | None  # on every wait, if the queued work depends on other ranks
    watch: Callable[[], None] | None  # called again and again during such a wait, which it may end by raising
    aborts: list[Callable[[], None]]  # called when that runs out, and on closing

    def active(self) -> AbstractContextManager[None]: ...

    def free_bytes(self) -> int: ...

    def reserve(self, size: int) -> int:
        """Address space with no memory behind it, kept until `close`."""

    def map(self, address: int, size: int) -> bool:
        """Put memory behind reserved addresses. False if the device has too little."""

    def unmap(self, address: int, size: int) -> None:
        """Undo one `map`, if it took place. Queued work must have finished."""

    def host_words(self, count: int) -> tuple[np.ndarray, Pointer]:
        """Host memory that kernels can write, as int32."""

    def upload(self, address: int, array: np.ndarray) -> None:
        """Queue a copy of a contiguous array, which the caller may change at once."""

    def copy(self, address: int, source: int, size: int) -> None:
        """Queue a copy between host or GPU addresses. The source must stay as it is until the copy is done."""

    def download(self, address: int, array: np.ndarray) -> None:
        """Wait for queued work and fill the array."""

    def follow(self, stream: int, ordinal: int) -> None:
        """Make later work wait for what is now queued on a stream of that GPU."""

    def compile(self, programs: Iterable[Program]) -> None:
        """Get kernels ready ahead of their first run, many at once."""

    def run(self, program: Program) -> None: ...

    def capture(self, program: Program) -> Callable[[], None]:
        """A graph, as a function that queues it."""

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work queued so far."""

    def close(self) -> None: ...
