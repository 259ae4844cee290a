"""DeepSeek-V3 and R1: MLA, and a MoE that chooses by sigmoid scores within the best groups of experts."""

from dataclasses import replace

from rollout.inputs.limits import MOST_LAYERS
from rollout.models.config import Fields, ModelConfig
from rollout.models.family import Family, read_moe
from rollout.models.rope import yarn_score_scale
from rollout_kernels.interface.layers import MLAConfig, MoEConfig, Scales

_FIXED_EPS = 1e-6  # of the norms that do not read rms_norm_eps: PaddleNLP's, and in transformers the latents'


def _extend(config: ModelConfig, fields: Fields) -> ModelConfig:
    ranks = fields.count("kv_lora_rank"), fields.count("q_lora_rank", 0, least=0)
    latent_eps = config.norm_eps if fields.library == "paddleformers" else _FIXED_EPS
    return replace(
        config,
        kv_heads=1,
        norm_eps=_FIXED_EPS if fields.library == "paddlenlp" else config.norm_eps,
        moe=_read_moe(fields, config.layers),
        scales=Scales(attention=yarn_score_scale(fields)),
        mla=MLAConfig(*ranks, fields.count("qk_nope_head_dim"), fields.count("v_head_dim"), latent_eps),
        prediction_layers=fields.count("num_nextn_predict_layers", 0, 0, MOST_LAYERS),
    )


def _read_moe(fields: Fields, layers: int) -> MoEConfig:
    sparse = range(fields.count("first_k_dense_replace", least=0), layers)
    moe = read_moe(fields, sparse, fields.first_of("num_local_experts", "n_routed_experts"), "num_experts_per_tok")
    groups, top_groups = fields.count("n_group"), fields.count("topk_group")
    if moe.experts % groups or (groups > 1 and moe.experts < 2 * groups):
        raise fields.invalid("n_group", f"a divisor of the {moe.experts} experts that leaves two in each group")
    if top_groups > groups or top_groups * moe.experts // groups < moe.top_k:
        raise fields.invalid("topk_group", f"at most n_group, {groups}, and enough for {moe.top_k} experts")
    return moe._replace(
        normalize=fields.flag("norm_topk_prob"),
        shared_size=fields.count("n_shared_experts", 0, least=0) * moe.expert_size,
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        scale=fields.number("routed_scaling_factor"),
    )


DEEPSEEK_V3 = Family(
    {"max_position_embeddings": 4096, "rope_interleave": True, "num_nextn_predict_layers": 1}
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
    | {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    interleaved_rotary="rope_interleave",
    head_dim_field="qk_rope_head_dim",
    paddlenlp_rope="yarn",
    unread=("num_key_value_heads", "head_dim", "sliding_window"),
    only={"attention_bias": False, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    extend=_extend,
    paddlenlp_prefix="deepseek_v3",
    choice_bias=("e_score_correction_bias", ()),
)
