"""The Paddle backend: its memory."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.frameworks.views import FLOAT_BYTES
from rollout_kernels.interface.backend import Channel, Limits, Memory, Peer
from rollout_kernels.interface.batch import Batch, SamplerOutput
from rollout_kernels.interface.copies import Copy
from rollout_kernels.interface.device import CPU, Device
from rollout_kernels.interface.layers import Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks
from rollout_kernels.interface.sequence_table import PAGE_SIZE
from rollout_kernels.paddle.channel import HostChannel
from rollout_kernels.paddle.runner import REQUEST_SLOTS, ModelRunner
from rollout_kernels.paddle.runtime.place import open_place
from rollout_kernels.paddle.weights import copy_on_device, copy_on_host

PREFILL_TOKENS = 1024


class PaddleBackend:
    """Implements `Backend`. It keeps no workspace: activations last for one step, outside `max_memory`."""

    def __init__(self, spec: ModelSpec, device: Device, max_memory: int | None, ranks: Ranks) -> None:
        if spec.quantization:
            raise ValueError(
                f"the paddle backend has no FP8 arithmetic on {device}: FP8 needs the cuda backend and a recent GPU"
            )
        self._spec, self._device, self._max_memory = spec, device, max_memory
        self._place = open_place(device, spec.dtype, max_memory, self._bytes(spec.weights))
        self._item_bytes = FLOAT_BYTES[spec.dtype]
        page_bytes = len(spec.layers) * PAGE_SIZE * spec.attention.slot_width * self._item_bytes
        self.limits = Limits(REQUEST_SLOTS, PREFILL_TOKENS, token_budget=PREFILL_TOKENS, lag=0, page_bytes=page_bytes)
        self._weights: dict[Weight, Tensor] = {}
        self._cache: list[Tensor] = []  # a layer's is [slots, keys and values]
        self._pages = 0
        self._runner = ModelRunner(spec, self._place, self._weights, self._cache, ranks)
        self.exchange = "collectives" if ranks.expert.size > 1 else None

    def acquire_weights(self) -> None:
        if self._weights:
            return
        size = self._bytes(self._spec.weights)
        if size > self._allowance():
            raise MemoryError(f"the weights need {size:,} bytes, but max_memory is {self._max_memory:,}")
        if not self._place.has_room(size):
            raise MemoryError(f"the weights need {size:,} bytes, more than {self._device} has free for this process")
        weights: dict[Weight, Tensor] = {}
        for dtype in FLOAT_BYTES:
            if alike := [weight for weight in self._spec.weights if (weight.dtype or self._spec.dtype) == dtype]:
                weights.update(zip(alike, self._place.empty([weight.shape for weight in alike], dtype), strict=True))
        self._weights.update(weights)

    def write_weights(self, tensors: Sequence[Any], copies: Sequence[Copy]) -> list[Copy]:
        def holds(copy: Copy) -> bool:
            tensor, weight = tensors[copy.source], self._weights[copy.target]
            if self._device == CPU:
                return copy_on_host(tensor, copy, weight)
            return copy_on_device(tensor, copy, weight, self._place)

        with _plain_arithmetic():
            return [copy for copy in sorted(copies, key=lambda copy: copy.verify) if not holds(copy)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for weight in self._spec.weights:
            digest.update(self._weights[weight].numpy().data)
        return digest.hexdigest()

    def transport(self) -> Callable[[Peer, bool], Channel]:
        return lambda peer, sending: HostChannel(self._spec, self._place, self._cache, peer)

    def acquire_workspace(self) -> None:
        pass

    def connect(self) -> None:
        self._runner.tensor_shard.connect()
        self._runner.expert_shard.connect()

    def grow_cache(self, pages: int) -> int:
        held, page_bytes = self._pages, self.limits.page_bytes
        if pages <= held:
            return held
        # Growing copies the cache, so it takes half as much again at least. One layer at a time is held twice.
        extra = int(min(max(pages - held, held // 2), self._allowance() / page_bytes))
        while extra and not self._place.has_room(extra * page_bytes + held * page_bytes // len(self._spec.layers)):
            extra //= 2
        if extra:
            with _plain_arithmetic(), suppress(MemoryError):  # somebody else has taken the room meanwhile
                self._resize_cache(held + extra)
        return self._pages

    def run(self, batch: Batch) -> Callable[[], SamplerOutput]:
        with _plain_arithmetic():
            output = self._place.compute(partial(self._runner.run, batch))
        return lambda: output

    def release(self, keep_weights: bool) -> None:
        self._pages = 0
        # Emptied in place, because a traceback may still hold the last step.
        self._cache.clear()
        self._runner.features.clear()
        if not keep_weights:
            self._weights.clear()
        self._place.give_back()

    def memory(self) -> Memory:
        kv = sum(math.prod(layer.shape) for layer in self._cache) * self._item_bytes
        return Memory(weights=self._bytes(self._weights), kv=kv)

    def close(self) -> None:
        self.release(keep_weights=False)

    def _bytes(self, weights: Iterable[Weight]) -> int:
        return sum(math.prod(weight.shape) * FLOAT_BYTES[weight.dtype or self._spec.dtype] for weight in weights)

    def _allowance(self) -> float:
        return math.inf if self._max_memory is None else self._max_memory - self.memory().total

    def _resize_cache(self, pages: int) -> None:
        used = self._pages * PAGE_SIZE
        for layer in range(len(self._spec.layers)):
            (larger,) = self._place.empty([(pages * PAGE_SIZE, self._spec.attention.slot_width)], self._spec.dtype)
            if used:
                self._place.write_rows(larger, 0, self._cache[layer][:used])
            self._cache[layer : layer + 1] = [larger]
        self._pages = pages


@contextmanager
def _plain_arithmetic() -> Iterator[None]:
    """Suspends the trainer's autocast, and NumPy's complaints about non-finite values, which results report."""
    # Not `auto_cast(enable=False)`, which overwrites the trainer's AMP dtype and registers a backward hook.
    state = paddle.base.core._get_amp_attrs()
    level = state._amp_level
    try:
        state._amp_level = paddle.base.core.AmpLevel.O0
        with np.errstate(all="ignore"):
            yield
    finally:
        state._amp_level = level
