"""Sums over a shard's ranks, by the trainer's collectives. Paddle's gloo has no all-to-all or reduce-scatter."""

import base64

import numpy as np
from paddle import Tensor

from rollout_kernels.frameworks.groups import ProcessGroup, borrow
from rollout_kernels.frameworks.paddle import group as paddle_group
from rollout_kernels.interface.ranks import Peers, Shard
from rollout_kernels.paddle.runtime.place import Place


class Collective:
    def __init__(self, shard: Shard, peers: Peers | None, place: Place) -> None:
        self.shard = shard
        self._peers, self._place = peers if shard.size > 1 else None, place
        self._group: ProcessGroup | None = None

    def connect(self) -> None:
        if self._peers and not self._group and (native := self._peers.subgroup(self.shard.size)) is not None:
            self._group = borrow(native)

    def counts(self, count: int) -> list[int]:
        return self._peers.gather(count, self.shard.size) if self._peers else [count]

    def sum(self, tensor: Tensor) -> Tensor:
        """May overwrite `tensor`, which is float32."""
        if not self._peers:
            return tensor
        if not self._group:  # the framework cannot make one for this shard
            texts = self._peers.gather(base64.b64encode(tensor.numpy().tobytes()).decode(), self.shard.size)
            terms = [np.frombuffer(base64.b64decode(text), np.float32) for text in texts]
            return self._place.upload(np.sum(terms, axis=0).reshape(tensor.shape))
        # A collective that one rank misses would ruin the trainer's group, so none starts before all are here.
        self._peers.gather(None, self.shard.size)
        if isinstance(self._group, paddle_group.BorrowedGroup):
            return self._group.sum_tensor(tensor.contiguous(), self._peers.timeout)
        return self._place.upload(self._group.sum(tensor.numpy(), self._peers.timeout))
