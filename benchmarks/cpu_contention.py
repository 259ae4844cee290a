"""Milliseconds a step of the real SmolLM2 on the CPU, alone and beside busy processes."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from rollout import RolloutEngine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, STEPS = 256, 16


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy", nargs="+", type=int, default=[0, cores // 2, cores], help="numbers of processes")
    parser.add_argument("--samples", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--repeats", type=int, default=3, help="the median of these counts")
    args = parser.parse_args()
    engine, rng = RolloutEngine.from_pretrained(MODEL, device="cpu"), np.random.default_rng(0)

    def milliseconds(samples: int) -> np.ndarray:
        before = engine.stats()
        prompt = rng.integers(100, 10_000, PROMPT_TOKENS).tolist()
        engine.generate([prompt], SamplingParams(n=samples, max_tokens=STEPS, ignore_eos=True))
        seconds = [engine.stats()[name] - before[name] for name in ("prefill_seconds", "decode_seconds")]
        return 1000 * np.array(seconds) / [1, STEPS]

    milliseconds(1)
    for count in args.busy:
        with busy_processes(count):
            times = np.array([[milliseconds(samples) for _ in range(args.repeats)] for samples in args.samples])
        decode = ", ".join(f"{n}: {ms:.1f}" for n, ms in zip(args.samples, np.median(times[..., 1], 1), strict=True))
        print(f"{count} busy: prefill {np.median(times[..., 0]):.0f}; decode, by samples, {decode}", flush=True)


if __name__ == "__main__":
    main()
