"""Run phase after phase beside a PyTorch trainer, and fail if anything grows, a page is lost or a sample is off-policy.

    python benchmarks/endurance.py --phases 1000 --device cpu
    python benchmarks/endurance.py --phases 300 --device cuda

Batch shapes, sampling settings and weights change in every phase. Prints a JSON line at each tenth of the run.
"""

import argparse
import ctypes
import gc
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import RolloutEngine, Sample, SamplingParams

VOCABULARY = 4096
REPORTS, WARM_REPORTS = 10, 3
# The most that each may grow once the run is warm.
SLACK = {"host_mib": 32, "device_mib": 16, "threads": 0, "descriptors": 0}


def make_policy(device: str) -> Any:
    hidden, dtype = (128, torch.float32) if device == "cpu" else (512, torch.bfloat16)
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": hidden // 4}
    config = AutoConfig.for_model("qwen3", **sizes, **heads, initializer_range=1.5 * hidden**-0.5, eos_token_id=2)
    torch.manual_seed(0)
    # Eager, because cuDNN's attention builds and keeps a plan for each new length.
    return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").to(device)


def random_params(rng: np.random.Generator, scale: int) -> SamplingParams:
    n = int(rng.integers(1, 4 * scale + 1))
    return SamplingParams(
        n=n,
        max_tokens=rng.integers(1, 12 * scale + 1, n).tolist(),
        temperature=float(rng.choice([0, 0.7, 1, 1, 1.3])),
        top_p=float(rng.choice([1, 0.9])),
        top_k=int(rng.choice([0, 50])),
        stop_token_ids=rng.integers(VOCABULARY, size=rng.integers(100)).tolist(),
        suppress_token_ids=rng.integers(VOCABULARY, size=rng.integers(20)).tolist(),
    )


def roll_out(engine: RolloutEngine, rng: np.random.Generator, scale: int, unfinished: list[Sample]) -> list[Sample]:
    """One phase in three is cut short, and one in three has a second turn."""
    opening = rng.integers(VOCABULARY, size=40).tolist()
    lengths = rng.integers(1, 60 * scale, rng.integers(1, 4 * scale**2 + 1))
    prompts = [opening[: rng.integers(41)] + rng.integers(VOCABULARY, size=length).tolist() for length in lengths]
    params, kind = [random_params(rng, scale) for _ in prompts], rng.integers(3)
    with engine.session() as session:
        session.submit(prompts, params)
        if unfinished:
            session.submit(unfinished)
        if kind == 0:
            samples = [sample for _ in range(4) for sample in session.poll()]
            audit_pages(engine)
            return [*samples, *session.abort()]
        samples = list(session)
        return samples if kind == 1 else [*engine.generate([sample.extend(opening) for sample in samples[:8]])]


def audit_pages(engine: RolloutEngine) -> None:
    """Every page is free, cached or in use, and only one of these."""
    pool, request_slots = engine._scheduler._kv_cache, engine._scheduler._slots
    pool._settle_released()
    cached = [*pool._idle, *(page for parked in pool._parked.values() for page in parked.pages)]
    prompts = {page for sequence in request_slots.sequences.values() for page in sequence.group.pages}
    own = {page for request_slot in request_slots.sequences for page in request_slots.own_pages(request_slot)}
    if sorted([*pool._free, *cached, *prompts, *own]) != list(range(pool.capacity)):
        raise SystemExit(f"{len(pool._free)} + {len(cached)} + {len(prompts) + len(own)} pages, not {pool.capacity}")


def train(policy: Any, version: int, samples: Sequence[Sample], rng: np.random.Generator) -> np.ndarray:
    """Returns how far these samples' newest logprobs are from the trainer's. Then every weight changes."""
    gaps = []
    for sample in samples:
        ids = torch.tensor([sample.prompt_ids + sample.token_ids], device=policy.device)
        logits = policy(ids).logits[0, len(sample.prompt_ids) - 1 : -1].float() / (sample.params.temperature or 1)
        logprobs = logits.log_softmax(-1).gather(1, ids[0, len(sample.prompt_ids) :, None])[:, 0]
        logprobs.sum().backward()
        gaps.append((logprobs.detach().cpu().numpy() - sample.logprobs)[sample.versions == version])
    policy.zero_grad()
    with torch.no_grad():
        for weight in policy.parameters():  # far enough that stale weights would show, and with the same spread
            mean, spread = (1, 0.1) if weight.ndim == 1 else (0, policy.config.initializer_range)
            weight.sub_(mean).mul_(0.8).add_(torch.randn_like(weight), alpha=0.6 * spread).add_(mean)
    most = (1 << 24) if policy.device.type == "cpu" else (1 << 32)
    torch.zeros(int(rng.integers(most)), dtype=torch.uint8, device=policy.device)  # on a GPU, PyTorch caches it
    return np.abs(np.concatenate(gaps))


def usage(device: str) -> dict[str, float]:
    """With the engine asleep, and without what the trainer's allocators have cached."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free = total = 0
    if device != "cpu":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(torch.device(device).index)
    threads, descriptors = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return dict(zip(SLACK, (round(resident / 2**20, 1), (total - free) / 2**20, threads, descriptors), strict=True))


def run(phases: int, device: str) -> None:
    policy, rng, start = make_policy(device), np.random.default_rng(0), time.perf_counter()
    engine = RolloutEngine(policy, seed=0, device=device)
    scale, tolerance = (1, 1e-3) if device == "cpu" else (3, 0.25)  # stale weights are off by about 1
    reports, gaps, tokens = [], [], 0
    unfinished: list[Sample] = []
    for phase in range(1, phases + 1):
        with engine.generating(policy):
            samples = roll_out(engine, rng, scale, unfinished)
            audit_pages(engine)
        unfinished, tokens = [s for s in samples if not s.finished], tokens + engine.stats()["generated_tokens"]
        gaps.append(float(train(policy, phase, [samples[0], samples[-1]], rng).mean()))
        if engine.memory().total or not gaps[-1] < tolerance:
            raise SystemExit(f"phase {phase} ended with {engine.memory()} and a mean logprob gap of {gaps[-1]}")
        if phase % max(phases // REPORTS, 1) == 0:
            reports.append(usage(device))
            progress = {"phase": phase, "seconds": round(time.perf_counter() - start, 1), "tokens": tokens}
            print(json.dumps(progress | reports[-1] | {"mean_gap": np.mean(gaps), "worst_gap": max(gaps)}), flush=True)
    warm, last = reports[:WARM_REPORTS][-1], reports[-1]
    if grown := [name for name, slack in SLACK.items() if last[name] > warm[name] + slack]:
        raise SystemExit(f"these have grown: {', '.join(grown)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--phases", type=int, default=1000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    run(**vars(parser.parse_args()))
