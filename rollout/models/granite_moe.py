"""Granite MoE: Llama's attention, experts in every layer, and four multipliers."""

from dataclasses import replace

from rollout.models.config import Fields, ModelConfig
from rollout.models.family import read_moe
from rollout.models.llama import LLAMA
from rollout_kernels.interface.layers import Scales


def _extend(config: ModelConfig, fields: Fields) -> ModelConfig:
    # Granite takes a softmax over the chosen experts, which equals normalising their part of one over all.
    moe = read_moe(fields, range(config.layers), "num_local_experts", "num_experts_per_tok", "intermediate_size")
    scales = Scales(
        embedding=fields.number("embedding_multiplier", 1.0),
        attention=fields.number("attention_multiplier", 1.0) * config.head_dim**0.5,  # it replaces the usual scale
        residual=fields.number("residual_multiplier", 1.0),
        logits=1 / fields.number("logits_scaling", 1.0),
    )
    return replace(config, moe=moe, scales=scales)


GRANITE_MOE = LLAMA.but(
    {"num_local_experts": 8, "num_experts_per_tok": 2},
    mlp_bias=False,
    paddlenlp_rope="default",
    extend=_extend,
    renames={
        "block_sparse_moe.experts": "mlp.experts",
        "block_sparse_moe.input_linear": "mlp.experts.gate_up_proj",
        "block_sparse_moe.output_linear": "mlp.experts.down_proj",
        "block_sparse_moe.router.weight": "mlp.gate.weight",
        "block_sparse_moe.router.layer": "mlp.gate",
    },
)
