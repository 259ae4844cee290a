"""The parameters of a Paddle trainer that Fleet shards over ranks: by tensor parallelism, stage 3, or both."""

import math
from collections.abc import Mapping
from typing import Any

import paddle

from rollout_kernels.frameworks.views import Sharded
from rollout_kernels.interface.copies import Adapted, parts_of

_GATES_AND_UPS = ("gate_up_proj", "gate_up_fused_proj", "up_gate_proj")


def with_shards(state: Mapping[str, Any], layers: Mapping[str, Any]) -> Mapping[str, Any]:
    """`state` with Fleet's tensors as `Sharded`. Raises `TypeError` for the forms that are not gathered."""
    if any(vars(layer).get("_num_stages", 1) > 1 for layer in layers.values()):
        raise _refusal("it", "pipeline parallelism (PipelineLayer)")
    parts = (part for tensor in state.values() for part in parts_of(tensor))
    if not any(_is_sliced(part) or hasattr(part, "split_axis") or part.is_dist() for part in parts):
        return state

    stage3 = next((layer for layer in layers.values() if hasattr(layer, "_param2buffer_size")), None)
    # An output head is split like the other layers, but does not name their group.
    groups = (getattr(layer, "model_parallel_group", None) for layer in layers.values())
    usual_group = next((group for group in groups if group is not None), None)
    owners = {id(tensor): name for name, layer in layers.items() for tensor in layer._parameters.values()}

    def convert(name: str, tensor: Any) -> Any:
        if isinstance(tensor, Adapted):
            return tensor.with_parts(convert(name, part) for part in parts_of(tensor))
        if tensor.is_dist():
            raise _refusal(name, "auto parallelism (shard_tensor)")
        piece = _unsliced(name, tensor, stage3) if _is_sliced(tensor) else None
        if not hasattr(tensor, "split_axis"):
            return piece or tensor
        owner = owners.get(id(tensor), "")
        group = getattr(layers[owner], "model_parallel_group", usual_group)
        if group is None:
            raise _refusal(name, "tensor parallelism outside Fleet's layers")
        # Each rank computes silu(gate) * up by itself, so it holds some gates and then their ups.
        paired = owner.endswith(_GATES_AND_UPS) and not getattr(layers[owner], "gather_output", False)
        piece = piece or Sharded(tuple(tensor.shape), tensor.detach(), tensor.detach)
        return _joined(piece, tensor.split_axis, group, 2 if paired else 1)

    return {name: convert(name, tensor) for name, tensor in state.items()}


def local_part(tensor: Any) -> paddle.Tensor:
    if _is_sliced(tensor):
        return tensor.fw_storage
    return tensor.detach() if hasattr(tensor, "split_axis") else tensor  # which leaves the mark behind


def _is_sliced(tensor: Any) -> bool:
    return getattr(tensor, "status", None) == "part"


def _unsliced(name: str, tensor: Any, stage3: Any) -> Sharded:
    """Stage 3 flattens and pads a parameter, and leaves each rank an equal slice."""
    if stage3 is None:
        raise TypeError(f"{name} is sharded by stage 3: pass the model that group_sharded_parallel returned")
    if stage3._offload:
        raise _refusal(name, "stage 3 with offload")
    shape = tuple(tensor.shape)

    def gather() -> paddle.Tensor:
        return paddle.concat(_all_gather(tensor.fw_storage, stage3._group))[: math.prod(shape)].reshape(shape)

    return Sharded(shape, tensor.fw_storage, gather)


def _joined(piece: Sharded, axis: int, group: Any, sections: int) -> Sharded:
    """Along `axis` a rank's piece has its share of each of the whole's `sections`."""

    def gather() -> paddle.Tensor:
        by_rank = [paddle.split(part, sections, axis) for part in _all_gather(piece.gather(), group)]
        return paddle.concat([share for section in zip(*by_rank, strict=True) for share in section], axis)

    shape = tuple(size * group.nranks if index == axis else size for index, size in enumerate(piece.shape))
    return Sharded(shape, piece.local, gather)


def _all_gather(tensor: paddle.Tensor, group: Any) -> list[paddle.Tensor]:
    parts: list[paddle.Tensor] = []
    paddle.distributed.all_gather(parts, tensor.detach(), group)
    return parts


def _refusal(what: str, form: str) -> TypeError:
    return TypeError(f"{what} is sharded by {form}, which is not gathered: pass a stream of whole tensors")
