"""Where the engine runs: device, backend and dtype, from its options or else from the trainer."""

import ctypes
import importlib
import os
from itertools import chain
from typing import Any, NamedTuple

from rollout.errors import RolloutError
from rollout.models.loader import ModelInfo
from rollout_kernels.frameworks import imported_frameworks
from rollout_kernels.interface.backend import Backend
from rollout_kernels.interface.device import CPU, Device, parse_device
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks

BACKENDS = {"cuda": "CudaBackend", "paddle": "PaddleBackend"}
DTYPES = ("bfloat16", "float16", "float32")
# Paddle's, torchrun's, those of MPI libraries, and Slurm's. One launcher often runs within a later one.
RANK_VARIABLES = ("PADDLE_TRAINER_ID", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")


class Placement(NamedTuple):
    device: Device
    backend: str
    dtype: str

    def open(self, spec: ModelSpec, max_memory: int | None, ranks: Ranks) -> Backend:
        try:
            module = importlib.import_module(f"rollout_kernels.{self.backend}.backend")
        except ImportError as error:  # a package is missing, or too old
            raise RolloutError(
                f"the {self.backend} backend cannot load ({error}): install the extra rollout[{self.backend}]"
            ) from error
        try:
            return getattr(module, BACKENDS[self.backend])(spec, self.device, max_memory, ranks)
        except ValueError as error:
            raise RolloutError(str(error)) from error


def place(info: ModelInfo, device: Any, backend: str | None, dtype: Any) -> Placement:
    chosen = _device(info, device)
    backend = backend or ("cuda" if chosen.kind == "gpu" else "paddle")
    if backend not in BACKENDS:
        raise RolloutError(f"backend must be one of {list(BACKENDS)}, not {backend!r}")
    if backend == "cuda" and chosen.kind != "gpu":
        raise RolloutError(f"the cuda backend needs a GPU, but the device is {chosen}")
    if dtype is None:
        dtype = "float32" if chosen == CPU else info.dtype or "bfloat16"
    name = str(dtype).rpartition(".")[2]  # torch.bfloat16 and paddle.bfloat16 too
    if name not in DTYPES:
        raise RolloutError(f"dtype must be one of {list(DTYPES)}, not {dtype!r}")
    return Placement(chosen, backend, name)


def launcher_rank() -> int | None:
    """This process's rank, if a launcher has put one in the environment."""
    values = (os.environ.get(name, "") for name in RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def _device(info: ModelInfo, device: Any) -> Device:
    trainers = filter(None, chain([info.device], (each.current_device() for each in imported_frameworks())))
    if device is None:
        launched = (kind for kind in ("xpu", "gcu") if _launchers_cards(kind))
        device = next(chain(trainers, launched), None) or ("gpu" if _has_gpu() else "cpu")
    try:
        kind, ordinal = parse_device(str(device))
    except ValueError as error:
        raise RolloutError(str(error)) from None
    if kind == "cpu":
        return CPU
    if ordinal is not None:
        return Device(kind, ordinal)
    chosen = next((each for each in trainers if each.kind == kind), None)
    return chosen or Device(kind, int(_launchers_cards(kind).partition(",")[0] or 0))


def _launchers_cards(kind: str) -> str:
    """What `paddle.distributed.launch` selected for this process. With `--devices 4,5` it is not the local rank."""
    return os.environ.get(f"FLAGS_selected_{kind}s", "")


def _has_gpu() -> bool:
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False
