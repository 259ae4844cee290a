"""The weights that a PaddleNLP LoRA model's forward pass uses. Goes by class names, so it imports no PaddleNLP."""

from collections.abc import Mapping
from typing import Any

from rollout_kernels.interface.copies import Adapted

_PACKAGES = ("paddlenlp.peft.", "paddleformers.peft.")
_LINEARS = {
    f"{kind}LoRALinear"
    for kind in ("", "RowParallel", "ColumnParallel", "RowSequenceParallel", "ColumnSequenceParallel")
}
_VARIANTS = ("use_mora", "lora_use_mixer")


def with_adapters(state: Mapping[str, Any], layers: Mapping[str, Any]) -> Mapping[str, Any]:
    """`state` less the factors, which go with their weights. Raises `TypeError` for anything but plain LoRA."""
    kinds = {name: kind for name, layer in layers.items() if (kind := _adapter_kind(type(layer)))}
    if not kinds:
        return state
    # By identity, because wrappers leave their own names out of a state dict.
    adapted: dict[int, Adapted] = {}
    factors: set[int] = set()
    for name, kind in kinds.items():
        if kind == "LoRAModel":
            continue
        layer = layers[name]
        variant = next((flag for flag in _VARIANTS if getattr(layer, flag, False)), None) if kind in _LINEARS else kind
        if variant:
            raise TypeError(f"{name or 'the model'} uses {variant}, and only plain LoRA can be merged")
        factors |= {id(layer.lora_A), id(layer.lora_B)}
        # PiSSA takes its factors out of the weight in the first forward pass. Until then the weight is whole.
        waiting = getattr(layer, "pissa", False) and not layer.apply_pissa
        if not (layer.merged or layer.disable_lora or waiting):
            adapted[id(layer.weight)] = Adapted(layer.weight, layer.lora_A, layer.lora_B, layer.scaling)
    if not factors:
        raise TypeError("the adapter matches no layer: check the LoRAConfig's target_modules")
    return {name: adapted.get(id(tensor), tensor) for name, tensor in state.items() if id(tensor) not in factors}


def _adapter_kind(layer_type: type) -> str | None:
    return next((cls.__name__ for cls in layer_type.__mro__ if cls.__module__.startswith(_PACKAGES)), None)
