"""Checks on the numbers that users pass."""

import math
from numbers import Integral, Real
from typing import Any

from rollout.errors import RolloutError


def integer(name: str, value: Any, error: type[RolloutError], lowest: float = 0, highest: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not lowest <= int(value) <= highest:
        raise error(f"{name} must be an integer {_range(lowest, highest)}, not {value!r}")
    return int(value)


def number(name: str, value: Any, error: type[RolloutError], lowest: float = 0, highest: float = math.inf) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or not lowest <= value <= highest:
        raise error(f"{name} must be a finite number {_range(lowest, highest)}, not {value!r}")
    return float(value)


def _range(lowest: float, highest: float) -> str:
    return f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
