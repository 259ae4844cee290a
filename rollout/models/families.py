"""How each `model_type` differs from the others. Its defaults are those that transformers gives it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rollout.models import moe
from rollout.models.fields import Fields
from rollout.models.moe import MoEConfig


class Family(NamedTuple):
    """A switch is fixed, or is the name of the field that turns it on."""

    defaults: dict[str, Any]
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    interleaved_rotary: bool | str = False
    rope_theta: float = 10_000.0
    head_norms: bool = False
    mla: bool = False
    multipliers: bool = False
    vision: bool = False
    moe: Callable[[Fields, int], MoEConfig] | None = None  # takes the number of layers
    unread: tuple[str, ...] = ("sliding_window",)  # fields that its configs may carry, and its model ignores
    only: Mapping[str, Any] = {}  # fields for which the engine implements this one value

    def but(self, defaults: dict[str, Any], **changes: Any) -> "Family":
        return self._replace(defaults=self.defaults | defaults, **changes)


LLAMA = Family({"max_position_embeddings": 2048}, "attention_bias", "attention_bias", "mlp_bias")

GRANITE_MOE = LLAMA.but(
    {"num_local_experts": 8, "num_experts_per_tok": 2}, mlp_bias=False, multipliers=True, moe=moe.granite
)

QWEN2 = Family(
    {"max_position_embeddings": 32768, "num_key_value_heads": 32}
    | {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    qkv_bias=True,
    unread=(),
)
QWEN3 = QWEN2.but({"head_dim": 128}, qkv_bias="attention_bias", output_bias="attention_bias", head_norms=True)
QWEN3_MOE = QWEN3.but(
    {"num_key_value_heads": 4, "head_dim": None}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    moe=moe.qwen,
    unread=("max_window_layers", "layer_types"),  # its window, if on, is in every layer
)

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
    moe=moe.ernie,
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
ERNIE_VL = ERNIE_MOE.but(
    {"moe_intermediate_size": [1536, 512]},
    moe=moe.ernie_vl,
    vision=True,
    # A hard gate is one that lets a token choose only among its own modality's experts.
    only={**ERNIE_MOE.only, "moe_use_hard_gate": True, "moe_use_token_type_bias": False, "mm_vocab_size": 0},
)

DEEPSEEK_V3 = Family(
    {"max_position_embeddings": 4096, "rope_interleave": True, "num_nextn_predict_layers": 1}
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
    | {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    interleaved_rotary="rope_interleave",
    mla=True,
    moe=moe.deepseek,
    unread=("num_key_value_heads", "head_dim", "sliding_window"),
    only={"attention_bias": False, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
)

FAMILIES = {
    "llama": LLAMA,
    "granitemoe": GRANITE_MOE,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "ernie4_5": ERNIE,
    "ernie4_5_moe": ERNIE_MOE,
    "ernie4_5_vl_moe": ERNIE_VL,
    "ernie4_5_moe_vl": ERNIE_VL,  # in the original checkpoint
    "deepseek_v3": DEEPSEEK_V3,
}
