"""Decode attention over DeepSeek-V3's latent cache, beside the card's limits. Needs a GPU and PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rollout import RolloutEngine, SamplingParams
from rollout_examples.benchmark import random_weights
from rollout_examples.workloads import SHAPES
from rollout_kernels.cuda.runtime import Launch
from rollout_kernels.cuda.tuning import StepShape

SMALL = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 1024}
CASES = [(128, 1, 4096), (256, 1, 2048), (32, 1, 16384), (32, 8, 4096)]  # prompts, samples of each, mean length


def device_seconds(action: Callable[[], Any], stream: Any, repeats: int = 10) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):
        for _ in range(repeats):
            action()
        event.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / repeats / 1000


def limits() -> tuple[float, float]:
    """Bytes and operations a second, of a large copy and a large product."""
    matrix, stream = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16), torch.cuda.current_stream()
    large = matrix.repeat(16, 1)
    copying, multiplying = device_seconds(large.clone, stream), device_seconds(lambda: matrix @ matrix, stream)
    return 2 * large.nbytes / copying, 2 * 8192**3 / multiplying


def attention_seconds(engine: Any, lengths: np.ndarray, n: int) -> float:
    """Of the attention kernels alone, on a decode step's batch."""
    rng, runner = np.random.default_rng(0), engine._backend._runner
    with engine.session() as session:
        session.submit([rng.integers(0, 1024, length) for length in lengths], SamplingParams(n=n, ignore_eos=True))
        session.poll()
        session.poll()
        batch = engine._scheduler._steps[-1].batch
    # That step's inputs are still on the GPU.
    launches = (one for one in runner.trace(StepShape.of(batch))[1] if isinstance(one, Launch))
    program = [one for one in launches if "attend" in one.kernel.__name__]
    with runner.runtime.active():
        return device_seconds(runner.runtime.capture(program), torch.cuda.ExternalStream(runner.runtime.stream))


def main() -> None:
    bandwidth, rate = limits()
    print(f"limits: {bandwidth / 1e12:.2f} TB/s, {rate / 1e12:.0f} TFLOP/s")
    for heads in (16, 128):
        config = SHAPES["deepseek-v3"] | SMALL | {"num_attention_heads": heads}
        engine = RolloutEngine(config, seed=0)
        weights = random_weights(config, engine.device, engine.dtype)
        for prompts, n, mean in CASES:
            for spread in (0, 0.5):
                lengths = (mean * np.random.default_rng(0).uniform(1 - spread, 1 + spread, prompts)).astype(int)
                with engine.generating(weights, layout="torch"):
                    time = attention_seconds(engine, lengths, n)
                read, operations = lengths.sum() * 576 * 2 / time, lengths.sum() * n * heads * (576 + 512) * 2 / time
                print(
                    f"{heads:3} heads, {prompts:3} x {n} of {mean:5} +-{spread:3.0%}: {time * 1e6:6.0f} us, "
                    f"{read / bandwidth:4.0%} of the memory limit, {operations / rate:4.0%} of the arithmetic limit"
                )


if __name__ == "__main__":
    main()
