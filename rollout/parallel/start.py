"""From the engine's options to its fellow ranks."""

from typing import Any

from rollout.errors import PeerError, RolloutError
from rollout.inputs.validation import integer, number
from rollout.parallel.coordinator import Coordinator
from rollout_kernels.frameworks.groups import borrow

LONGEST_TIMEOUT = 10**6  # seconds; the frameworks count milliseconds in 32 bits


def join(
    model: Any, tensor_parallel: int, expert_parallel: int, deep_ep: bool, group: Any, timeout: float
) -> Coordinator:
    tensor = integer("tensor_parallel", tensor_parallel, RolloutError, 1)
    expert = integer("expert_parallel", expert_parallel, RolloutError, 1)
    timeout = number("timeout", timeout, RolloutError, 0.001, LONGEST_TIMEOUT)
    if not isinstance(deep_ep, bool):
        raise RolloutError(f"deep_ep must be True or False, not {deep_ep!r}")
    if tensor == expert == 1 and group is None:
        return Coordinator()
    try:
        borrowed = borrow(group, model)
    except ValueError as error:
        raise RolloutError(str(error)) from None
    if tensor == expert == 1:
        return Coordinator()
    for name, size in (("tensor_parallel", tensor), ("expert_parallel", expert)):
        if len(borrowed.global_ranks) % size:
            raise RolloutError(f"{name}={size} does not divide the group's {len(borrowed.global_ranks)} ranks")
    from rollout.parallel.distributed import DistributedCoordinator  # imports ZeroMQ, which one rank has no use for

    try:
        return DistributedCoordinator(borrowed, tensor, expert, deep_ep, timeout)
    except OSError as error:
        raise PeerError(str(error)) from error
