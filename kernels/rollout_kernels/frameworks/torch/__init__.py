"""A PyTorch trainer."""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from rollout_kernels.frameworks.policy import Policy, find_policy
from rollout_kernels.frameworks.torch import sharded
from rollout_kernels.frameworks.views import TensorView, view_dlpack
from rollout_kernels.interface.device import Device

LAYOUT = "torch"

local_part = sharded.local_part


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def is_model(value: Any) -> bool:
    return isinstance(value, torch.nn.Module)


def named_tensors(model: torch.nn.Module) -> Mapping[str, Any]:
    policy = find_policy(model)
    sharded.check_sharding(model)
    if configs := _adapter_configs(policy):
        from rollout_kernels.frameworks.torch.lora import adapted_tensors

        return sharded.with_shards(adapted_tensors(policy.model, configs), model)
    return sharded.with_shards(policy.model.state_dict(), model)


def _adapter_configs(policy: Policy) -> dict[str, Any]:
    """PEFT leaves them on its wrapper, and on a model into which it injects adapters."""
    modules = chain(policy.wrappers, policy.model.modules()) if "peft" in sys.modules else ()
    return next((configs for module in modules if (configs := getattr(module, "peft_config", None))), {})


def view(tensor: torch.Tensor) -> TensorView:
    if hasattr(tensor, "placements"):
        raise TypeError("the tensor is a DTensor, sharded over ranks: pass the model itself, or its full_tensor()")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise TypeError("the tensor has no storage: it is on the meta device or not initialised yet")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise TypeError("the tensor is sparse or quantised, not dense")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"the tensor has no storage of its own: it is a {type(tensor).__name__}")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise TypeError("the tensor has no storage: it was freed by sharding or offloading")
    return view_dlpack(to_dlpack(tensor.detach()))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def current_device() -> Device | None:
    if torch.version.cuda is None or not torch.cuda.device_count():
        return None
    # Selecting a GPU initialises CUDA, so until then it is the first one.
    return Device("gpu", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)


def current_stream(ordinal: int) -> int:
    return torch.cuda.current_stream(ordinal).cuda_stream


def empty_cache(ordinal: int) -> None:
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved(ordinal):
        torch.cuda.empty_cache()
