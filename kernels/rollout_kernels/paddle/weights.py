"""Copying a trainer's tensors into the weights. A copy returns False if it fails as `write_weights` defines it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels import frameworks
from rollout_kernels.interface.copies import Copy, Scaled, parts_of
from rollout_kernels.interface.device import CPU
from rollout_kernels.paddle.runtime.place import Place

STRIP_ROWS = 128  # few enough that a strip is transposed, and then checked, within the processor's cache

Slices = tuple[slice, ...]


def copy_on_host(tensor: Any, copy: Copy, weight: Tensor) -> bool:
    tensor, copy = _unscaled(tensor, copy)
    views, target_view = [frameworks.host_view(part) for part in parts_of(tensor)], frameworks.view(weight)
    source, *factors = (_part(view.numpy(), cut, copy) for view, cut in _cuts(views, copy))
    factors = [factor.astype(np.float32, copy=False) for factor in factors]
    target = target_view.numpy()[copy.target_row : copy.target_row + copy.rows]
    rows = STRIP_ROWS if target.ndim > 1 else copy.rows
    for first in range(0, copy.rows, rows):
        values, strip = source[first : first + rows], target[first : first + rows]
        if factors:
            values = values.astype(np.float32) + np.float32(tensor.scale) * (
                factors[0][first : first + rows] @ factors[1]
            )
        if not copy.verify:
            strip[...] = values
        if not (strip == values.astype(strip.dtype, copy=False) if copy.verify else np.isfinite(strip)).all():
            return False
    return True


def copy_on_device(tensor: Any, copy: Copy, weight: Tensor, place: Place) -> bool:
    tensor, copy = _unscaled(tensor, copy)
    values, *factors = (_on_device(*cut, copy, place) for cut in _cuts(parts_of(tensor), copy))
    if factors:
        left, right = (factor.astype("float32") for factor in factors)
        values = values.astype("float32") + tensor.scale * paddle.matmul(left, right)
    values = values.astype(weight.dtype)
    rows = slice(copy.target_row, copy.target_row + copy.rows)
    if copy.verify:
        return bool((weight[rows].astype("float32") == values.astype("float32")).all())
    place.write_rows(weight, copy.target_row, values)
    return bool(values.astype("float32").isfinite().all())


def _unscaled(tensor: Any, copy: Copy) -> tuple[Any, Copy]:
    if not isinstance(tensor, Scaled):
        return tensor, copy
    return tensor.numpy(copy.source_matrix), copy._replace(source_matrix=None)


def _cuts(parts: Sequence[Any], copy: Copy) -> list[tuple[Any, Slices]]:
    """The base, then any factors in the order in which they multiply to the weight's [out, in]."""
    rows = slice(copy.source_row, copy.source_row + copy.rows)
    if len(copy.target.shape) == 1:
        return [(parts[0], (rows,))]
    columns = slice(copy.source_column, copy.source_column + copy.target.shape[1])
    cuts = (rows, columns), (rows, slice(None)), (slice(None), columns)
    return list(zip(copy.oriented(parts), cuts, strict=False))


def _part(source: Any, cut: Slices, copy: Copy) -> Any:
    """Of a NumPy array or a Paddle tensor."""
    if copy.source_matrix is not None:
        source = source[copy.source_matrix]
    return (source.T if copy.transposed else source)[cut]


def _on_device(tensor: Any, cut: Slices, copy: Copy, place: Place) -> Tensor:
    view = frameworks.view(tensor)
    if view.device == CPU:
        array = np.ascontiguousarray(_part(view.numpy(), cut, copy))
        return place.upload(array.view(np.uint16) if view.dtype == "bfloat16" else array)  # Paddle's name for it
    # Given a tensor rather than a capsule, `from_dlpack` waits for the stream that produced it.
    source = tensor.detach() if isinstance(tensor, Tensor) else paddle.from_dlpack(tensor.detach())
    return place.move(_part(source, cut, copy))
