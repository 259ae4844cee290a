"""Triton as a compiler only. Its launcher would need a framework's driver, a C compiler and 20 µs a call."""

from collections.abc import Hashable

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource

from rollout_kernels.cuda.runtime import Chip, Launch, Pointer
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


def variant(launch: Launch) -> Hashable:
    """Equal for launches that share machine code. Integer values never matter, so a new size compiles nothing."""
    types = [arg.dtype if isinstance(arg, Pointer) else arg is None for arg in launch.args]
    return launch.kernel.fn, launch.warps, launch.stages, *types, *launch.constants.values()


def compile_launch(launch: Launch, chip: Chip) -> CompiledKernel:
    signature = dict.fromkeys(launch.kernel.arg_names, "constexpr")
    constants = launch.constants | {"PDL": chip.overlaps_kernels}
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
        target=GPUTarget("cuda", chip.capability, 32),
        options={"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": True},
    )
