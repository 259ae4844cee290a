"""Where the engine runs: device, backend and dtype, from its options or else from the trainer."""

import ctypes
import importlib
import os
from typing import Any, NamedTuple

from rollout.errors import RolloutError
from rollout.models.origin import Origin
from rollout_kernels.backend import Backend
from rollout_kernels.device import CPU, Device, parse_device
from rollout_kernels.frameworks import imported_frameworks
from rollout_kernels.model import ModelSpec
from rollout_kernels.ranks import Ranks

BACKENDS = {"cuda": "CudaBackend", "paddle": "PaddleBackend"}
DTYPES = ("bfloat16", "float16", "float32")


class Placement(NamedTuple):
    device: Device
    backend: str
    dtype: str

    def open(self, spec: ModelSpec, max_memory: int | None, ranks: Ranks) -> Backend:
        try:
            module = importlib.import_module(f"rollout_kernels.{self.backend}.backend")
        except ModuleNotFoundError as error:
            raise RolloutError(
                f"the {self.backend} backend needs {error.name}: install rollout[{self.backend}]"
            ) from error
        try:
            return getattr(module, BACKENDS[self.backend])(spec, self.device, max_memory, ranks)
        except ValueError as error:
            raise RolloutError(str(error)) from error


def place(origin: Origin, device: Any, backend: str | None, dtype: Any) -> Placement:
    chosen = _device(origin, device)
    backend = backend or ("cuda" if chosen.kind == "gpu" else "paddle")
    if backend not in BACKENDS:
        raise RolloutError(f"backend must be one of {list(BACKENDS)}, not {backend!r}")
    if backend == "cuda" and chosen.kind != "gpu":
        raise RolloutError(f"the cuda backend needs a GPU, but the device is {chosen}")
    if dtype is None:
        dtype = "float32" if chosen == CPU else origin.dtype or "bfloat16"
    name = str(dtype).rpartition(".")[2]  # torch.bfloat16 and paddle.bfloat16 too
    if name not in DTYPES:
        raise RolloutError(f"dtype must be one of {list(DTYPES)}, not {dtype!r}")
    return Placement(chosen, backend, name)


def launcher_rank() -> int:
    """This process's global rank under `paddle.distributed.launch` or `torchrun`."""
    return int(os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("RANK") or 0)


def _device(origin: Origin, device: Any) -> Device:
    if device is None:
        return origin.device or _trainers_gpu(origin) or (Device("gpu") if _has_gpu() else CPU)
    try:
        kind, ordinal = parse_device(str(device))
    except ValueError as error:
        raise RolloutError(str(error)) from None
    if kind == "cpu":
        return CPU
    return (_trainers_gpu(origin) or Device(kind)) if ordinal is None else Device(kind, ordinal)


def _trainers_gpu(origin: Origin) -> Device | None:
    if origin.device and origin.device.kind == "gpu":
        return origin.device
    return next(filter(None, (framework.current_gpu() for framework in imported_frameworks())), None)


def _has_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False
