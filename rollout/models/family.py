"""What the file of a model family states, and the reading of the config fields that all families share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rollout.inputs.limits import LONGEST_CONTEXT, MOST_EXPERTS, MOST_EXPERTS_IN_ALL, MOST_HEADS, MOST_LAYERS
from rollout.models.config import Fields, ModelConfig
from rollout.models.rope import read_rotary
from rollout.models.vision import VisionConfig
from rollout_kernels.interface.layers import FP8_BLOCK, MoEConfig

# Fields that change what a model computes, and the value with which they do not.
_NEUTRAL_VALUES = {
    "is_causal": True,
    "use_rmsnorm": True,
    "alibi": False,
    "rope_scaling_type": None,
    "use_long_sequence_strategies": False,
    "compression_ratio": 1,
}


class Alias(NamedTuple):
    """A tensor that a checkpoint may have in place of the model's tensor `of`."""

    name: str
    of: str
    transposed: bool = False  # it is [in, out] in every layout
    second_row: str | None = None  # it stacks two tensors of one row each: `of`, then this


class Family(NamedTuple):
    """How one `model_type` differs from the others. A `bool | str` is fixed, or names the field that turns it on."""

    defaults: dict[str, Any]  # what transformers gives to absent fields
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    interleaved_rotary: bool | str = False
    head_norms: bool = False
    head_dim_field: str = "head_dim"
    rope_theta: float = 10_000.0
    paddlenlp_rope: str = "default"  # the one rope scaling that PaddleNLP does not ignore
    unread: tuple[str, ...] = ("sliding_window",)  # fields that its configs may carry, and its model ignores
    only: Mapping[str, Any] = {}  # fields for which the engine implements this one value
    extend: Callable[[ModelConfig, Fields], ModelConfig] = lambda config, _: config  # reads its own fields

    paddlenlp_prefix: str | None = None  # of its weights' names, in place of `model`
    renames: Mapping[str, str] = {}  # parts of names in its checkpoints, and the engine's for them
    aliases: Callable[[ModelConfig], Iterable[Alias]] = lambda _: ()
    moe_modules: tuple[str, ...] = ("mlp",)  # of a layer: the text experts', then any image experts'
    router_dtype: str | None = None  # if not the model's
    choice_bias: tuple[str, tuple[int, ...]] | None = None  # its name in the router, and its axes before the experts'

    text_fields: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict  # the decoder's, out of the whole config
    read_vision: Callable[[Mapping[str, Any], int], VisionConfig | None] = lambda raw, head_dim: None
    tower: Callable[..., Any] | None = None  # takes the `VisionConfig`, the hidden size and `declare`; has a `spec`

    def but(self, defaults: dict[str, Any], **changes: Any) -> "Family":
        return self._replace(defaults=self.defaults | defaults, **changes)

    def read_config(self, raw: Mapping[str, Any]) -> ModelConfig:
        fields = Fields({**self.defaults, **self.text_fields(raw), **dict.fromkeys(self.unread)})
        fields.require({**self.only, **_NEUTRAL_VALUES})
        if fields.get("hidden_act") != "swish":  # SiLU's other name
            fields.require({"hidden_act": "silu"})

        def has(switch: bool | str) -> bool:
            return fields.flag(switch) if isinstance(switch, str) else switch

        layers, hidden_size = fields.count("num_hidden_layers", most=MOST_LAYERS), fields.count("hidden_size")
        heads = fields.count("num_attention_heads", most=MOST_HEADS)
        kv_heads = fields.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
        head_dim = fields.count(self.head_dim_field, hidden_size // heads)
        if head_dim % 2:
            expected = f"even (by default it is hidden_size // num_attention_heads), not {head_dim}"
            raise fields.invalid(self.head_dim_field, expected)
        rotary, max_positions = read_rotary(fields, head_dim, self.rope_theta, self.paddlenlp_rope)
        _refuse_quantization(fields)
        _refuse_sliding_window(fields, layers, max_positions)
        config = ModelConfig(
            family=raw["model_type"],
            layers=layers,
            hidden_size=hidden_size,
            intermediate_size=fields.count("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocab_size=fields.count("vocab_size"),
            max_positions=min(max_positions, LONGEST_CONTEXT),
            norm_eps=fields.number("rms_norm_eps", 1e-6),
            tied_embeddings=fields.flag("tie_word_embeddings"),
            qkv_bias=has(self.qkv_bias),
            output_bias=has(self.output_bias),
            mlp_bias=has(self.mlp_bias),
            head_norms=self.head_norms,
            rotary=replace(rotary, interleaved=has(self.interleaved_rotary)),
            vision=self.read_vision(raw, head_dim),
        )
        return self.extend(config, fields)


def read_moe(
    fields: Fields, layers: Iterable[int], experts: str, top_k: str, size: str = "moe_intermediate_size"
) -> MoEConfig:
    """`experts`, `top_k` and `size` are the names of the fields that hold them."""
    count = fields.count(experts, most=MOST_EXPERTS)
    moe = MoEConfig(frozenset(layers), count, fields.count(top_k), fields.count(size))
    if count * moe.layers > MOST_EXPERTS_IN_ALL:
        raise fields.invalid(experts, f"at most {MOST_EXPERTS_IN_ALL} over all {moe.layers} layers")
    if moe.top_k > moe.experts:
        raise fields.invalid(top_k, f"at most {experts}, {moe.experts}")
    return moe


def _refuse_quantization(fields: Fields) -> None:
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
    if used and fields.length("sliding_window") < max_positions:
        raise fields.unsupported("sliding_window", f"the engine attends to all {max_positions} positions")
