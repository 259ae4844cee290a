"""Triton as a compiler only. Its launcher would need a framework's driver, a C compiler and 20 µs a call."""

import os
import threading
from collections.abc import Collection, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource

from rollout_kernels.cuda.runtime import DeviceProperties, Launch, Pointer
from rollout_kernels.frameworks.views import FP8

_TYPES = {
    FP8: "fp8e4nv",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "int32": "i32",
    "int64": "i64",
    "int8": "i8",
}
_KNOBS_LOCK = threading.Lock()


def variant(launch: Launch) -> Hashable:
    """Equal for launches that share machine code. Integer values never matter, so a new size compiles nothing."""
    types = [arg.dtype if isinstance(arg, Pointer) else arg is None for arg in launch.args]
    return launch.kernel.fn, launch.warps, launch.stages, *types, *launch.constants.values()


def compile_launches(launches: Collection[Launch], properties: DeviceProperties) -> list[CompiledKernel]:
    for launch in launches:
        launch.kernel.cache_key  # noqa: B018 (hashing takes a lock per function, so threads could deadlock on it)
    with _assembler_for_driver(properties) as options, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda launch: _compile(launch, properties, options), launches))


@contextmanager
def _assembler_for_driver(properties: DeviceProperties) -> Iterator[dict[str, Any]]:
    """Triton ships two ptxas and chooses by the GPU alone, but a CUDA 12 driver cannot load what CUDA 13's makes.

    Gives the options to compile with. They also keep the two assemblers' results apart in Triton's cache.
    """
    with _KNOBS_LOCK, knobs.nvidia.scope():
        if int(get_ptxas(properties.capability).version.partition(".")[0]) <= properties.cuda_version // 1000:
            yield {}
        else:
            knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path
            yield {"ptx_version": ptx_get_version(knobs.nvidia.ptxas.version)}


def _compile(launch: Launch, properties: DeviceProperties, options: dict[str, Any]) -> CompiledKernel:
    signature = dict.fromkeys(launch.kernel.arg_names, "constexpr")
    constants = launch.constants | {"PDL": properties.overlaps_kernels}
    aligned = {}
    for index, (name, arg) in enumerate(zip(launch.kernel.arg_names, launch.args, strict=False)):
        if arg is None:
            constants[name] = None
        elif isinstance(arg, Pointer):
            signature[name] = f"*{_TYPES[arg.dtype]}"
            aligned[index,] = [["tt.divisibility", 16]]
        else:
            signature[name] = "i32"
    return triton.compile(
        (GluonASTSource if launch.kernel.is_gluon() else ASTSource)(launch.kernel, signature, constants, aligned),
        target=GPUTarget("cuda", properties.capability, 32),
        options=options | {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": True},
    )
