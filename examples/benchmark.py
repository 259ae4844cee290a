"""Time whole rollout phases: update_weights, generate, sleep.

    rollout-bench --model qwen3-1.7b math context tail ppo     a built-in shape, with random weights
    rollout-bench --model HuggingFaceTB/SmolLM2-135M-Instruct  a checkpoint, on a small batch
    rollout-bench first.json second.json                       workload files

A workload fixes the prompts and every sample's length, so that any two engines do the same work. A workload file
holds: name, config, prompts (token ids), n, max_tokens (one number, or [prompt][sample]), temperature and top_p.
"""

import argparse
import importlib
import importlib.util
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollout import RolloutEngine, RolloutError, SamplingParams
from rollout.models.decoder import Decoder
from rollout.models.origin import checkpoint_folder, read_model
from rollout.weights.targets import targets_of
from rollout_kernels.frameworks.views import numpy_dtype
from rollout_kernels.interface.ranks import Ranks


def shape(family: str, *sizes: int, tied: bool) -> dict[str, Any]:
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    fixed = {"model_type": family, "max_position_embeddings": 40960, "rope_theta": 1e6, "tie_word_embeddings": tied}
    return fixed | dict(zip(names.split(), sizes, strict=True))


_DEEPSEEK_MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
SHAPES = {
    "qwen3-1.7b": shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151936, tied=True),
    "qwen3-8b": shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, tied=False),
    # Qwen3-30B-A3B with 12 of its 48 layers, so that a trainer's copy fits beside it.
    "qwen3-moe": shape("qwen3_moe", 12, 2048, 6144, 32, 4, 128, 151936, tied=False)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    # DeepSeek-V3 at full width, with 5 of its 61 layers and 32 of its 256 experts.
    "deepseek-v3": shape("deepseek_v3", 5, 7168, 18432, 128, 128, 64, 129280, tied=False)
    | {"first_k_dense_replace": 1, "n_routed_experts": 32, "max_position_embeddings": 163840, "rope_theta": 1e4}
    | {"rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096} | _DEEPSEEK_MSCALES},
    "qwen2.5-7b": shape("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, tied=False),
    "llama-3.2-1b": shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "ernie-4.5-0.3b": shape("ernie4_5", 18, 1024, 3072, 16, 2, 128, 103424, tied=True),
    "smollm2-135m": shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
}


class Recipe(NamedTuple):
    prompts: int
    n: int
    shortest_prompt: int
    longest_prompt: int
    median_response: int
    longest_response: int
    top_p: float = 1.0


RECIPES = {
    "math": Recipe(64, 8, 64, 256, 256, 1024),
    "context": Recipe(32, 16, 1536, 2560, 192, 512, top_p=0.95),
    "tail": Recipe(8, 8, 64, 256, 400, 3072),
    "ppo": Recipe(256, 1, 256, 768, 160, 512, top_p=0.95),
    "small": Recipe(4, 8, 32, 96, 24, 48),
    "single": Recipe(1, 1, 128, 128, 512, 512),
    "crowd": Recipe(512, 8, 64, 256, 128, 512),
    "long": Recipe(4, 8, 24000, 32000, 128, 256),
}


def make_workload(recipe_name: str, model: str, vocab_size: int, seed: int) -> dict[str, Any]:
    """Lengths are log-normal, and a prompt's samples share its difficulty."""
    recipe = RECIPES[recipe_name]
    rng = np.random.default_rng([seed, list(RECIPES).index(recipe_name)])
    prompts = [
        rng.integers(0, 150000, rng.integers(recipe.shortest_prompt, recipe.longest_prompt + 1)) % vocab_size
        for _ in range(recipe.prompts)
    ]
    spread = rng.normal(0, 0.6, (recipe.prompts, 1)) + rng.normal(0, 0.5, (recipe.prompts, recipe.n))
    return {
        "name": f"{Path(model).name}-{recipe_name}",
        "config": SHAPES.get(model, model),
        "prompts": [prompt.tolist() for prompt in prompts],
        "n": recipe.n,
        "max_tokens": np.clip(recipe.median_response * np.exp(spread), 8, recipe.longest_response).astype(int).tolist(),
        "temperature": 1.0,
        "top_p": recipe.top_p,
    }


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


def phase(engine: RolloutEngine, weights: Any, workload: dict[str, Any]) -> dict[str, Any]:
    """Starts and ends asleep, so generate's time includes taking memory for the cache."""
    settings = {"n": workload["n"], "temperature": workload["temperature"], "top_p": workload["top_p"]}
    params = [SamplingParams(max_tokens=lengths, ignore_eos=True, **settings) for lengths in workload["max_tokens"]]
    update = seconds(lambda: engine.update_weights(weights, layout="torch" if isinstance(weights, dict) else None))
    generate = seconds(lambda: engine.generate(workload["prompts"], params))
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


def measure(workloads: list[dict[str, Any]], repeats: int, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Workloads that share a model share an engine. Start-up is building it and its first phase, of one token."""
    model = workloads[0]["config"]
    start = time.perf_counter()
    engine = RolloutEngine(model, seed=0, **options)
    built = time.perf_counter() - start
    stored = isinstance(model, str)
    weights = checkpoint_folder(model) if stored else random_weights(model, engine.device, engine.dtype)
    token = workloads[0] | {"prompts": [workloads[0]["prompts"][0][:64]], "n": 1, "max_tokens": [[1]]}
    startup = built + seconds(lambda: phase(engine, weights, token))
    switch = min(seconds(lambda: phase(engine, weights, token)) for _ in range(3))
    for workload in workloads:
        best = min((phase(engine, weights, workload) for _ in range(repeats)), key=lambda row: row["generate_s"])
        yield best | {"startup_s": startup, "switch_s": switch, "device": engine.device, "dtype": engine.dtype}
    engine.close()


def print_table(rows: list[dict[str, Any]]) -> None:
    cells = [list(rows[0])] + [[f"{v:.3f}" if isinstance(v, float) else str(v) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def read_workload(name: str, model: str, seed: int) -> dict[str, Any]:
    if name in RECIPES:
        return make_workload(name, model, read_model(SHAPES.get(model, model)).config.vocab_size, seed)
    try:
        workload = json.loads(Path(name).read_bytes())
        if not isinstance(workload["max_tokens"], list):
            workload["max_tokens"] = [workload["max_tokens"]] * len(workload["prompts"])
        if not isinstance(workload["prompts"][0], list | str):
            raise ValueError("prompts must be a list of prompts")
        return {key: workload[key] for key in ("name", "config", "prompts", "n", "max_tokens", "temperature", "top_p")}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RolloutError(f"{name} is neither one of {', '.join(RECIPES)} nor a workload file: {error!r}") from error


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

    by_model: dict[str, list[dict[str, Any]]] = {}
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
