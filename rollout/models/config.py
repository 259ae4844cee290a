"""A model's config, read from the fields that transformers, PaddleNLP and PaddleFormers save."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollout.inputs.limits import LONGEST_CONTEXT, MOST_HEADS, MOST_LAYERS
from rollout.models.families import FAMILIES
from rollout.models.fields import Fields
from rollout.models.moe import MoEConfig
from rollout.models.refusals import refuse_unimplemented
from rollout.models.rope import read_rotary, yarn_score_scale
from rollout.models.vision import Vision, read_vision, text_fields
from rollout_kernels.interface.layers import MLAConfig, Rotary, Scales

_USUAL_EPS = 1e-6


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
    moe: MoEConfig | None
    scales: Scales
    mla: MLAConfig | None  # then there is one KV head, and `head_dim` counts the rotated channels
    prediction_layers: int  # and any others that are numbered after the last one that generation uses
    blank_token: int | None = None  # no config shows it, only a live model
    vision: Vision | None = None


def parse_config(raw: Mapping[str, Any]) -> ModelConfig:
    """Raises `RolloutError`, naming the field, for a value that is missing, makes no sense or is not implemented."""
    name = raw.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise Fields(raw).invalid("model_type", f"one of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    fields = Fields({**family.defaults, **(text_fields(raw) if family.vision else raw), **dict.fromkeys(family.unread)})
    fields.require(family.only)

    def has(switch: bool | str) -> bool:
        return fields.flag(switch) if isinstance(switch, str) else switch

    layers, hidden_size = fields.count("num_hidden_layers", most=MOST_LAYERS), fields.count("hidden_size")
    heads = fields.count("num_attention_heads", most=MOST_HEADS)
    kv_heads = 1 if family.mla else fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    rotated = "qk_rope_head_dim" if family.mla else "head_dim"
    head_dim = fields.count(rotated, hidden_size // heads)
    if head_dim % 2:
        raise fields.invalid(rotated, f"even (by default it is hidden_size // num_attention_heads), not {head_dim}")
    rotary, max_positions = read_rotary(fields, head_dim, family.rope_theta, has(family.interleaved_rotary))
    refuse_unimplemented(fields, layers, max_positions)
    ignores_eps = family.mla and fields.library == "paddlenlp"
    norm_eps = _USUAL_EPS if ignores_eps else fields.number("rms_norm_eps", _USUAL_EPS)
    moe = family.moe(fields, layers) if family.moe else None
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
        max_positions=min(max_positions, LONGEST_CONTEXT),
        norm_eps=norm_eps,
        tied_embeddings=fields.flag("tie_word_embeddings"),
        qkv_bias=has(family.qkv_bias),
        output_bias=has(family.output_bias),
        mlp_bias=has(family.mlp_bias),
        head_norms=family.head_norms,
        rotary=rotary,
        moe=moe if moe and moe.layers else None,
        scales=scales._replace(attention=yarn_score_scale(fields)) if family.mla else scales,
        mla=_read_mla(fields, norm_eps) if family.mla else None,
        prediction_layers=fields.count("num_nextn_predict_layers", 0, 0, MOST_LAYERS) if family.mla else 0,
        vision=read_vision(raw, head_dim) if family.vision else None,
    )


def _read_mla(fields: Fields, norm_eps: float) -> MLAConfig:
    ranks = fields.count("kv_lora_rank"), fields.count("q_lora_rank", 0, least=0)
    # Only in PaddleFormers do the latents' norms read rms_norm_eps.
    norm_eps = norm_eps if fields.library == "paddleformers" else _USUAL_EPS
    return MLAConfig(*ranks, fields.count("qk_nope_head_dim"), fields.count("v_head_dim"), norm_eps)


def _read_multipliers(fields: Fields, head_dim: int) -> Scales:
    return Scales(
        embedding=fields.number("embedding_multiplier", 1.0),
        attention=fields.number("attention_multiplier", 1.0) * head_dim**0.5,  # it replaces the usual scale
        residual=fields.number("residual_multiplier", 1.0),
        logits=1 / fields.number("logits_scaling", 1.0),
    )
