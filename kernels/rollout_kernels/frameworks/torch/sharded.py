"""The parameters of a PyTorch trainer that is sharded over ranks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from rollout_kernels.frameworks.views import Sharded
from rollout_kernels.interface.copies import Adapted, parts_of

_FSDP1 = "FSDP1 (FullyShardedDataParallel)"
_MARKS = {"_is_flat_param": _FSDP1, "_fsdp_flattened": _FSDP1, "ds_id": "DeepSpeed ZeRO-3"}


def check_sharding(model: torch.nn.Module) -> None:
    """Before `state_dict`, which under FSDP1 would gather the whole model. Both forms mark all their parameters."""
    first = next(model.parameters(), None)
    if form := next((form for mark, form in _MARKS.items() if hasattr(first, mark)), None):
        raise _refusal("it", form)


def with_shards(state: Mapping[str, Any], model: torch.nn.Module) -> Mapping[str, Any]:
    """`state` with FSDP2's tensors as `Sharded`. Raises `TypeError` for other DTensors."""
    if not any(hasattr(part, "placements") for tensor in state.values() for part in parts_of(tensor)):
        return state
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import Shard

    has_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())

    def convert(name: str, tensor: Any) -> Any:
        if isinstance(tensor, Adapted):
            return tensor.with_parts(convert(name, part) for part in parts_of(tensor))
        if not hasattr(tensor, "placements"):
            return tensor
        # Tensor parallelism may reorder a fused matrix's rows, in a way that its placements do not show.
        splits = [type(placement) for placement in tensor.placements if not placement.is_replicate()]
        if not has_fsdp or splits not in ([], [Shard]):
            raise _refusal(name, f"DTensor parallelism, as {tensor.placements}")
        return Sharded(tuple(tensor.shape), local_part(tensor), partial(_gather, tensor))

    return {name: convert(name, tensor) for name, tensor in state.items()}


def local_part(tensor: Any) -> torch.Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "placements") else tensor


def _gather(tensor: Any) -> torch.Tensor:
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # an offloaded shard lies on the host


def _refusal(what: str, form: str) -> TypeError:
    return TypeError(f"{what} is sharded by {form}, and only FSDP2 is gathered: pass a stream of whole tensors")
