"""GEMMs by cuBLAS."""

import ctypes
import functools
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

from rollout_kernels.cuda.runtime import GEMM_SCRATCH_BYTES, BlasGemm
from rollout_kernels.frameworks.views import FP8

_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, FP8: 28}  # cudaDataType
_FLOAT32_REDUCTIONS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_ONE, _ZERO = ctypes.c_float(1), ctypes.c_float(0)


def multiplies_in_blocks(capability: int) -> bool:
    """Raises `ValueError`, for any card, unless there is a cuBLAS that the driver can run."""
    return _load() >= 120900 and capability == 90


@functools.cache
def _load() -> int:
    """Returns its version. nvmath takes the newest cuBLAS that is loaded, or else the newest that is installed."""
    driver = cu.cuDriverGetVersion()[1] // 1000
    if driver == 12:
        _load_for_cuda_12()
    advice = f"pip install {'nvidia-cublas-cu12' if driver == 12 else 'nvidia-cublas'}"
    try:
        version = lt.get_version()
    except (OSError, RuntimeError) as error:
        raise ValueError(
            f"the cuda backend needs cuBLAS 12 or 13, which did not load. It comes with paddlepaddle-gpu and with "
            f"PyTorch's CUDA builds; without those, {advice}"
        ) from error
    if version // 10000 > driver:
        raise ValueError(
            f"this process has cuBLAS {version // 10000}, which a driver for CUDA {driver} cannot run: update the "
            f"driver, or {advice} and import no framework that is built for a later CUDA"
        )
    return version


def _load_for_cuda_12() -> None:
    """Paddle loads its cuBLAS at its first GEMM, so until then a wheel for CUDA 13 beside it would win."""
    name = "libcublas.so.12"
    wheels = [(Path(folder, "nvidia/cublas/lib", name), ctypes.DEFAULT_MODE) for folder in sys.path]
    for library, mode in [(Path(name), os.RTLD_NOLOAD), *wheels]:
        with suppress(OSError):
            ctypes.CDLL(str(library), mode)
            return


class Blas:
    """cuBLAS is column-major, so a GEMM is out.T = weight @ inputs.T."""

    def __init__(self, stream: int) -> None:
        self._stream, self._handle = stream, cublas.create()
        cublas.set_stream(self._handle, stream)
        cublas.set_math_mode(self._handle, _FLOAT32_REDUCTIONS)

    def multiply(self, gemm: BlasGemm) -> None:
        out, inputs, weight, rows, width, depth, scratch, add, scales = gemm
        alpha, beta = ctypes.addressof(_ONE), ctypes.addressof(_ONE if add else _ZERO)
        if scales:
            self._multiply_in_blocks(gemm, alpha, beta, *(pointer.address for pointer in scales))
            return
        cublas.set_workspace(self._handle, scratch.address, GEMM_SCRATCH_BYTES)
        cublas.gemm_ex(
            *(self._handle, cublas.Operation.T, cublas.Operation.N, width, rows, depth, alpha),
            *(weight.address, _TYPES[weight.dtype], depth),
            *(inputs.address, _TYPES[inputs.dtype], depth),
            *(beta, out.address, _TYPES[out.dtype], width),
            *(cublas.ComputeType.COMPUTE_32F, cublas.GemmAlgo.DEFAULT),
        )

    def close(self) -> None:
        cublas.destroy(self._handle)

    def _multiply_in_blocks(self, gemm: BlasGemm, alpha: int, beta: int, input_scales: int, scales: int) -> None:
        """Only cuBLASLt has this. It takes cuBLAS's handle."""
        out, inputs, weight, rows, width, depth, scratch, _, _ = gemm
        attributes: dict[str, Any] = {
            "TRANSA": ctypes.c_int32(cublas.Operation.T),
            "A_SCALE_MODE": ctypes.c_int32(lt.MatmulMatrixScale.BLK128x128_32F),
            "B_SCALE_MODE": ctypes.c_int32(lt.MatmulMatrixScale.VEC128_32F),
            "A_SCALE_POINTER": ctypes.c_void_p(scales),
            "B_SCALE_POINTER": ctypes.c_void_p(input_scales),
        }
        with ExitStack() as stack:
            operation = lt.matmul_desc_create(cublas.ComputeType.COMPUTE_32F, _TYPES["float32"])
            stack.callback(lt.matmul_desc_destroy, operation)
            for name, value in attributes.items():
                attribute = lt.MatmulDescAttribute[name]
                lt.matmul_desc_set_attribute(operation, attribute, ctypes.addressof(value), ctypes.sizeof(value))
            matrices = []
            for pointer, height, columns in ((weight, depth, width), (inputs, depth, rows), (out, width, rows)):
                layout = lt.matrix_layout_create(_TYPES[pointer.dtype], height, columns, height)
                stack.callback(lt.matrix_layout_destroy, layout)
                matrices.append((pointer.address, layout))
            a, b, c = matrices
            scratch_area = scratch.address, GEMM_SCRATCH_BYTES
            lt.matmul(self._handle, operation, alpha, *a, *b, beta, *c, *c, 0, *scratch_area, self._stream)
