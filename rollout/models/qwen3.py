"""Qwen3 and Qwen3 MoE."""

from dataclasses import replace

from rollout.models.config import Fields, ModelConfig
from rollout.models.family import read_moe
from rollout.models.qwen2 import QWEN2


def _with_moe(config: ModelConfig, fields: Fields) -> ModelConfig:
    dense, step = fields.get("mlp_only_layers", []), fields.count("decoder_sparse_step", 1)
    if not isinstance(dense, list | tuple) or not all(isinstance(layer, int) for layer in dense):
        raise fields.invalid("mlp_only_layers", "a list of layer numbers")
    sparse = (layer for layer in range(step - 1, config.layers, step) if layer not in dense)
    moe = read_moe(fields, sparse, fields.first_of("num_local_experts", "num_experts"), "num_experts_per_tok")
    return replace(config, moe=moe._replace(normalize=fields.flag("norm_topk_prob")))


QWEN3 = QWEN2.but({"head_dim": 128}, qkv_bias="attention_bias", output_bias="attention_bias", head_norms=True)
QWEN3_MOE = QWEN3.but(
    {"num_key_value_heads": 4, "head_dim": None}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    extend=_with_moe,
    unread=("max_window_layers", "layer_types"),  # its window, if on, is in every layer
)
