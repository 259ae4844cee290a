"""A model's config, read from the fields that transformers, PaddleNLP and PaddleFormers save."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout.models.fields import Fields
from rollout.models.mixture import (
    Mixture,
    deepseek_mixture,
    ernie_mixture,
    ernie_vl_mixture,
    granite_mixture,
    qwen_mixture,
)
from rollout.models.rotary import read_rotary, yarn_score_scale
from rollout.models.vision import Vision, read_vision, text_fields
from rollout_kernels.model import FP8_BLOCK, Latent, Rotary, Scales


@dataclass(frozen=True, eq=False)
class ModelConfig:
    family: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int  # the usable context, YaRN's extension included
    norm_eps: float
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    rotary: Rotary
    mixture: Mixture | None
    scales: Scales
    latent: Latent | None  # then there is one KV head, and `head_dim` counts the rotated channels
    prediction_layers: int  # which a checkpoint numbers after the others, and generation does not use
    blank_token: int | None = None  # no config shows it, only a live model
    vision: Vision | None = None


class Family(NamedTuple):
    """How a `model_type` differs from the others. A switch is fixed, or is the name of the field that turns it on."""

    defaults: Mapping[str, Any]
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    head_norms: bool = False
    rope_theta: float = 10_000.0
    interleaved_rotary: bool | str = False
    latent: bool = False
    mixture: Callable[[Fields, int], Mixture] | None = None  # takes the number of layers
    multipliers: bool = False
    vision: bool = False
    unread: tuple[str, ...] = ()  # fields that its configs may carry, but that its model does not look at
    neutral_values: Mapping[str, tuple[Any, ...]] = {}  # besides NEUTRAL_VALUES


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_ERNIE_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_QWEN_MOE_DEFAULTS = {
    **_QWEN_DEFAULTS,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_ERNIE_MOE_DEFAULTS = {
    **_ERNIE_DEFAULTS,
    "num_key_value_heads": 4,
    "head_dim": None,
    "moe_num_experts": 64,
    "moe_k": 6,
    "moe_intermediate_size": 1536,
    "moe_num_shared_experts": 2,
}
_ERNIE_MOE_NEUTRAL_VALUES = {
    "use_bias": (False,),  # it would give the head a bias too
    "moe_norm_min": (1e-12,),
    "moe_norm_gate_logits": (True,),
    "moe_use_aux_free": (True,),
    "moe_use_hard_gate": (False,),
    "moe_group_experts": (False,),
    "moe_gate_act": ("softmax",),
    "scoring_func": ("softmax",),
}
_GRANITE_MOE_DEFAULTS = {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}
_DEEPSEEK_DEFAULTS = {
    "max_position_embeddings": 4096,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
}
_DEEPSEEK_NEUTRAL_VALUES = {
    "attention_bias": (False,),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
}
_ERNIE_VL = Family(
    _ERNIE_MOE_DEFAULTS | {"moe_intermediate_size": [1536, 512]},
    rope_theta=500_000.0,
    interleaved_rotary=True,
    mixture=ernie_vl_mixture,
    vision=True,
    neutral_values=_ERNIE_MOE_NEUTRAL_VALUES,
)
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, "attention_bias", "attention_bias", "mlp_bias"),
    "qwen2": Family(_QWEN_DEFAULTS, qkv_bias=True),
    "qwen3": Family({**_QWEN_DEFAULTS, "head_dim": 128}, "attention_bias", "attention_bias", head_norms=True),
    "ernie4_5": Family(
        _ERNIE_DEFAULTS, "use_bias", "use_bias", "use_bias", rope_theta=500_000.0, interleaved_rotary=True
    ),
    "qwen3_moe": Family(
        _QWEN_MOE_DEFAULTS,
        "attention_bias",
        "attention_bias",
        head_norms=True,
        mixture=qwen_mixture,
        unread=("max_window_layers", "layer_types"),  # its window, if on, is in every layer
    ),
    "ernie4_5_moe": Family(
        _ERNIE_MOE_DEFAULTS,
        rope_theta=500_000.0,
        interleaved_rotary=True,
        mixture=ernie_mixture,
        neutral_values=_ERNIE_MOE_NEUTRAL_VALUES,
    ),
    "ernie4_5_vl_moe": _ERNIE_VL,
    "ernie4_5_moe_vl": _ERNIE_VL,  # in the original checkpoint
    "granitemoe": Family(
        _GRANITE_MOE_DEFAULTS, "attention_bias", "attention_bias", mixture=granite_mixture, multipliers=True
    ),
    "deepseek_v3": Family(
        _DEEPSEEK_DEFAULTS,
        interleaved_rotary="rope_interleave",
        latent=True,
        mixture=deepseek_mixture,
        unread=("num_key_value_heads", "head_dim"),
        neutral_values=_DEEPSEEK_NEUTRAL_VALUES,
    ),
}

# Fields that change what a model computes, and the values with which they do not.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "use_rmsnorm": (True,),
    "alibi": (False,),
    "rope_interleaved": (False,),
    "rope_scaling_type": (),
    "use_long_sequence_strategies": (False,),
    "compression_ratio": (1,),
    "dual_chunk_attention_config": (),
}


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Raises `RolloutError`, naming the field, for a value that is missing, makes no sense or is not implemented."""
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise Fields(raw).invalid("model_type", f"one of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    fields = Fields({**family.defaults, **(text_fields(raw) if family.vision else raw), **dict.fromkeys(family.unread)})
    _refuse_unimplemented(fields, family)

    def has(switch: bool | str) -> bool:
        return fields.flag(switch) if isinstance(switch, str) else switch

    layers, hidden_size = fields.count("num_hidden_layers"), fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    kv_heads = 1 if family.latent else fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    rotated = "qk_rope_head_dim" if family.latent else "head_dim"
    head_dim = fields.count(rotated, hidden_size // heads)
    if head_dim % 2:
        raise fields.invalid(rotated, f"even (by default it is hidden_size // num_attention_heads), not {head_dim}")
    rotary, max_positions = read_rotary(fields, head_dim, family.rope_theta, has(family.interleaved_rotary))
    _refuse_sliding_window(fields, layers, max_positions)
    mixture = family.mixture(fields, layers) if family.mixture else None
    scales = _read_multipliers(fields, head_dim) if family.multipliers else Scales()

    return ModelConfig(
        family=name,
        layers=layers,
        hidden_size=hidden_size,
        intermediate_size=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=fields.count("vocab_size"),
        max_positions=max_positions,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        qkv_bias=has(family.qkv_bias),
        output_bias=has(family.output_bias),
        mlp_bias=has(family.mlp_bias),
        head_norms=family.head_norms,
        rotary=rotary,
        mixture=mixture if mixture and mixture.layers else None,
        scales=scales._replace(attention=yarn_score_scale(fields)) if family.latent else scales,
        latent=_read_latent(fields) if family.latent else None,
        prediction_layers=fields.count("num_nextn_predict_layers", 0, least=0) if family.latent else 0,
        vision=read_vision(raw, head_dim) if family.vision else None,
    )


def _read_latent(fields: Fields) -> Latent:
    ranks = fields.count("kv_lora_rank"), fields.count("q_lora_rank", 0, least=0)
    # The latents' norms do not read rms_norm_eps, in transformers or in DeepSeek's own code.
    return Latent(*ranks, fields.count("qk_nope_head_dim"), fields.count("v_head_dim"), norm_eps=1e-6)


def _read_multipliers(fields: Fields, head_dim: int) -> Scales:
    return Scales(
        embedding=fields.number("embedding_multiplier", 1.0),
        attention=fields.number("attention_multiplier", 1.0) * head_dim**0.5,  # it replaces the usual scale
        residual=fields.number("residual_multiplier", 1.0),
        logits=1 / fields.number("logits_scaling", 1.0),
    )


def _refuse_unimplemented(fields: Fields, family: Family) -> None:
    for name, neutral in {**NEUTRAL_VALUES, **family.neutral_values}.items():
        if name in fields and fields.get(name) not in neutral:
            raise fields.unsupported(name)
    quantization = fields.section("quantization_config")
    # The Paddle libraries give every model this section, with no method chosen.
    methods = ("weight_quantize_algo", "quant_type", "quant_method")
    switches = methods if methods[0] in quantization.values else quantization.values
    in_blocks = quantization.get("weight_block_size") in ([FP8_BLOCK] * 2, (FP8_BLOCK,) * 2)
    fp8 = quantization.get("quant_method") == "fp8" and quantization.get("activation_scheme", "dynamic") == "dynamic"
    if any(quantization.get(name) for name in switches) and not (fp8 and in_blocks):
        raise fields.unsupported("quantization_config", "the only quantised weights it reads are FP8 in 128x128 blocks")


def _refuse_sliding_window(fields: Fields, layers: int, max_positions: int) -> None:
    """A window is harmless if it is off, if no layer uses it, or if it holds the whole context."""
    kinds = fields.get("layer_types", [])
    if not isinstance(kinds, list | tuple) or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise fields.unsupported("layer_types")
    if "sliding_window" not in fields or not fields.flag("use_sliding_window", True):
        return
    used = "sliding_attention" in kinds if kinds else fields.count("max_window_layers", 0, least=0) < layers
    if used and fields.count("sliding_window") < max_positions:
        raise fields.unsupported("sliding_window", f"the engine attends to all {max_positions} positions")
