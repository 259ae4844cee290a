"""Time whole rollout phases: update_weights, generate, sleep.

    rollout-bench --model qwen3-1.7b math reasoning agent      a built-in shape, with random weights
    rollout-bench --model HuggingFaceTB/SmolLM2-135M-Instruct  a checkpoint, on a small batch
    rollout-bench first.json second.json                       workload files

A workload fixes the prompts and every sample's length, so that any two engines do the same work. A workload file
holds: name, config, prompts (token ids), n, max_tokens (one number, or [prompt][sample]), temperature and top_p. It
may hold replies ([prompt][sample][turn]: the ids that extend a sample after each turn but its last) and final_norm (the
last norm's weight, beside random ones). The floor is the time that an H100 needs at one token a step, in bfloat16.
"""

import argparse
import importlib
import importlib.util
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollout import RolloutEngine, RolloutError, Sample, SamplingParams
from rollout.models.decoder import Decoder
from rollout.models.loader import checkpoint_folder, read_model
from rollout.weights.targets import targets_of
from rollout_examples.workloads import (
    RECIPES,
    SHAPES,
    Workload,
    floor_seconds,
    read_workload,
)
from rollout_kernels.frameworks.views import numpy_dtype
from rollout_kernels.interface.ranks import Ranks


def random_weights(config: dict[str, Any], device: str, dtype: str) -> dict[str, Any]:
    """What a new model has. They lie on the engine's GPU, as a trainer's do, if PyTorch can put them there."""
    decoder = Decoder(read_model(config).config, Ranks())
    targets = targets_of(decoder)
    shapes: dict[str, tuple[int, ...]] = {}
    for weight in decoder.weights:  # as transformers holds them: experts packed, and nothing else fused
        names = [weight.name] if decoder.shard_specs[weight].experts else targets[weight.name].parts
        shapes |= {name: targets[name].shape for name in names}
    torch = importlib.import_module("torch") if device != "cpu" and importlib.util.find_spec("torch") else None
    if torch and torch.cuda.is_available():
        place = {"device": device.replace("gpu", "cuda"), "dtype": getattr(torch, dtype)}
        generator = torch.Generator(place["device"]).manual_seed(0)
        tensors = {name: torch.ones(size, **place) for name, size in shapes.items()}
        return {name: t.normal_(0, 0.02, generator=generator) if t.ndim > 1 else t for name, t in tensors.items()}
    noise = np.random.default_rng(0).normal(0, 0.02, 2**24 - 3).astype(numpy_dtype(dtype))
    return {
        name: np.resize(noise[: math.prod(size)], size) if len(size) > 1 else np.ones(size, noise.dtype)
        for name, size in shapes.items()
    }


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def run(engine: RolloutEngine, workload: Workload) -> list[Sample]:
    """A sample with a reply left is extended and submitted again as soon as its turn ends. Its tag is its prompt's."""
    settings: dict[str, Any] = {"n": workload["n"], "temperature": workload["temperature"], "top_p": workload["top_p"]}
    params = [SamplingParams(max_tokens=lengths, ignore_eos=True, **settings) for lengths in workload["max_tokens"]]
    if "replies" not in workload:
        return list(engine.generate(workload["prompts"], params, tags=range(len(params))))
    replies, samples = [list(map(iter, group)) for group in workload["replies"]], []
    with engine.session() as session:
        session.submit(workload["prompts"], params, tags=range(len(params)))
        for sample in session:
            if (reply := next(replies[sample.tag][sample.sample_index], None)) is None:
                samples.append(sample)
            else:
                session.submit(sample.extend(reply))
    return samples


def phase(
    engine: RolloutEngine, weights: Any, workload: Workload, samples: list[Sample] | None = None
) -> dict[str, Any]:
    """Starts and ends asleep, so generate's time includes taking memory for the cache. Adds to `samples`."""
    kept = [] if samples is None else samples
    update = seconds(lambda: engine.update_weights(weights, layout="torch" if isinstance(weights, dict) else None))
    generate = seconds(lambda: kept.extend(run(engine, workload)))
    memory, sleep, stats = engine.memory(), seconds(engine.sleep), engine.stats()
    return {
        "workload": workload["name"],
        "tokens": stats["generated_tokens"],
        "generate_s": generate,
        "tokens_per_s": round(stats["generated_tokens"] / generate),
        "prefill_s": stats["prefill_seconds"],
        "update_s": update,
        "sleep_s": sleep,
        "peak_gib": stats["peak_memory_bytes"] / 2**30,
        "kv_gib": memory.kv / 2**30,
        "preemptions": stats["preemptions"],
    }


def measure(workloads: list[Workload], repeats: int, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Workloads that share a model share an engine. Start-up is building it and its first phase, of one token."""
    first, start = workloads[0], time.perf_counter()
    engine = RolloutEngine(model := first["config"], seed=0, **options)
    built = time.perf_counter() - start
    weights: Any = (
        checkpoint_folder(model) if isinstance(model, str) else random_weights(model, engine.device, engine.dtype)
    )
    prompts = [first["prompts"][0][:64]]
    token = Workload(name="", config=model, prompts=prompts, n=1, max_tokens=[1], temperature=1.0, top_p=first["top_p"])
    startup = built + seconds(lambda: phase(engine, weights, token))
    switch = min(seconds(lambda: phase(engine, weights, token)) for _ in range(3))
    for workload in workloads:
        if isinstance(weights, dict):
            weights["norm.weight"][:] = workload.get("final_norm", 1)
        samples: list[Sample] = []
        rows = [phase(engine, weights, workload, None if repeat else samples) for repeat in range(repeats)]
        best, floor = min(rows, key=lambda row: row["generate_s"]), floor_seconds(model, samples)
        best |= {"h100_floor_s": floor, "over_floor": best["generate_s"] / floor}
        yield best | {"startup_s": startup, "switch_s": switch, "device": engine.device, "dtype": engine.dtype}
    engine.close()


def print_table(rows: list[dict[str, Any]]) -> None:
    cells = [list(rows[0])] + [[f"{v:.3f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["small"], help=f"files, or any of: {', '.join(RECIPES)}")
    parser.add_argument("--model", default="smollm2-135m", help=f"a hub id, a folder, or one of: {', '.join(SHAPES)}")
    parser.add_argument("--seed", type=int, default=0, help="of the built-in workloads")
    parser.add_argument("--repeats", type=int, default=2, help="the quickest is reported")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    for option in ("--device", "--backend", "--dtype", "--quantization"):
        parser.add_argument(option)
    parser.add_argument("--max-gib", type=float, help="the engine's max_memory")
    args = parser.parse_args(arguments)
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    options = {"device": args.device, "backend": args.backend, "dtype": args.dtype, "quantization": args.quantization}
    options["max_memory"] = args.max_gib and math.floor(args.max_gib * 2**30)

    by_model: dict[str, list[Workload]] = {}
    try:
        for name in args.workloads:
            workload = read_workload(name, args.model, args.seed)
            by_model.setdefault(json.dumps(workload["config"], sort_keys=True), []).append(workload)
        rows = [row for workloads in by_model.values() for row in measure(workloads, args.repeats, options)]
    except RolloutError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print_table(rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
