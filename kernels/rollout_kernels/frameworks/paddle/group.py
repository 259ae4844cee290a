"""A `paddle.distributed` group."""

import time
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed import collective

from rollout_kernels.frameworks.groups import Store, within

FIRST_OWN_ID = 1 << 30  # far above those that Paddle counts out


def is_group(value: Any) -> bool:
    return isinstance(value, collective.Group) and value.is_member()


def world() -> Any:
    return dist.get_group(0) if dist.is_initialized() else None


class BorrowedGroup:
    """Implements `Group`."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.rank: int = native.rank
        self.global_ranks: list[int] = list(native.ranks)
        self.store: Store = core.create_or_get_global_tcp_store()

    def split(self, size: int, nonce: int, timeout: float) -> "BorrowedGroup | None":
        if self.native.backend == "GLOO":
            return None  # all of Paddle's gloo groups publish addresses under the same keys, so new ones misconnect
        first = self.rank - self.rank % size
        # Paddle numbers groups by counting them, so ranks that made one more than others could never meet those again.
        trainers_id = collective._custom_gid
        collective._set_custom_gid(FIRST_OWN_ID + nonce + first)
        try:
            backend = collective._group_map_backend.get(self.native)
            return BorrowedGroup(dist.new_group(self.global_ranks[first : first + size], backend))
        finally:
            collective._set_custom_gid(trainers_id)

    def sum(self, values: np.ndarray, timeout: float) -> np.ndarray:
        return self.sum_tensor(paddle.to_tensor(values, place=paddle.CPUPlace()), timeout).numpy()

    def sum_tensor(self, tensor: paddle.Tensor, timeout: float) -> paddle.Tensor:
        """`sum` with no trip through the host, if the group works where the tensor is."""
        group = self.native.process_group
        if self.native.backend == "GLOO":
            total = tensor.cpu()
            within(timeout, lambda: group.all_reduce(total, core.ReduceOp.SUM, True))
        else:
            total = tensor.to(paddle.device.get_device())
            task, deadline = group.all_reduce(total, core.ReduceOp.SUM, False), time.monotonic() + timeout
            while not task.is_completed():  # `wait` only orders the streams, and the next read would hang
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the trainer's process group did not answer in {timeout:g} s")
            task.wait()
        return total.cpu() if tensor.place.is_cpu_place() else total.to(tensor.place)

    def destroy(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self.native)
