"""A saved PEFT adapter, laid over its base model's tensors as transformers loads the two."""

import re
from collections.abc import Mapping
from typing import Any

from rollout.errors import WeightsError
from rollout.models.config import Fields
from rollout.weights.names import EMBEDDING, HEAD, canonical_name
from rollout.weights.safetensors_file import SavedTensor
from rollout.weights.sources import check_factors, describe
from rollout_kernels.interface.copies import Adapted, Scaled

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_VARIANTS = re.compile(
    r"use_(?!rslora).*|(?!eva_).*_config|lora_bias|target_parameters|trainable_token_indices|alora_invocation_tokens"
    r"|layer_replication|ensure_weight_tying"
)
_LEAVE_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")  # other initialisations change it on loading
_ADVICE = "load it with PEFT and pass the model"


def check_adapter(config: Mapping[str, Any]) -> None:
    refused = [name for name, value in config.items() if value and _VARIANTS.fullmatch(name)]
    if config.get("peft_type") != "LORA":
        refused = ["peft_type"]
    if config.get("init_lora_weights") not in _LEAVE_THE_BASE:
        refused.append("init_lora_weights")
    if refused:
        name = refused[0]
        raise WeightsError(f"the saved adapter has {name}={config.get(name)!r:.80}, which is not read: {_ADVICE}")


def with_adapter(base: list[SavedTensor], adapter: list[SavedTensor], config: Mapping[str, Any]) -> list[SavedTensor]:
    tensors = {canonical_name(saved.entry.name): saved for saved in base}
    before = dict(tensors)
    factors: dict[tuple[str, bool], dict[str, SavedTensor]] = {}
    for saved in adapter:
        if match := _FACTOR.fullmatch(saved.entry.name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = saved
        else:  # a trained copy, a bias or a resized embedding
            name = saved.entry.name.replace(".base_layer.", ".")
            tensors[canonical_name(name)] = saved.named(name)
    if not factors:
        raise WeightsError("the saved adapter has no LoRA factors")
    touched = {canonical_name(f"{module}.weight") for module, _ in factors}
    touched |= {name for name, saved in tensors.items() if saved is not before.get(name)}
    if touched & {EMBEDDING, HEAD}:  # a tied pair is saved once, and the adapter parts it
        for name, other in (EMBEDDING, HEAD), (HEAD, EMBEDDING):
            if name not in tensors and other in before:
                tensors[name] = before[other].named(name)
    for (module, is_embedding), pair in factors.items():
        name = canonical_name(f"{module}.weight")
        weight = tensors.get(name)
        if weight is None or len(pair) < 2 or isinstance(weight.data, Scaled) or weight.entry.layout == "paddle":
            raise WeightsError(f"the saved adapter of {module} lacks a factor or a plain PyTorch matrix: {_ADVICE}")
        left, right = (pair["A"].read().T, pair["B"].read().T) if is_embedding else (pair["B"].read(), pair["A"].read())
        check_factors(weight.entry, describe(module, left), describe(module, right))
        tensors[name] = SavedTensor(weight.entry, Adapted(weight, left, right, _scale(config, module, len(right))))
    return list(tensors.values())


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    fields = Fields(config, "of the adapter ")
    alphas = fields.section("alpha_pattern")
    try:
        pattern = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise fields.invalid("alpha_pattern", "keyed by regular expressions") from error
    alpha = fields.number("lora_alpha", 8) if pattern is None else alphas.number(pattern)
    return alpha / (rank**0.5 if fields.flag("use_rslora") else rank)
