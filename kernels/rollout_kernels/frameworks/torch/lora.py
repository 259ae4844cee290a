"""The weights that a PEFT model's forward pass uses, under the base model's names. Imported only once PEFT is."""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora.layer import Embedding, Linear, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

from rollout_kernels.interface.copies import Adapted


def adapted_tensors(model: torch.nn.Module, configs: dict[str, Any]) -> dict[str, Any]:
    """`configs` are by adapter. Raises `TypeError` for anything but plain LoRA."""
    for name, config in configs.items():
        if config.peft_type != "LORA":
            raise TypeError(f"the adapter {name!r} is {type(config).__name__}, and only plain LoRA can be merged")
    walk = _Walk()
    tensors = dict(walk.tensors(model, ""))
    if unmatched := walk.active - walk.found:
        raise TypeError(f"the active adapter {min(unmatched)!r} matches no layer")
    return tensors


class _Walk:
    """Not through `state_dict`, which visits ten modules for each adapted layer and takes as long as the copy."""

    def __init__(self) -> None:
        self.active: set[str] = set()
        self.found: set[str] = set()

    def tensors(self, module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        if isinstance(module, BaseTunerLayer):
            yield from self._adapted(module, prefix).items()
        elif isinstance(module, AuxiliaryTrainingWrapper):
            yield from self.tensors(_module_in_use(module, prefix), prefix)
        else:
            for name, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    yield prefix + name, tensor
            for name, child in module._modules.items():
                if child is not None:
                    yield from self.tensors(child, f"{prefix}{name}.")

    def _adapted(self, layer: Any, prefix: str) -> dict[str, Any]:
        if not isinstance(layer, Linear | Embedding | ParamWrapper):
            raise _refusal(prefix, f"{type(layer).__module__}.{type(layer).__name__}")
        tensors = dict(self.tensors(layer.base_layer, prefix))
        active, scales = layer.active_adapters, layer.scaling
        self.active.update(active)
        self.found.update(scales)
        if layer.disable_adapters:  # the next forward pass takes merged adapters out again
            used = {adapter: -scales[adapter] for adapter in layer.merged_adapters}
        else:
            used = {} if layer.merged else {adapter: scales[adapter] for adapter in active if adapter in scales}
        if used:
            name = prefix + (layer.parameter_name if isinstance(layer, ParamWrapper) else "weight")
            terms = [(*_factors(layer, adapter, prefix), scale) for adapter, scale in used.items()]
            tensors[name] = Adapted(tensors[name], *(terms[0] if len(terms) == 1 else _joined(terms)))
        return tensors


def _module_in_use(wrapper: Any, prefix: str) -> torch.nn.Module:
    if not isinstance(wrapper, ModulesToSaveWrapper):
        raise _refusal(prefix, type(wrapper).__name__)
    active, copies = wrapper.active_adapters, wrapper.modules_to_save
    if wrapper.disable_adapters or not active or any(adapter not in copies for adapter in active):
        return wrapper.original_module
    return copies[active[0]]


def _factors(layer: Any, adapter: str, prefix: str) -> tuple[torch.Tensor, torch.Tensor]:
    if adapter in layer.lora_variant:
        raise _refusal(prefix, type(layer.lora_variant[adapter]).__name__)
    if layer.lora_bias.get(adapter):
        raise _refusal(prefix, "lora_bias")
    if isinstance(layer, Embedding):
        return layer.lora_embedding_A[adapter].T, layer.lora_embedding_B[adapter].T
    left, right = layer.lora_B[adapter].weight, layer.lora_A[adapter].weight
    if not isinstance(layer, ParamWrapper) or layer.get_param().ndim == 2:
        return left, right
    if hasattr(left, "placements"):
        raise _refusal(prefix, "target_parameters on sharded experts")
    left = left.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    right = right.unflatten(0, (layer.num_experts, -1))
    return (left, right) if getattr(layer, "_did_swap_in_out_features", False) else (right.mT, left.mT)


@torch.no_grad()
def _joined(terms: list[tuple[torch.Tensor, torch.Tensor, float]]) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Several adapters are one whose rank is the sum of theirs."""
    lefts = [left.float() * scale for left, _, scale in terms]
    return torch.cat(lefts, -1), torch.cat([right.float() for _, right, _ in terms], -2), 1.0


def _refusal(prefix: str, variant: str) -> TypeError:
    return TypeError(f"{prefix[:-1]} uses {variant}, and only plain LoRA can be merged")
