"""Compiles every kernel variant that some models use, with no GPU. Triton's interpreter must be off, so run it alone.

python compile_kernels.py CAPABILITY DRIVERS_CUDA_VERSION
"""

import re
import sys

import host_runtime
import numpy as np
from tiny import MOE_FAMILIES
from tiny_vision import CONFIG, processed

from rollout import RolloutEngine
from rollout_examples.benchmark import random_weights
from rollout_kernels.cuda.runtime import Launch, driver
from rollout_kernels.cuda.runtime.compiler import compile_launches, variant
from rollout_kernels.frameworks.views import FP8, numpy_dtype
from rollout_kernels.interface.copies import Adapted, Scaled

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
WIDE = {"hidden_size": 2048, "intermediate_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
WIDE |= {"head_dim": 128, "moe_intermediate_size": 256, "num_experts": 32}
MLA_SIZES = {"hidden_size": 1024, "intermediate_size": 1024, "moe_intermediate_size": 256, "num_hidden_layers": 2}
MLA_SIZES |= {"num_attention_heads": 64, "kv_lora_rank": 512, "q_lora_rank": 256, "qk_rope_head_dim": 64}
MLA_SIZES |= {"qk_nope_head_dim": 128, "v_head_dim": 128}


class CompilingRuntime(host_runtime.HostRuntime):
    compiled = {}  # noqa: RUF012

    def compile(self, programs):
        launches = {variant(step): step for program in programs for step in program if isinstance(step, Launch)}
        missing = [step for key, step in launches.items() if key not in self.compiled]
        for step, binary in zip(missing, compile_launches(missing, self.properties), strict=True):
            self.compiled[variant(step)] = binary
            assert binary.metadata.shared <= self.properties.shared_memory, (binary.name, step.constants)
            assert binary.metadata.tmem_size <= 512, (binary.name, step.constants)  # Blackwell's columns
            assert not binary.metadata.global_scratch_size
            assembler = re.search(rb"Cuda compilation tools, release (\d+)", binary.kernel)
            assert not assembler or int(assembler[1]) <= self.properties.cuda_version // 1000, assembler[0]

    def run(self, program):
        self.compile([program])


class TowerRuntime(CompilingRuntime):
    """Leaves out the decoder's kernels, which the other models cover."""

    def compile(self, programs):
        launches = (step for program in programs for step in program if isinstance(step, Launch))
        super().compile([[step for step in launches if step.kernel.fn.__module__.endswith("vision")]])


def update_with_adapters(engine, name, base):
    """PEFT's float32 factors, PaddleNLP's transposed ones of the weight's dtype, and a rank that is not aligned."""
    cases = [(base, "torch", "float32", 64), (base.T.copy(), "paddle", base.dtype, 16), (base, "torch", "float32", 3)]
    for matrix, layout, dtype, rank in cases if engine.dtype == "bfloat16" else cases[:1]:
        left, right = np.zeros((matrix.shape[0], rank), dtype), np.zeros((rank, matrix.shape[1]), dtype)
        engine.update_weights({name: Adapted(matrix, left, right, 2.0)}, partial=True, layout=layout)


def compile_for(properties, config, dtype, quantization=None, runtime=CompilingRuntime, prompt=(1, 2, 3)):
    driver.describe, driver.DriverRuntime = lambda ordinal: properties, runtime
    engine = RolloutEngine(config, device="gpu:0", dtype=dtype, quantization=quantization)
    weights = random_weights(config, "cpu", "bfloat16")
    engine.update_weights(weights, layout="torch")
    name = "layers.0.self_attn.o_proj.weight"
    engine.update_weights({name: weights[name].T.astype("float32", order="C")}, partial=True, layout="paddle")
    update_with_adapters(engine, name, weights[name])
    scales = np.ones([-(-size // 128) for size in weights[name].shape], "float32")
    engine.update_weights({name: Scaled(weights[name].astype(numpy_dtype(FP8)), scales)}, partial=True, layout="torch")
    with engine.session() as session:
        session.submit(prompt)
        session.poll()


if __name__ == "__main__":
    capability, version = map(int, sys.argv[1:])
    properties = host_runtime.PROPERTIES._replace(
        capability=capability, multiprocessors=132, shared_memory=SHARED_MEMORY[capability], cuda_version=version
    )
    compile_for(properties, MOE_FAMILIES["qwen3_moe"] | WIDE, "bfloat16")
    compile_for(properties, MOE_FAMILIES["ernie4_5_moe"], "float32")
    compile_for(properties, MOE_FAMILIES["deepseek_v3"] | MLA_SIZES, "bfloat16", "fp8" if capability >= 89 else None)
    seeing = CONFIG | {"vision_config": {"depth": 1, "hidden_size": 320, "num_heads": 4, "intermediate_size": 1280}}
    for dtype in "bfloat16", "float32":
        compile_for(properties, seeing, dtype, runtime=TowerRuntime, prompt=processed((2, 2), 1, patch_values=588))
    print(*sorted({binary.name for binary in CompilingRuntime.compiled.values()}))
