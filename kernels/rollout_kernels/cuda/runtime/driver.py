"""The `Runtime` of a real GPU: the CUDA driver and cuBLAS."""

import ctypes
import functools
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from rollout_kernels.cuda.runtime import BlasGemm, Call, DeviceProperties, Launch, Pointer, Program
from rollout_kernels.cuda.runtime.blas import Blas, multiplies_in_blocks
from rollout_kernels.cuda.runtime.compiler import compile_launches, variant

STAGING_BYTES = 16 << 20
EVENTS = 16  # reused in turn, which at worst makes a very old mark wait for later work too


def check(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver failed with {status.name}")
    return values[0] if values else None


def describe(ordinal: int) -> DeviceProperties:
    """Creates no context."""
    needs = "the cuda backend needs NVIDIA's driver 525 (CUDA 12.0) or later"
    try:
        check(cu.cuInit(0))  # with an older driver, cuda-bindings fails here already
        device, version = check(cu.cuDeviceGet(ordinal)), check(cu.cuDriverGetVersion())
    except RuntimeError as error:
        raise ValueError(f"gpu:{ordinal} cannot be used: {error}; {needs}") from error
    if version < 12000:
        raise ValueError(f"{needs}, but this one is for CUDA {version // 1000}.{version % 1000 // 10}")

    def attribute(name: str) -> int:
        return check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))

    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    return DeviceProperties(
        capability=capability,
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        memory=check(cu.cuDeviceTotalMem(device)),
        granularity=check(cu.cuMemGetAllocationGranularity(_device_memory(ordinal), minimum)),
        has_blockwise_blas=multiplies_in_blocks(capability),
        cuda_version=version,
    )


def _device_memory(ordinal: int) -> Any:
    kind = cu.CUmemAllocationProp()
    kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kind.location.id = ordinal
    return kind


def _primary_context(ordinal: int, lease: ExitStack) -> Any:
    """The context that Paddle and PyTorch use. Not a generator, whose clean-up would also run at exit."""
    device = check(cu.cuDeviceGet(ordinal))
    context = check(cu.cuDevicePrimaryCtxRetain(device))
    lease.callback(cu.cuDevicePrimaryCtxRelease, device)
    return context


