"""A model's config, read from the fields that transformers, PaddleNLP and PaddleFormers save."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout.models.fields import Fields
from rollout.models.mixture import Mixture, ernie_mixture, granite_mixture, qwen_mixture
from rollout.models.rotary import read_rotary
from rollout_kernels.model import Rotary, Scales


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
    blank_token: int | None = None  # no config shows it, only a live model


class Family(NamedTuple):
    """How a `model_type` differs from the others. A bias is fixed, or is the name of the field that turns it on."""

    defaults: Mapping[str, Any]
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    head_norms: bool = False
    rope_theta: float = 10_000.0
    interleaved_rotary: bool = False
    mixture: Callable[[Fields, int], Mixture] | None = None  # takes the number of layers
    multipliers: bool = False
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
    "granitemoe": Family(
        _GRANITE_MOE_DEFAULTS, "attention_bias", "attention_bias", mixture=granite_mixture, multipliers=True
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
    fields = Fields({**family.defaults, **raw, **dict.fromkeys(family.unread)})
    _refuse_unimplemented(fields, family)

    layers, hidden_size = fields.count("num_hidden_layers"), fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    head_dim = fields.count("head_dim", hidden_size // heads)
    if head_dim % 2:
        raise fields.invalid("head_dim", f"even (by default it is hidden_size // num_attention_heads), not {head_dim}")
    rotary, max_positions = read_rotary(fields, head_dim, family.rope_theta, family.interleaved_rotary)
    _refuse_sliding_window(fields, layers, max_positions)
    mixture = family.mixture(fields, layers) if family.mixture else None

    def has(bias: bool | str) -> bool:
        return fields.flag(bias) if isinstance(bias, str) else bias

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
        scales=_read_multipliers(fields, head_dim) if family.multipliers else Scales(),
    )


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
    if any(quantization.get(name) for name in switches):
        raise fields.unsupported("quantization_config", "the engine reads unquantised weights only")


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
