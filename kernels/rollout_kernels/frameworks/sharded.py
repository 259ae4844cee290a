"""A trainer's tensor of which this rank holds a part."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Sharded(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    local: Any  # a plain tensor, which shows the dtype and the device
    gather: Callable[[], Any]  # collective: returns the whole, and leaves the trainer's tensor as it is
