"""ERNIE 4.5, dense and MoE."""

from dataclasses import replace

from rollout.models.config import Fields
from rollout.models.family import Family, read_moe
from rollout_kernels.interface.layers import MoEConfig


def read_ernie_moe(fields: Fields, layers: int) -> MoEConfig:
    first, step = fields.count("moe_layer_start_index", 1, least=0), fields.count("moe_layer_interval", 1)
    last = fields.count("moe_layer_end_index", -1, least=-1)
    sparse = (layer for layer in range(step - 1, layers, step) if first <= layer and (layer <= last or last == -1))
    experts, top_k = fields.first_of("num_experts", "moe_num_experts"), fields.first_of("num_experts_per_tok", "moe_k")
    moe = read_moe(fields, sparse, experts, top_k)
    return moe._replace(shared_size=fields.count("moe_num_shared_experts", least=0) * moe.expert_size)


ERNIE = Family(
    {"max_position_embeddings": 131072, "num_key_value_heads": 2, "head_dim": 128}
    | {"rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    *("use_bias", "use_bias", "use_bias"),
    interleaved_rotary=True,
    rope_theta=500_000.0,
)
ERNIE_MOE = ERNIE.but(
    {"num_key_value_heads": 4, "head_dim": None}
    | {"moe_num_experts": 64, "moe_k": 6, "moe_intermediate_size": 1536, "moe_num_shared_experts": 2},
    extend=lambda config, fields: replace(config, moe=read_ernie_moe(fields, config.layers)),
    renames={"mlp.moe_statics": "mlp.gate.moe_statics"},
    router_dtype="float32",
    choice_bias=("moe_statics.e_score_correction_bias", (1,)),
    only={
        "use_bias": False,  # it would give the head a bias too
        "moe_norm_min": 1e-12,
        "moe_norm_gate_logits": True,
        "moe_use_aux_free": True,
        "moe_use_hard_gate": False,
        "moe_group_experts": False,
        "moe_gate_act": "softmax",
        "scoring_func": "softmax",
    },
)
