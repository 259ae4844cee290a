"""A strict fake of the CUDA driver, under the real `DriverRuntime`. It keeps the books and runs no kernel."""

import ctypes
import itertools
from types import SimpleNamespace

import host_runtime
import numpy as np
from cuda.bindings import driver as cu

from rollout_kernels.cuda.runtime import driver

OK, INVALID = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_INVALID_VALUE
CONTEXT = 77


class FakeDriver:
    def __init__(self):
        self.live = {}  # by handle: its kind
        self.mapped = {}
        self.current, self.capturing = 0, False
        self._handles, self._next_address, self._pinned = itertools.count(100), 1 << 40, {}

    def __getattr__(self, name):
        assert not name.startswith("cu"), name
        return getattr(cu, name)

    def _make(self, kind, handle=None):
        assert self.current == CONTEXT
        self.live[handle := handle or next(self._handles)] = kind
        return OK, handle

    def _destroy(self, handle, *_):
        del self.live[handle]
        return (OK,)

    def _queue(self, *_):
        assert self.current == CONTEXT and not self.capturing
        return (OK,)

    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = cuMemAddressFree = cuMemFreeHost = _destroy
    cuEventRecord = cuGraphLaunch = cuMemcpyAsync = cuStreamWaitEvent = _queue

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, CONTEXT

    def cuDevicePrimaryCtxRelease(self, device):
        return (OK,)

    def cuCtxGetCurrent(self):
        return OK, self.current

    def cuCtxSetCurrent(self, context):
        self.current = context
        return (OK,)

    def cuStreamCreate(self, flags):
        return self._make("stream")

    def cuEventCreate(self, flags):
        return self._make("event")

    def cuEventSynchronize(self, event):
        assert self.live[event] == "event" and not self.capturing
        return (OK,)

    def cuMemHostAlloc(self, size, flags):
        memory = np.zeros(size, np.uint8)  # so every token drawn is 0
        self._pinned[memory.ctypes.data] = memory
        return self._make("pinned", memory.ctypes.data)

    def cuMemHostGetDevicePointer(self, address, flags):
        return OK, address

    def cuMemGetInfo(self):
        return OK, host_runtime.PROPERTIES.memory - sum(self.mapped.values()), host_runtime.PROPERTIES.memory

    def cuMemAddressReserve(self, size, *_):
        self._next_address += size
        return self._make("addresses", self._next_address - size)

    def cuMemCreate(self, out, size, kind, flags):
        assert ctypes.c_int.from_address(kind.value).value == cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        out._obj.value = self._make("memory")[1]
        return 0

    def cuMemRelease(self, handle):
        del self.live[handle.value]

    def cuMemMap(self, address, size, offset, handle, flags):
        assert self.live[handle] == "memory" and not self._holds(address)
        self.mapped[address] = size
        return (OK,)

    def cuMemSetAccess(self, address, size, access, count):
        assert self.mapped[address] == size
        return (OK,)

    def cuMemUnmap(self, address, size):
        return (OK if self.mapped.pop(address, None) == size else INVALID,)

    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        assert self._holds(address) and self._holds(address + size - 1)
        return self._queue()

    def cuStreamBeginCapture(self, stream, mode):
        self._queue()
        self.capturing = True
        return (OK,)

    def cuStreamEndCapture(self, stream):
        was, self.capturing = self.capturing, False
        return self._make("capture") if was else (INVALID, None)

    def cuGraphInstantiate(self, graph, flags):
        return self._make("graph")

    def _holds(self, address):
        return any(0 <= address - start < size for start, size in self.mapped.items())


def install(monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "cu", fake)
    monkeypatch.setattr(driver, "_library", lambda: fake)
    monkeypatch.setattr(driver, "describe", lambda ordinal: host_runtime.PROPERTIES)
    monkeypatch.setattr(driver, "Blas", lambda stream: SimpleNamespace(close=lambda: None))
    monkeypatch.setattr(driver.DriverRuntime, "compile", lambda self, programs: None)
    monkeypatch.setattr(driver.DriverRuntime, "run", lambda self, program: None)
    return fake
