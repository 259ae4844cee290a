"""What is specific to a trainer's framework: one module each, chosen by an object's type and imported only then."""

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any, Protocol, cast

import numpy as np

from rollout_kernels.frameworks.views import TensorView, view_array
from rollout_kernels.interface.device import CPU, Device

NAMES = ("paddle", "torch")


class Framework(Protocol):
    LAYOUT: str  # "paddle" keeps linear weights as [in, out], "torch" as [out, in]

    def is_tensor(self, value: Any) -> bool: ...

    def is_model(self, value: Any) -> bool: ...

    def named_tensors(self, model: Any) -> Mapping[str, Any]:
        """The model's state dict, without copies. A weight with an adapter is `Adapted`; a split tensor is `Sharded`.

        Raises `TypeError` for a model whose weights cannot be given so.
        """

    def local_part(self, tensor: Any) -> Any:
        """What this rank holds of a model's parameter, as a plain tensor."""

    def view(self, tensor: Any) -> TensorView:
        """The tensor's own memory."""

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """The tensor's values, from any device. bfloat16 becomes float32."""

    def current_device(self) -> Device | None:
        """The accelerator that the trainer has selected, if this build of the framework has one."""

    def current_stream(self, ordinal: int) -> int:
        """The CUDA stream on which the trainer queues work for that GPU."""

    def empty_cache(self, ordinal: int) -> None:
        """Hand the allocator's unused blocks back to the driver. Does nothing if the framework uses no GPU."""


@functools.cache
def _load(name: str) -> Framework:
    return cast(Framework, importlib.import_module(f"{__name__}.{name}"))


def framework_of(value: Any) -> Framework | None:
    """Goes by where the object's classes are defined, because Paddle can stand in for the `torch` module."""
    for cls in type(value).__mro__:
        package = cls.__module__.partition(".")[0]
        if package in NAMES:
            return _load(package)
    return None


def imported_frameworks() -> list[Framework]:
    """The frameworks that the process has imported. Under Paddle's proxy `torch` is not one."""
    modules = (sys.modules.get(name) for name in NAMES)
    tensor_types = (getattr(module, "Tensor", None) for module in modules)
    packages = {cls.__module__.partition(".")[0] for cls in tensor_types if cls}
    return [_load(name) for name in NAMES if name in packages]


def on_host(value: Any) -> Any:
    """A Paddle or PyTorch tensor as a NumPy array, and anything else as it is."""
    framework = framework_of(value)
    return framework.to_numpy(value) if framework and framework.is_tensor(value) else value


def view(tensor: Any) -> TensorView:
    """The memory of a NumPy, Paddle or PyTorch tensor. Raises `TypeError` for anything else."""
    if isinstance(tensor, np.ndarray):
        return view_array(tensor)
    framework = framework_of(tensor)
    if framework is None or not framework.is_tensor(tensor):
        raise TypeError(f"expected a NumPy, Paddle or PyTorch tensor, not {type(tensor).__name__}")
    return framework.view(tensor)


def host_view(tensor: Any) -> TensorView:
    """`view` of the tensor, or of a copy on the host if it lies on an accelerator."""
    memory = view(tensor)
    return memory if memory.device == CPU else view(tensor.detach().cpu())
