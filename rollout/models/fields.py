"""Checked reads from a config, with errors that name the field."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from rollout.errors import RolloutError


class Fields:
    """A field that is null counts as absent, and an absent field without a default is an error."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self.values[name] if name in self else default

    def first_of(self, *names: str) -> str:
        """The first of a field's names that is there, or else the last."""
        return next((name for name in names if name in self), names[-1])

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if not _is_number(value, Integral) or value < least:
            raise self.invalid(name, f"an integer of at least {least}")
        return int(value)

    def number(self, name: str, default: float | None = None, above: float = 0) -> float:
        value = self.get(name, default)
        if not _is_number(value, Real) or not above < value < math.inf:
            raise self.invalid(name, f"a number above {above:g}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def section(self, name: str) -> "Fields":
        value = self.get(name, {})
        if not isinstance(value, Mapping):
            raise self.invalid(name, "a mapping")
        return Fields(value, f"{self.prefix}{name}.")

    def invalid(self, name: str, expected: str) -> RolloutError:
        found = repr(self.get(name)) if name in self else "missing"
        return RolloutError(f"config field {self.prefix}{name} must be {expected}, but is {found}")

    def unsupported(self, name: str, reason: str = "the engine does not implement it") -> RolloutError:
        return RolloutError(f"config field {self.prefix}{name}={self.get(name)!r} is not supported: {reason}")


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
