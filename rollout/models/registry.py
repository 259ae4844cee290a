"""The model families, by `model_type`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollout.models import deepseek_v3, ernie4_5, ernie4_5_vl, granite_moe, llama, qwen2, qwen3
from rollout.models.config import Fields, ModelConfig

FAMILIES = {
    "llama": llama.LLAMA,
    "granitemoe": granite_moe.GRANITE_MOE,
    "qwen2": qwen2.QWEN2,
    "qwen3": qwen3.QWEN3,
    "qwen3_moe": qwen3.QWEN3_MOE,
    "ernie4_5": ernie4_5.ERNIE,
    "ernie4_5_moe": ernie4_5.ERNIE_MOE,
    "ernie4_5_vl_moe": ernie4_5_vl.ERNIE_VL,
    "ernie4_5_moe_vl": ernie4_5_vl.ERNIE_VL,  # in the original checkpoint
    "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Raises `RolloutError`, naming the field, for a value that is missing, makes no sense or is not implemented."""
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise Fields(raw).invalid("model_type", f"one of {', '.join(FAMILIES)}")
    config = FAMILIES[name].read_config(raw)
    return replace(config, moe=None) if config.moe and not config.moe.layers else config
