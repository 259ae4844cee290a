"""The benchmark's model shapes and workloads, and the least time that each can take."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

import msgspec
import numpy as np

from rollout import RolloutError, Sample
from rollout.models.decoder import Decoder
from rollout.models.loader import read_model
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
    stream: int  # of the random numbers that it is drawn with
    prompts: int
    n: int
    prompt_lengths: tuple[int, int]
    median_response: int
    longest_response: int
    top_p: float = 1.0
    turns: int = 1


RECIPES = {
    "math": Recipe(0, 64, 8, (64, 256), 256, 1024),
    "context": Recipe(1, 32, 16, (1536, 2560), 192, 512, top_p=0.95),
    "tail": Recipe(2, 8, 8, (64, 256), 400, 3072),
    "ppo": Recipe(3, 256, 1, (256, 768), 160, 512, top_p=0.95),
    "reasoning": Recipe(4, 8, 8, (64, 256), 2500, 8192),
    "agent": Recipe(5, 16, 8, (1024, 2048), 64, 256, turns=8),
    "small": Recipe(4, 4, 8, (32, 96), 24, 48),
    "single": Recipe(5, 1, 1, (128, 128), 512, 512),
    "crowd": Recipe(6, 512, 8, (64, 256), 128, 512),
    "long": Recipe(7, 4, 8, (24000, 32000), 128, 256),
}
REPLY_TOKENS = 32, 256
BYTES_PER_SECOND, FLOP_PER_SECOND = 3.0e12, 7.5e14  # an H100's device copy and bfloat16 GEMM, measured


class Workload(TypedDict):
    name: str
    config: dict[str, Any] | str
    prompts: Annotated[list[list[int] | str], msgspec.Meta(min_length=1)]
    n: int
    max_tokens: list[list[int] | int]  # [prompt][sample], in each turn
    temperature: float
    top_p: float
    replies: NotRequired[list[list[list[list[int]]]]]  # [prompt][sample][turn]: a tool's ids
    final_norm: NotRequired[float]  # the last norm's random weights


def make_workload(recipe_name: str, model: str, vocab_size: int, seed: int) -> Workload:
    """Lengths are log-normal, and a prompt's samples share its difficulty."""
    recipe = RECIPES[recipe_name]
    rng, (shortest, longest) = np.random.default_rng([seed, recipe.stream]), recipe.prompt_lengths

    def ids(count: int) -> list[int]:
        return (rng.integers(0, 150000, count) % vocab_size).tolist()

    prompts = [ids(int(rng.integers(shortest, longest + 1))) for _ in range(recipe.prompts)]
    spread = rng.normal(0, 0.6, (recipe.prompts, 1)) + rng.normal(0, 0.5, (recipe.prompts, recipe.n))
    workload = Workload(
        name=f"{Path(model).name}-{recipe_name}",
        config=SHAPES.get(model, model),
        prompts=[*prompts],
        n=recipe.n,
        max_tokens=np.clip(recipe.median_response * np.exp(spread), 8, recipe.longest_response).astype(int).tolist(),
        temperature=1.0,
        top_p=recipe.top_p,
    )
    if recipe.turns > 1:
        sizes = rng.integers(*REPLY_TOKENS, (recipe.prompts, recipe.n, recipe.turns - 1))
        workload["replies"] = [[list(map(ids, sample)) for sample in group] for group in sizes]
    return workload


def read_workload(name: str, model: str, seed: int) -> Workload:
    if name in RECIPES:
        return make_workload(name, model, read_model(SHAPES.get(model, model)).config.vocab_size, seed)
    try:
        fields = json.loads(Path(name).read_bytes())
        if isinstance(fields["max_tokens"], int):
            fields["max_tokens"] = [fields["max_tokens"]] * len(fields["prompts"])
        workload = msgspec.convert(fields, Workload)
        if "replies" in workload and list(map(len, workload["replies"])) != [workload["n"]] * len(workload["prompts"]):
            raise ValueError("replies must have a list of turns for each sample of each prompt")
        return workload
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RolloutError(f"{name} is neither one of {', '.join(RECIPES)} nor a workload file: {error!r}") from error


def floor_seconds(config: dict[str, Any] | str, samples: Sequence[Sample]) -> float:
    """What an H100 needs in bfloat16 for the bytes and operations of these samples, at one token a step.

    All run at once, each prompt is read once for its group, and experts are chosen evenly.
    """
    decoder = Decoder(read_model(config).config, Ranks())
    spec, sizes = decoder.spec("bfloat16", 1, 1), [0, 0]
    for weight, shard_spec in decoder.shard_specs.items():
        if "_proj" in weight.name and weight.name.startswith("layers.") and len(weight.shape) == 2:
            sizes[bool(shard_spec.experts)] += math.prod(weight.shape)
    (dense, experts), head = sizes, spec.hidden_size * spec.vocab_size
    chosen = spec.moe.top_k / spec.moe.experts if spec.moe else 0
    steps = max(int(sample.response_mask.sum()) for sample in samples)
    rows, replied, cached = np.zeros((3, steps))
    groups: dict[Any, tuple[int, int]] = {}  # a prompt's length, and its last step
    for sample in samples:
        places = np.flatnonzero(sample.response_mask)
        rows[: len(places)] += 1
        replied[1 : len(places)] += np.diff(places) - 1
        cached[: len(places)] += places
        groups[sample.tag] = max(groups.get(sample.tag, (0, 0)), (len(sample.prompt_ids), len(places)))
    for length, last in groups.values():
        cached[:last] += length
    prompts, token_flop = np.array([length for length, _ in groups.values()], float), 2 * (dense + chosen * experts)
    layers, shape = len(spec.layers), spec.attention
    attention_flop = layers * shape.heads * (shape.key_width + shape.value_width)
    prefill = (token_flop * prompts + attention_flop * prompts**2).sum() / FLOP_PER_SECOND
    weight_bytes = 2 * (dense + head + experts * (1 - (1 - chosen) ** rows))
    gemms = np.maximum(
        weight_bytes / BYTES_PER_SECOND, (token_flop * (rows + replied) + 2 * head * rows) / FLOP_PER_SECOND
    )
    return float(prefill + (gemms + 2 * cached * layers * shape.slot_width / BYTES_PER_SECOND)[1:].sum())
