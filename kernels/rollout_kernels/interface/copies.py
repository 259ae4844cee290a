"""How a source's tensors become a model's weights."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollout_kernels.frameworks import host_view
from rollout_kernels.interface.layers import FP8_BLOCK, Weight


class Adapted(NamedTuple):
    """A source tensor that stands for `base + scale * left @ right`, a matrix or a stack of them.

    A copy forms that sum in float32, a tile at a time, and rounds it once.
    """

    base: Any
    left: Any
    right: Any
    scale: float

    def with_parts(self, parts: Iterable[Any]) -> "Adapted":
        base, left, right = parts
        return Adapted(base, left, right, self.scale)


class Scaled(NamedTuple):
    """A source tensor in FP8, a matrix or a stack of them, with the factor of each FP8_BLOCK-square block."""

    values: Any
    scales: Any

    def with_parts(self, parts: Iterable[Any]) -> "Scaled":
        return Scaled(*parts)

    def numpy(self, matrix: int | None = None) -> np.ndarray:
        """In float32: all of it, or one matrix of a stack."""
        views = [host_view(part) for part in self]
        values, scales = (view.numpy()[... if matrix is None else matrix].astype(np.float32) for view in views)
        rows, columns = (np.arange(size) // FP8_BLOCK for size in values.shape[-2:])
        return values * scales[..., rows[:, None], columns]


def parts_of(source: Any) -> tuple[Any, ...]:
    """The tensor itself, or those that it is made of."""
    return source[:3] if isinstance(source, Adapted) else source if isinstance(source, Scaled) else (source,)


class Copy(NamedTuple):
    """Part of a source tensor, bound for whole rows of a weight. A vector's rows are its elements."""

    source: int  # index into the tensors given with it, any of which may be `Adapted` or `Scaled`
    transposed: bool  # the source is [in, out], so its columns are the rows meant here
    source_row: int
    rows: int
    target: Weight
    target_row: int
    verify: bool = False  # write nothing: the weight must already hold these values, once they are cast
    source_column: int = 0  # the first of as many as the weight has
    source_matrix: int | None = None  # which one, if the source is a 3-D stack of matrices

    def oriented(self, parts: Sequence[Any]) -> Sequence[Any]:
        """The source's `parts_of`, with the factor that has the weight's rows before the one that has its columns."""
        return (parts[0], *parts[:0:-1]) if self.transposed else parts
