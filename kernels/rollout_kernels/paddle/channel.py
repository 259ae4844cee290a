"""Pages as host messages."""

from collections import deque

import numpy as np
from paddle import Tensor

from rollout_kernels.interface.backend import Peer
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints
from rollout_kernels.paddle.runtime.place import Place


class HostChannel:
    """Implements `Channel`. What arrives waits for `store`, because a growing cache replaces its tensors."""

    def __init__(self, spec: ModelSpec, place: Place, cache: list[Tensor], peer: Peer) -> None:
        self._width, self._place, self._cache, self._peer = spec.attention.slot_width, place, cache, peer
        self._dtype = "uint16" if spec.dtype == "bfloat16" else spec.dtype  # Paddle's name for it
        self._arrived: deque[tuple[int, Ints, np.ndarray]] = deque()

    def follow(self) -> None:
        pass

    def send(self, layer: int, pages: Ints) -> None:
        self._peer.send_array(self._cache[layer].gather(self._slots(pages)).numpy())

    def receive(self, layer: int, pages: Ints) -> None:
        values = np.empty((len(pages) * PAGE_SIZE, self._width), self._dtype)
        self._peer.receive_into(values)
        self._arrived.append((layer, pages, values))

    def finish(self) -> None:
        pass

    def store(self) -> None:
        while self._arrived:
            layer, pages, values = self._arrived.popleft()
            self._cache[layer].scatter_(self._slots(pages), self._place.upload(values))

    def close(self) -> None:
        pass

    def _slots(self, pages: Ints) -> Tensor:
        return self._place.upload((pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel())
