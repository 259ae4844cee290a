"""The `Backend` for NVIDIA GPUs."""

from collections.abc import Callable, Sequence
from typing import Any

from rollout_kernels.cuda.buffers import REQUEST_SLOTS
from rollout_kernels.cuda.fingerprint import fingerprint
from rollout_kernels.cuda.runner import LAG, ModelRunner
from rollout_kernels.cuda.runtime import ITEM_BYTES, driver
from rollout_kernels.cuda.tuning import PREFILL_TOKENS, TOKEN_BUDGET
from rollout_kernels.interface.backend import Channel, Limits, Memory, Peer
from rollout_kernels.interface.batch import Batch, SamplerOutput
from rollout_kernels.interface.copies import Copy
from rollout_kernels.interface.device import Device
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks
from rollout_kernels.interface.sequence_table import PAGE_SIZE


class CudaBackend:
    """Touches the GPU only when it is first given weights."""

    def __init__(self, spec: ModelSpec, device: Device, max_memory: int | None, ranks: Ranks) -> None:
        properties = driver.describe(device.ordinal)
        if properties.capability < 80:
            raise ValueError(
                f"the cuda backend needs compute capability 8.0, but {device} has {properties.capability / 10}"
            )
        if spec.quantization and properties.capability < 89:
            raise ValueError(f"FP8 needs compute capability 8.9, but {device} has {properties.capability / 10}")
        if spec.quantization and spec.dtype == "float32":
            raise ValueError("FP8 needs dtype='bfloat16' or 'float16' for all that is not quantised, not float32")
        page_bytes = len(spec.layers) * PAGE_SIZE * spec.attention.slot_width * ITEM_BYTES[spec.dtype]
        self.limits = Limits(REQUEST_SLOTS, PREFILL_TOKENS, TOKEN_BUDGET, LAG, page_bytes)
        self._arguments = spec, device, properties, max_memory, ranks
        self._opened: ModelRunner | None = None

    @property
    def _runner(self) -> ModelRunner:
        self._opened = self._opened or ModelRunner(*self._arguments)
        return self._opened

    @property
    def exchange(self) -> str | None:
        exchange = self._opened.communicators.exchange if self._opened else None
        return exchange.name if exchange else None

    def acquire_weights(self) -> None:
        runner = self._runner
        with runner.runtime.active():
            runner.memory.require(runner.weights.arena, runner.weights.size, "the weights")

    def write_weights(self, tensors: Sequence[Any], copies: Sequence[Copy]) -> list[Copy]:
        with self._runner.runtime.active():
            return self._runner.writer.write(tensors, copies)

    def fingerprint(self) -> str:
        runner = self._runner
        with runner.runtime.active():
            return fingerprint(runner.runtime, runner.memory, runner.writer.tables, runner.weights.stored)

    def transport(self) -> Callable[[Peer, bool], Channel]:
        from rollout_kernels.cuda import channel, nccl

        nccl.load()
        spec, device = self._arguments[:2]
        page_bytes = self.limits.page_bytes // len(spec.layers)
        return lambda *ends: channel.NcclChannel(
            self._runner.runtime, device.ordinal, self._runner.cache, page_bytes, *ends
        )

    def acquire_workspace(self) -> None:
        with self._runner.runtime.active():
            self._runner.wake()

    def connect(self) -> None:
        runner = self._runner
        with runner.runtime.active():
            runner.communicators.connect(runner.tuning.spec, runner.work)

    def grow_cache(self, pages: int) -> int:
        runner = self._runner
        with runner.runtime.active():
            runner.memory.grow(runner.cache.arena, runner.cache.bytes_for(pages))
        return runner.cache.pages

    def run(self, batch: Batch) -> Callable[[], SamplerOutput]:
        with self._runner.runtime.active():
            return self._runner.run(batch)

    def release(self, keep_weights: bool) -> None:
        if runner := self._opened:
            with runner.runtime.active():
                runner.memory.release_all(keep=runner.weights.arena if keep_weights else None)
                runner.communicators.release()

    def memory(self) -> Memory:
        if not (runner := self._opened):
            return Memory()
        named = runner.weights.arena.size, runner.cache.arena.size, runner.memory.expert_buffers
        return Memory(*named, workspace=runner.memory.held - sum(named))

    def close(self) -> None:
        if self._opened:
            self._opened.close()
            self._opened = None