class _Current:
    """Sets the thread's context and sets it back. Pushing would leave a deeper stack after Ctrl-C."""

    def __init__(self, context: Any) -> None:
        self._context, self._before = context, check(cu.cuCtxGetCurrent())

    def __enter__(self) -> None:
        try:
            check(cu.cuCtxSetCurrent(self._context))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        cu.cuCtxSetCurrent(self._before)


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class DriverRuntime:
    def __init__(self, ordinal: int, properties: DeviceProperties) -> None:
        self.properties = properties
        self.timeout: float | None = None
        self.watch: Callable[[], None] | None = None
        self.aborts: list[Callable[[], None]] = []
        self._ordinal = ordinal
        self._lease = ExitStack()
        self._context = _primary_context(ordinal, self._lease)
        self._owned, self._graphs = ExitStack(), ExitStack()
        self._kernels: dict[Hashable, tuple[Any, Any]] = {}
        self._values = np.zeros(64, np.int64)  # Triton adds null scratch pointers after a kernel's own parameters
        self._parameters = self._values.ctypes.data + 8 * np.arange(len(self._values))
        self._staged = 0
        try:
            with self.active():
                flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
                self._stream = self._own(cu.cuStreamCreate(flags), cu.cuStreamDestroy)
                self.stream = int(self._stream)
                self._events = itertools.cycle([self._own(_new_event(), cu.cuEventDestroy) for _ in range(EVENTS)])
                self._staging = self.host_words(STAGING_BYTES // 4)[0].view(np.uint8)
                self._blas = Blas(self.stream)
                self._owned.callback(self._blas.close)
        except BaseException:
            self.close()
            raise

    def active(self) -> Any:
        return _Current(self._context)

    def free_bytes(self) -> int:
        return check(cu.cuMemGetInfo())

    def reserve(self, size: int) -> int:
        address = check(cu.cuMemAddressReserve(size, 0, 0, 0))
        self._owned.callback(cu.cuMemAddressFree, address, size)
        return int(address)

    def map(self, address: int, size: int) -> bool:
        kind = _device_memory(self._ordinal)
        access = cu.CUmemAccessDesc()
        access.location = kind.location
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        # Ctrl-C during this slow call would lose a returned handle, and its memory. Through ctypes it is stored.
        library, memory, no_flags = _library(), ctypes.c_uint64(), ctypes.c_uint64()
        try:
            status = library.cuMemCreate(
                ctypes.byref(memory), ctypes.c_size_t(size), ctypes.c_void_p(kind.getPtr()), no_flags
            )
            check((cu.CUresult(status),))
            check(cu.cuMemMap(address, size, 0, memory.value, 0))
            check(cu.cuMemSetAccess(address, size, [access], 1))
        except MemoryError:
            self.unmap(address, size)
            return False
        finally:
            if memory.value:
                library.cuMemRelease(memory)  # the mapping keeps it alive
        return True

    def unmap(self, address: int, size: int) -> None:
        result = cu.cuMemUnmap(address, size)
        if result[0] != cu.CUresult.CUDA_ERROR_INVALID_VALUE:  # nothing is mapped there
            check(result)

    def host_words(self, count: int) -> tuple[np.ndarray, Pointer]:
        address = int(self._own(cu.cuMemHostAlloc(4 * count, cu.CU_MEMHOSTALLOC_DEVICEMAP), cu.cuMemFreeHost))
        words = np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(address))
        return words, Pointer(int(check(cu.cuMemHostGetDevicePointer(address, 0))), "int32")

    def upload(self, address: int, array: np.ndarray) -> None:
        """Goes through a ring of pinned memory, because a copy from ordinary memory may wait for the stream."""
        data = array.reshape(-1).view(np.uint8)
        for start in range(0, len(data), STAGING_BYTES):
            part = data[start : start + STAGING_BYTES]
            if self._staged + len(part) > STAGING_BYTES:
                self.mark()()
                self._staged = 0
            staged = self._staging[self._staged : self._staged + len(part)]
            staged[:] = part
            self._staged += -(-len(part) // 256) * 256
            check(cu.cuMemcpyHtoDAsync(address + start, staged.ctypes.data, len(part), self._stream))

    def copy(self, address: int, source: int, size: int) -> None:
        check(cu.cuMemcpyAsync(address, source, size, self._stream))

    def download(self, address: int, array: np.ndarray) -> None:
        self.copy(array.ctypes.data, address, array.nbytes)
        self.mark()()

    def follow(self, stream: int, ordinal: int) -> None:
        with ExitStack() as stack:
            with _Current(_primary_context(ordinal, stack)):
                stack.callback(cu.cuEventDestroy, event := check(_new_event()))
                check(cu.cuEventRecord(event, stream))
            check(cu.cuStreamWaitEvent(self._stream, event, 0))

    def compile(self, programs: Iterable[Program]) -> None:
        launches = {variant(step): step for program in programs for step in program if isinstance(step, Launch)}
        missing = {key: launch for key, launch in launches.items() if key not in self._kernels}
        for key, binary in zip(missing, compile_launches(missing.values(), self.properties), strict=True):
            self._kernels[key] = self._load(binary)

    def run(self, program: Program) -> None:
        overlap = False  # only with a kernel of this program, as other libraries also queue events and copies
        for step in program:
            if isinstance(step, Call):
                step.action()
            elif isinstance(step, BlasGemm):
                self._blas.multiply(step)
            else:
                key = variant(step)
                if key not in self._kernels:
                    self.compile([program])
                self._launch(step, *self._kernels[key], overlap)
            overlap = self.properties.overlaps_kernels and not isinstance(step, Call)

    def capture(self, program: Program) -> Callable[[], None]:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # the trainer's other threads go on using CUDA
        with ExitStack() as stack:
            try:
                check(cu.cuStreamBeginCapture(self._stream, mode))
                self.run(program)
            finally:
                captured = cu.cuStreamEndCapture(self._stream)
                if captured[0] == cu.CUresult.CUDA_SUCCESS:
                    stack.callback(cu.cuGraphDestroy, captured[1])
            graph = check(cu.cuGraphInstantiate(check(captured), 0))
            self._graphs.callback(cu.cuGraphExecDestroy, graph)
        return lambda: check(cu.cuGraphLaunch(graph, self._stream))

    def mark(self) -> Callable[[], None]:
        event = next(self._events)
        check(cu.cuEventRecord(event, self._stream))

        def wait() -> None:
            start = time.monotonic()
            while self.timeout and cu.cuEventQuery(event)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                if time.monotonic() - start > self.timeout:
                    # Aborting waits for graphs that hold the communicator, so it goes on in the background.
                    threading.Thread(target=self._abort, daemon=True).start()
                    raise TimeoutError(f"a step has waited {self.timeout} s for the other ranks")
                if self.watch:
                    self.watch()
                time.sleep(2e-5)
            check(cu.cuEventSynchronize(event))

        return wait

    def close(self) -> None:
        with self._lease, self.active():
            self._graphs.close()
            self._abort()
            self._owned.close()

    def _abort(self) -> None:
        with self.active():
            while self.aborts:
                self.aborts.pop()()

    def _own(self, result: tuple[Any, ...], destroy: Callable[[Any], Any]) -> Any:
        handle = check(result)
        self._owned.callback(destroy, handle)
        return handle

    def _load(self, binary: Any) -> tuple[Any, Any]:
        module = self._own(cu.cuModuleLoadData(binary.kernel), cu.cuModuleUnload)
        function = check(cu.cuModuleGetFunction(module, binary.name.encode()))
        most_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, most_shared, binary.metadata.shared))
        # Kernels can share a multiprocessor only if they split its memory between L1 and shared in the same way.
        check(
            cu.cuFuncSetAttribute(
                function, cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
            )
        )
        config = cu.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * binary.metadata.num_warps, 1, 1
        config.sharedMemBytes, config.hStream = binary.metadata.shared, self._stream
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs = [overlap]
        return function, config

    def _launch(self, step: Launch, function: Any, config: Any, overlap: bool) -> None:
        config.gridDimX, config.gridDimY, config.gridDimZ = (*step.grid, 1, 1)[:3]
        config.numAttrs = int(overlap)
        values = [arg.address if isinstance(arg, Pointer) else arg for arg in step.args if arg is not None]
        self._values[: len(values) + 2] = *values, 0, 0
        check(cu.cuLaunchKernelEx(config, function, self._parameters.ctypes.data, 0))


def _new_event() -> tuple[Any, ...]:
    return cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
