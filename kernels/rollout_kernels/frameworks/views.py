"""A tensor's memory, described without its framework."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollout_kernels.interface.device import CPU, Device

FP8 = "float8_e4m3fn"
FLOAT_BYTES = {FP8: 1, "bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


def numpy_dtype(name: str) -> np.dtype:
    if name in ("bfloat16", FP8):
        import ml_dtypes  # noqa: F401 (teaches NumPy the name, and takes longer to import than all the rest)
    return np.dtype(name)


class TensorView(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, never negative
    dtype: str
    device: Device
    owner: Any  # keeps the memory alive

    @property
    def extent(self) -> int:
        """Bytes from the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * FLOAT_BYTES[self.dtype]

    def numpy(self) -> np.ndarray:
        """The same host memory as an array, valid for as long as this view is."""
        dtype = numpy_dtype(self.dtype)
        memory = memoryview((ctypes.c_char * self.extent).from_address(self.address))
        return np.ndarray(self.shape, dtype, memory, strides=[stride * dtype.itemsize for stride in self.strides])


class Sharded(NamedTuple):
    """A trainer's tensor of which this rank holds a part."""

    shape: tuple[int, ...]  # of the whole
    local: Any  # a plain tensor, which shows the dtype and the device
    gather: Callable[[], Any]  # collective: returns the whole, and leaves the trainer's tensor as it is


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DLPACK_FP8 = 10
_DLPACK_DEVICES = {1: "cpu", 2: "gpu", 3: "cpu", 13: "gpu"}  # 3 is pinned host memory, 13 is managed


def view_dlpack(capsule: Any) -> TensorView:
    """Reads the capsule without consuming it, so that dropping the view releases the tensor."""
    tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(tensor.strides[: tensor.ndim])
    else:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    kind = _DLPACK_DEVICES.get(tensor.device_type)
    if kind is None:
        raise TypeError(f"the tensor is on DLPack device type {tensor.device_type}, not on the CPU or a CUDA GPU")
    dtype = FP8 if tensor.code == _DLPACK_FP8 else f"{_DLPACK_TYPES.get(tensor.code, 'float')}{tensor.bits}"
    device = CPU if kind == "cpu" else Device(kind, tensor.device_id)
    return TensorView(tensor.data + tensor.byte_offset, shape, strides, dtype, device, capsule)


def view_array(array: np.ndarray) -> TensorView:
    if not (array.dtype.isnative and array.flags.aligned) or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return TensorView(array.ctypes.data, array.shape, strides, array.dtype.name, CPU, array)
