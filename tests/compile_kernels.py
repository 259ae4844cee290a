"""Compiles every kernel variant that some models use, with no GPU. Triton's interpreter must be off, so run it alone.

python compile_kernels.py CAPABILITY
"""

import sys

import host_runtime
import ml_dtypes
import numpy as np
from tiny import FAMILIES

from rollout import RolloutEngine
from rollout_kernels.cuda import driver
from rollout_kernels.cuda.compiler import compile_launch, variant
from rollout_kernels.cuda.runtime import Launch

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}
WIDE = {"hidden_size": 2048, "intermediate_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}


class CompilingRuntime(host_runtime.HostRuntime):
    compiled = {}  # noqa: RUF012

    def compile(self, programs):
        for step in (step for program in programs for step in program if isinstance(step, Launch)):
            if variant(step) not in self.compiled:
                binary = self.compiled[variant(step)] = compile_launch(step, self.chip)
                assert binary.metadata.shared <= self.chip.shared_memory, (binary.name, step.constants)
                assert not binary.metadata.global_scratch_size

    def run(self, program):
        self.compile([program])


def compile_for(capability, config, dtype):
    from rollout.models.decoder import Decoder
    from rollout.models.origin import read_model

    chip = host_runtime.CHIP._replace(
        capability=capability, multiprocessors=132, shared_memory=SHARED_MEMORY[capability], l2_bytes=50 << 20
    )
    driver.describe, driver.DriverRuntime = lambda ordinal: chip, CompilingRuntime
    engine = RolloutEngine(config, device="gpu:0", dtype=dtype)
    weights = Decoder(read_model(config).config).weights
    kinds = (np.float32, ml_dtypes.bfloat16)
    engine.update_weights(
        {w.name: np.zeros(w.shape[:: 1 if "embed" in w.name else -1], kinds[i % 2]) for i, w in enumerate(weights)},
        layout="paddle",
    )
    with engine.session() as session:
        session.submit([1, 2, 3])
        session.poll()


if __name__ == "__main__":
    capability = int(sys.argv[1])
    compile_for(capability, FAMILIES["qwen3"] | WIDE | {"head_dim": 128, "num_hidden_layers": 2}, "bfloat16")
    compile_for(capability, FAMILIES["ernie4_5"], "float32")
    print(*sorted({binary.name for binary in CompilingRuntime.compiled.values()}))
