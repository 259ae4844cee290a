"""A `torch.distributed` group."""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rollout_kernels.frameworks.groups import Store


def is_group(value: Any) -> bool:
    return isinstance(value, dist.ProcessGroup)


def world() -> Any:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


class BorrowedGroup:
    """Implements `Group`."""

    def __init__(self, native: Any, disposable: bool = False) -> None:
        self.native, self._disposable = native, disposable
        self.rank: int = native.rank()
        self.global_ranks: list[int] = dist.get_process_group_ranks(native)
        self.store: Store = dist.distributed_c10d._get_process_group_store(native)

    def split(self, size: int, nonce: int, timeout: float) -> "BorrowedGroup":
        runs = [self.global_ranks[first : first + size] for first in range(0, len(self.global_ranks), size)]
        options = {"timeout": timedelta(seconds=timeout), "backend": dist.get_backend(self.native)}
        if len(self.global_ranks) == dist.get_world_size():
            return BorrowedGroup([dist.new_group(run, **options) for run in runs][self.rank // size], disposable=True)
        # The other ranks are not here to count along. Such a group is named by how many exist, so it has to stay:
        # the next would get its name, and read its stale addresses.
        return BorrowedGroup(dist.new_group(runs[self.rank // size], use_local_synchronization=True, **options))

    def sum(self, values: np.ndarray, timeout: float) -> np.ndarray:
        on_host = any(device.type == "cpu" for device in self.native._device_types)
        tensor = torch.from_numpy(values).to("cpu" if on_host else "cuda")
        try:
            dist.all_reduce(tensor, group=self.native, async_op=True).wait(timedelta(seconds=timeout))
        except RuntimeError as error:
            raise ConnectionError(f"the trainer's process group failed: {error}") from error
        return tensor.cpu().numpy()

    def destroy(self) -> None:
        if self._disposable and dist.is_initialized():
            dist.destroy_process_group(self.native)
