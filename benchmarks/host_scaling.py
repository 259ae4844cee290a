"""How the host's time and memory grow with the work, on a backend that computes nothing.

python benchmarks/host_scaling.py [CASE ...]
"""

import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from tokenizers import Tokenizer, models

from rollout import RolloutEngine, Sample, SamplingParams
from rollout.placement import Placement
from rollout_examples.benchmark import random_weights
from rollout_examples.workloads import shape
from rollout_kernels.interface.backend import Limits, Memory
from rollout_kernels.interface.batch import Batch, SamplerOutput

VOCABULARY = 32000
CONFIG = shape("llama", 1, 8, 8, 1, 1, 8, VOCABULARY, tied=True) | {"max_position_embeddings": 2**17}
TOKENIZER = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}))
Params = partial(SamplingParams, max_tokens=16, ignore_eos=True)
Work = Callable[[], Any]


class IdleBackend:
    exchange, memory, limits = (
        None,
        Memory,
        Limits(request_slots=512, prefill_tokens=8192, token_budget=256, lag=2, page_bytes=2**20),
    )

    def grow_cache(self, pages: int) -> int:
        return pages

    def run(self, batch: Batch) -> Callable[[], SamplerOutput]:
        zeros = np.zeros(batch.output_count, np.float32)
        return lambda: SamplerOutput(batch.cached_lens[batch.samples] % 200, zeros, zeros)

    def __getattr__(self, name: str) -> Callable[..., list[Any]]:
        return lambda *_, **__: []


def prompts(count: int, length: int = 64) -> list[list[int]]:
    return np.random.default_rng(0).integers(VOCABULARY, size=(count, length)).tolist()


def turns(engine: RolloutEngine, count: int) -> None:
    samples = engine.generate(prompts(8), Params())
    for _ in range(count - 1):
        samples = engine.generate([sample.extend(range(16)) for sample in samples])


def abort(engine: RolloutEngine, count: int, per_call: int) -> None:
    with engine.session() as session:
        session.submit([[1, 2]] * count, Params(), tags=range(count))
        for first in range(0, count, per_call):
            session.abort(range(first, first + per_call))


def distinct_params(engine: RolloutEngine, count: int) -> Work:
    params = [Params(stop=f"{index}>", stop_token_ids=[300 + index], temperature=1 + index) for index in range(count)]
    return partial(engine.generate, prompts(count), params)


def saving(engine: RolloutEngine, count: int) -> Work:
    samples = engine.generate(prompts(count), Params())
    return lambda: [Sample.from_dict(sample.to_dict()) for sample in samples]


# The smallest size, and what prepares the work for a size.
CASES: dict[str, tuple[int, Callable[[RolloutEngine, int], Work]]] = {
    "prompts": (300, lambda engine, size: partial(engine.generate, prompts(size), Params())),
    "n": (300, lambda engine, size: partial(engine.generate, prompts(1), Params(n=size))),
    "prompt_length": (1000, lambda engine, size: partial(engine.generate, prompts(8, size), Params(n=4))),
    "max_tokens": (100, lambda engine, size: partial(engine.generate, prompts(8), Params(n=4, max_tokens=size))),
    "turns": (4, lambda engine, size: partial(turns, engine, size)),
    "abort_at_once": (300, lambda engine, size: partial(abort, engine, size, size)),
    "abort_one_by_one": (50, lambda engine, size: partial(abort, engine, size, 1)),
    "distinct_params": (300, distinct_params),
    "padded": (300, lambda engine, size: partial(engine.generate(prompts(size), Params()).padded, 0)),
    "to_and_from_dict": (300, saving),
}


def prepared(case: str, size: int) -> Work:
    with patch.object(Placement, "open", return_value=IdleBackend()):
        engine = RolloutEngine(CONFIG, device="cpu", tokenizer=TOKENIZER)
    engine.update_weights(random_weights(CONFIG, "cpu", "float32"), layout="torch")
    engine.generate([[1]], Params(stop=">"))  # what is done once
    return CASES[case][1](engine, size)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        cells = []
        for size in (CASES[case][0] * factor for factor in (1, 10, 100)):
            timed, traced, start = prepared(case, size), prepared(case, size), time.process_time()
            timed()
            seconds = time.process_time() - start
            tracemalloc.start()
            traced()
            cells.append(f"{size:>6}: {seconds:6.3f} s {tracemalloc.get_traced_memory()[1] / 2**20:6.1f} MiB")
            tracemalloc.stop()
        print(f"{case:<17}", *cells, sep="  ", flush=True)
