"""Features that a config of any family may turn on, and that the engine does not implement."""

from rollout.models.fields import Fields
from rollout_kernels.interface.layers import FP8_BLOCK

# Fields that change what a model computes, and the value with which they do not.
NEUTRAL_VALUES = {
    "is_causal": True,
    "use_rmsnorm": True,
    "alibi": False,
    "rope_scaling_type": None,
    "use_long_sequence_strategies": False,
    "compression_ratio": 1,
}


def refuse_unimplemented(fields: Fields, layers: int, max_positions: int) -> None:
    fields.require(NEUTRAL_VALUES)
    if fields.get("hidden_act") != "swish":  # its other name
        fields.require({"hidden_act": "silu"})
    _refuse_quantization(fields)
    _refuse_sliding_window(fields, layers, max_positions)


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
