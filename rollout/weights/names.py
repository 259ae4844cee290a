"""The names that trainers give to a model's tensors, and the rows of the engine's weights that each one fills."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from rollout.models.config import ModelConfig
from rollout.models.decoder import Decoder
from rollout_kernels.backend import Weight

HEAD = "lm_head.weight"
PADDLENLP_PREFIXES = ("llama", "qwen2")

# Model classes add the first names; data parallelism, torch.compile and activation checkpointing add the others.
_WRAPPERS = re.compile(
    rf"(?<![^.])(?:model|{'|'.join(PADDLENLP_PREFIXES)}|module|_layers|_orig_mod|_checkpoint_wrapped_module)\."
)
_SYNONYMS = {
    "gate_up_fused_proj": "gate_up_proj",
    "up_gate_proj": "gate_up_proj",  # the gates come first, in spite of the name
    "embedding.embed_tokens": "embed_tokens",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
}
_SYNONYM = re.compile("|".join(map(re.escape, _SYNONYMS)))
_ROTARY_BUFFER = re.compile(r"(?:^|\.)rotary_emb\.(?:original_)?(?:inv_freq|cos_cached|sin_cached|cos_sin_table)$")


class Role(Enum):
    FIXED = auto()  # a vector or the embedding: the same in every layout
    LINEAR = auto()
    HEAD = auto()


class Rows(NamedTuple):
    source_row: int
    length: int
    target_row: int


class Target(NamedTuple):
    """Where a source's tensor goes."""

    weight: Weight
    role: Role
    parts: tuple[str, ...]  # the tensors that it holds, as transformers names them
    runs: tuple[Rows, ...]
    interleaved: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """In the "torch" layout."""
        return (sum(run.length for run in self.runs), *self.weight.shape[1:])


def plain_name(name: str) -> str:
    return _SYNONYM.sub(lambda match: _SYNONYMS[match[0]], _WRAPPERS.sub("", name))


def is_rotary_buffer(name: str) -> bool:
    """Older checkpoints store tables that the engine computes from the config."""
    return _ROTARY_BUFFER.search(name) is not None


def targets_of(model: Decoder) -> dict[str, Target]:
    """By plain name. A fused weight can be given whole or part by part."""
    config = model.config
    keys = config.kv_heads * config.head_dim
    fused = {
        "qkv_proj": {"q_proj": config.heads * config.head_dim, "k_proj": keys, "v_proj": keys},
        "gate_up_proj": {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size},
    }
    targets = {}
    for weight in model.weights:
        role = Role.LINEAR if len(weight.shape) == 2 and weight is not model.embedding else Role.FIXED
        whole = Target(weight, role, (weight.name,), (Rows(0, weight.shape[0], 0),))
        module = weight.name.split(".")[-2]
        if module in fused:
            parts = dict(_parts(whole, module, fused[module]))
            targets.update(parts)
            whole = whole._replace(parts=tuple(parts))
        if module == "qkv_proj":
            whole = whole._replace(runs=tuple(_interleaved_runs(config)), interleaved=True)
        targets[weight.name] = whole
    targets[HEAD] = targets[model.head.name]._replace(role=Role.HEAD, parts=(HEAD,))
    return targets


def _parts(whole: Target, module: str, sizes: Mapping[str, int]) -> Iterator[tuple[str, Target]]:
    for (part, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
        name = whole.weight.name.replace(module, part)
        yield name, whole._replace(parts=(name,), runs=(Rows(0, size, end - size),))


def _interleaved_runs(config: ModelConfig) -> Iterator[Rows]:
    """The Paddle libraries fuse by KV group: a group's query heads, its key, its value, then the next group."""
    head, groups = config.head_dim, config.kv_heads
    queries = config.heads // groups * head
    for group in range(groups):
        start = group * (queries + 2 * head)
        yield Rows(start, queries, group * queries)
        yield Rows(start + queries, head, (config.heads + group) * head)
        yield Rows(start + queries + head, head, (config.heads + groups + group) * head)
