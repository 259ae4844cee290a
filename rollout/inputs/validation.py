"""Checks on the numbers and lists that users pass."""

import math
from collections.abc import Iterable, Mapping, Sized
from itertools import islice
from numbers import Integral, Real
from typing import Any

from rollout.errors import RolloutError
from rollout_kernels.frameworks import on_host


def is_integer(value: Any) -> bool:
    return isinstance(value, int | Integral) and not isinstance(value, bool)  # the plain type is far quicker to test


def is_number(value: Any) -> bool:
    """And finite, as a float."""
    if is_integer(value):
        return abs(int(value)) < 2**1023
    return isinstance(value, float | Real) and not isinstance(value, bool) and math.isfinite(value)


def is_list(value: Any) -> bool:
    """In any form: a tuple, an array, a column or an iterator too."""
    if hasattr(value, "ndim"):
        return bool(value.ndim)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping)


def scalar(value: Any) -> Any:
    """A NumPy scalar, or an array or tensor with no dimensions, as a plain value. Anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(name: str, value: Any, error: type[RolloutError], lowest: float = 0, highest: float = math.inf) -> int:
    if not is_integer(value := scalar(value)) or not lowest <= int(value) <= highest:
        raise error(f"{name} must be an integer {_range(lowest, highest)}, not {value!r:.80}")
    return int(value)


def number(name: str, value: Any, error: type[RolloutError], lowest: float = 0, highest: float = math.inf) -> float:
    if not is_number(value := scalar(value)) or not lowest <= value <= highest:
        raise error(f"{name} must be a finite number {_range(lowest, highest)}, not {value!r:.80}")
    return float(value)


def listed(name: str, values: Any, error: type[RolloutError], most: int) -> list[Any]:
    """Takes no more than it needs from an iterator that never ends."""
    if not is_list(values):
        raise error(f"{name} must be a list, not {type(values).__name__}")
    values = on_host(values)
    if not isinstance(values, Sized):
        values = list(islice(values, most + 1))
    if len(values) > most:
        raise error(f"{name} has more than {most} entries")
    if hasattr(values, "to_pylist"):  # NumPy would take an Arrow string for its bytes
        return values.to_pylist()
    return values.tolist() if getattr(values, "ndim", None) == 1 and hasattr(values, "tolist") else list(values)


def _range(lowest: float, highest: float) -> str:
    return f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
