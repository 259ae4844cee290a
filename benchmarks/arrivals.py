"""How quickly prompts get going, on a GPU: python benchmarks/arrivals.py [MODEL]"""

import sys
from dataclasses import replace

import numpy as np

from rollout import RolloutEngine, SamplingParams
from rollout_examples.benchmark import random_weights, run, seconds
from rollout_examples.workloads import SHAPES, Workload, make_workload


def one_sample_a_call(engine: RolloutEngine, workload: Workload) -> None:
    params = SamplingParams(ignore_eos=True)
    with engine.session() as session:
        for prompt, lengths in zip(workload["prompts"], workload["max_tokens"], strict=True):
            for length in np.broadcast_to(lengths, workload["n"]):
                session.submit([prompt], replace(params, max_tokens=length))
                session.poll()
        list(session)


def main(model: str) -> None:
    config, rng = SHAPES[model], np.random.default_rng(0)
    engine = RolloutEngine(config, seed=0)
    weights = random_weights(config, engine.device, engine.dtype)
    with engine.generating(weights, layout="torch"):
        params = SamplingParams(max_tokens=1, ignore_eos=True)
        times = [seconds(lambda: engine.generate([rng.integers(1000, size=16).tolist()], params)) for _ in range(50)]
    print(f"a new prompt of 16 tokens and its first token: median {np.median(times) * 1e3:.2f} ms")
    workload = make_workload("math", model, config["vocab_size"], seed=0)
    for name, submit in (("in one call", run), ("one sample a call, between polls", one_sample_a_call)):
        with engine.generating(weights, layout="torch"):
            time = seconds(lambda: submit(engine, workload))  # noqa: B023
        print(f"math, {name}: {time:.3f} s, {engine.stats()['prefill_tokens']} tokens prefilled")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "qwen3-1.7b")
