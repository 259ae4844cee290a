"""A Paddle trainer. Needs Paddle 3.0: before it, DLPack reports contiguous strides for every tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle.utils.dlpack import to_dlpack

from rollout_kernels.frameworks.paddle import sharded
from rollout_kernels.frameworks.paddle.lora import with_adapters
from rollout_kernels.frameworks.policy import find_policy
from rollout_kernels.frameworks.views import TensorView, view_dlpack
from rollout_kernels.interface.device import Device

LAYOUT = "paddle"

local_part = sharded.local_part

if paddle.__version__.startswith(("1.", "2.")):  # builds from source call themselves 0.0.0
    raise ImportError(f"rollout needs Paddle 3.0 or later, not {paddle.__version__}")


def is_tensor(value: Any) -> bool:
    return isinstance(value, paddle.Tensor)


def is_model(value: Any) -> bool:
    return isinstance(value, paddle.nn.Layer)


def named_tensors(model: paddle.nn.Layer) -> Mapping[str, Any]:
    policy = find_policy(model)
    layers = {type(wrapper).__name__: wrapper for wrapper in policy.wrappers}
    layers |= policy.model.named_sublayers(include_self=True)
    return sharded.with_shards(with_adapters(policy.model.state_dict(), layers), layers)


def view(tensor: Any) -> TensorView:
    if tensor.is_dist() or hasattr(tensor, "split_axis"):  # whole experts are marked `is_distributed` too
        raise TypeError("the tensor is sharded over ranks: pass the model itself, or gather it first")
    if not tensor.is_dense():
        raise TypeError("the tensor is sparse, not dense")
    if not tensor._is_initialized() and 0 not in tensor.shape:
        raise TypeError("the tensor has no storage: it is not initialised yet, or was freed by sharding or offloading")
    if device := _beyond_dlpack(tensor.place):
        dtype = str(tensor.dtype).rpartition(".")[2]
        return TensorView(tensor.data_ptr(), tuple(tensor.shape), tuple(tensor.strides), dtype, device, tensor.detach())
    # Unlike `Tensor.__dlpack__`, this touches no stream: the reader orders itself after `current_stream`.
    return view_dlpack(to_dlpack(tensor.detach()))


def _beyond_dlpack(place: Any) -> Device | None:
    if place.is_xpu_place():
        return Device("xpu", place.xpu_device_id())
    return Device(place.custom_device_type(), place.custom_device_id()) if place.is_custom_place() else None


def to_numpy(tensor: paddle.Tensor) -> np.ndarray:
    return (tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy()


def current_device() -> Device | None:
    kind, _, ordinal = paddle.device.get_device().partition(":")
    return Device(kind, int(ordinal)) if ordinal.isdigit() else None


def current_stream(ordinal: int) -> int:
    stream: Any = paddle.device.current_stream(paddle.CUDAPlace(ordinal))
    return stream.stream_base.cuda_stream


def empty_cache(ordinal: int) -> None:
    if paddle.is_compiled_with_cuda():
        empty_cache_of(Device("gpu", ordinal), paddle.device.cuda)


def empty_cache_of(device: Device, allocator: Any) -> None:
    """`allocator` is `paddle.device.cuda` or `paddle.device.xpu`."""
    if not allocator.memory_reserved(device.ordinal):
        return
    # Paddle empties the cards that this flag lists, by default all, and creates a context on each GPU to do so.
    flag = f"FLAGS_selected_{device.kind}s"
    selected = paddle.get_flags(flag)
    paddle.set_flags({flag: str(device.ordinal)})
    try:
        allocator.empty_cache()
    finally:
        paddle.set_flags(selected)
