"""A stand-in GPU: host memory, Triton's interpreter and NumPy. It runs the whole cuda backend without a card."""

import contextlib
import ctypes
import mmap

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from rollout_kernels.cuda.runtime import BlasGemm, Call, DeviceProperties, Pointer
from rollout_kernels.cuda.weights import triton_type
from rollout_kernels.frameworks.views import FP8, numpy_dtype

PROPERTIES = DeviceProperties(
    capability=80, multiprocessors=1, shared_memory=160 << 10, memory=4 << 30, granularity=4096
)

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _convert_float(values, source, target, rounding, convert=interpreter._convert_float):
    """The interpreter's own FP8 conversions neither round to even nor keep NaN."""
    if target == tl.float8e4nv:
        return np.clip(values, -448, 448).astype(numpy_dtype(FP8)).view(np.uint8)
    if source == tl.float8e4nv:
        return values.view(numpy_dtype(FP8)).astype(np.float16 if target == tl.float16 else np.float32)
    return convert(values, source, target, rounding)


interpreter._convert_float = _convert_float


class HostRuntime:
    """As on a GPU, new memory is garbage (NaN, or -1) and unmapped addresses fault."""

    def __init__(self, ordinal, properties):
        self.properties = properties
        self.mapped = {}
        self.stream, self.timeout, self.aborts = 7, None, []
        self._kept = []
        self._active = False

    @contextlib.contextmanager
    def active(self):
        before, self._active = self._active, True
        try:
            yield
        finally:
            self._active = before

    def free_bytes(self):
        return self.properties.memory - sum(self.mapped.values())

    def reserve(self, size):
        self._kept.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | 0x4000))  # MAP_NORESERVE
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._kept[-1]))
        assert _libc.mprotect(address, size, 0) == 0
        return address

    def map(self, address, size):
        assert self._active
        if size > self.free_bytes():
            return False
        assert _libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        ctypes.memset(address, 0xFF, size)
        self.mapped[address] = size
        return True

    def unmap(self, address, size):
        assert self._active
        assert self.mapped.pop(address, size) == size
        assert _libc.madvise(address, size, mmap.MADV_DONTNEED) == 0
        assert _libc.mprotect(address, size, 0) == 0

    def host_words(self, count):
        words = np.full(count, -1, np.int32)
        self._kept.append(words)
        return words, Pointer(words.ctypes.data, "int32")

    def upload(self, address, array):
        assert array.flags.c_contiguous
        self.copy(address, array.ctypes.data, array.nbytes)

    def copy(self, address, source, size):
        assert self._active
        ctypes.memmove(address, source, size)

    def download(self, address, array):
        self.copy(array.ctypes.data, address, array.nbytes)

    def follow(self, stream, ordinal):
        pass

    def compile(self, programs):
        pass

    def run(self, program):
        assert self._active
        for step in program:
            if isinstance(step, Call):
                step.action()
            elif isinstance(step, BlasGemm):
                inputs = _matrix(step.inputs, step.rows, step.depth).astype(np.float32, copy=False)
                weight = _matrix(step.weight, step.width, step.depth).astype(np.float32, copy=False)
                with np.errstate(all="ignore"):
                    if step.scales:
                        assert step.rows % 4 == step.width % 16 == step.depth % 512 == 0
                        inputs *= _matrix(step.scales[0], step.depth // 128, step.rows).T.repeat(128, 1)
                        blocks = _matrix(step.scales[1], -(-step.width // 128), step.depth // 128)
                        weight *= blocks.repeat(128, 0).repeat(128, 1)[: step.width]
                    out = _matrix(step.out, step.rows, step.width)
                    out[:] = inputs @ weight.T + (out if step.add else 0)
            else:
                with np.errstate(all="ignore"):
                    step.kernel[step.grid](*map(_argument, step.args), **step.constants, PDL=False)

    def capture(self, program):
        return lambda: self.run(program)

    def mark(self):
        return lambda: None

    def close(self):
        assert not self.mapped


def _matrix(pointer, *shape):
    dtype = numpy_dtype(pointer.dtype)
    memory = (ctypes.c_char * (shape[0] * shape[1] * dtype.itemsize)).from_address(pointer.address)
    return np.ndarray(shape, dtype, memory)


def _argument(value):
    if not isinstance(value, Pointer):
        return value
    assert value.address % 16 == 0
    kind = tl.pointer_type(triton_type(value.dtype))
    return tl.tensor(TensorHandle(np.array([value.address], np.uint64), kind), kind)
