"""The engine's own memory as a DLPack capsule, for libraries that take a framework's tensors."""

import ctypes
from typing import Any

from rollout_kernels.frameworks.views import DLTensor
from rollout_kernels.interface.device import Device

_CODES = {"int64": (0, 64), "float16": (2, 16), "float32": (2, 32), "bfloat16": (4, 16)}
_MOST_AXES = 3

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAME = b"dltensor"  # a capsule keeps the address, not a copy


class _Managed(ctypes.Structure):
    _fields_ = (
        ("tensor", DLTensor),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * _MOST_AXES),
        ("strides", ctypes.c_int64 * _MOST_AXES),
    )


def lend(address: int, shape: tuple[int, ...], dtype: str, device: Device) -> Any:
    """A contiguous tensor's capsule. It must be consumed; dropping the tensor then frees only this description."""
    memory = _libc.malloc(ctypes.sizeof(_Managed))
    managed = _Managed.from_address(memory)
    stride = 1
    for axis in reversed(range(len(shape))):
        managed.shape[axis], managed.strides[axis] = shape[axis], stride
        stride *= shape[axis]
    kind = 2 if device.kind == "gpu" else 1
    managed.tensor = DLTensor(
        address, kind, device.ordinal, len(shape), *_CODES[dtype], 1, managed.shape, managed.strides
    )
    managed.context, managed.deleter = None, ctypes.cast(_libc.free, ctypes.c_void_p)
    return _new_capsule(memory, _NAME, None)
