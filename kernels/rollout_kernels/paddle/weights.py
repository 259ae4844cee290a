"""Copying a trainer's tensors into the weights. A copy returns False if it fails as `write_weights` defines it."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels import frameworks
from rollout_kernels.backend import Copy
from rollout_kernels.device import CPU
from rollout_kernels.paddle.place import Place

STRIP_ROWS = 128  # few enough that a strip is transposed, and then checked, within the processor's cache


def copy_on_host(tensor: Any, copy: Copy, weight: Tensor) -> bool:
    source_view, target_view = frameworks.view(tensor), frameworks.view(weight)
    if source_view.device != CPU:
        source_view = frameworks.view(tensor.detach().cpu())
    source = _part(source_view.numpy(), copy)
    target = target_view.numpy()[copy.target_row : copy.target_row + copy.rows]
    rows = STRIP_ROWS if target.ndim > 1 else copy.rows
    for first in range(0, copy.rows, rows):
        values, strip = source[first : first + rows], target[first : first + rows]
        if not copy.verify:
            strip[...] = values
        if not (strip == values.astype(strip.dtype, copy=False) if copy.verify else np.isfinite(strip)).all():
            return False
    return True


def copy_on_device(tensor: Any, copy: Copy, weight: Tensor, place: Place) -> bool:
    values = _on_device(tensor, copy, place).astype(weight.dtype)
    rows = slice(copy.target_row, copy.target_row + copy.rows)
    if copy.verify:
        return bool((weight[rows].astype("float32") == values.astype("float32")).all())
    weight[rows] = values
    return bool(values.astype("float32").isfinite().all())


def _part(source: Any, copy: Copy) -> Any:
    """Of a NumPy array or a Paddle tensor."""
    if copy.source_matrix is not None:
        source = source[copy.source_matrix]
    rows = (source.T if copy.transposed else source)[copy.source_row : copy.source_row + copy.rows]
    return rows[:, copy.source_column : copy.source_column + copy.target.shape[1]] if rows.ndim > 1 else rows


def _on_device(tensor: Any, copy: Copy, place: Place) -> Tensor:
    view = frameworks.view(tensor)
    if view.device == CPU:
        array = np.ascontiguousarray(_part(view.numpy(), copy))
        return place.upload(array.view(np.uint16) if view.dtype == "bfloat16" else array)  # Paddle's name for it
    # Given a tensor rather than a capsule, `from_dlpack` waits for the stream that produced it.
    source = tensor.detach() if isinstance(tensor, Tensor) else paddle.from_dlpack(tensor.detach())
    return place.move(_part(source, copy))
