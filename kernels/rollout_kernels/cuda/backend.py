"""The `Backend` for NVIDIA GPUs."""

import bisect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollout_kernels.backend import Channel, Limits, Memory, Peer
from rollout_kernels.batch import PAGE_SIZE, Batch, Drawn, Ints, Vote
from rollout_kernels.copies import Copy
from rollout_kernels.cuda import driver
from rollout_kernels.cuda.buffers import PAGE_UPDATES, SEATS, Cache, Weights, Workspace
from rollout_kernels.cuda.fingerprint import fingerprint
from rollout_kernels.cuda.inputs import StepInputs
from rollout_kernels.cuda.kernels.rows import scatter
from rollout_kernels.cuda.links import Links
from rollout_kernels.cuda.memory import DeviceMemory, on_drop
from rollout_kernels.cuda.ops import CudaOps
from rollout_kernels.cuda.runtime import ITEM_BYTES, Chip, Launch, Program, launch
from rollout_kernels.cuda.tuning import BUCKETS, PREFILL_TOKENS, SKINNY_ROWS, Tuning
from rollout_kernels.cuda.vision import Images
from rollout_kernels.cuda.weights import WeightWriter
from rollout_kernels.device import Device
from rollout_kernels.model import ModelSpec
from rollout_kernels.ranks import Ranks
from rollout_kernels.vision import visuals_of

LAG = 2


class CudaBackend:
    """Touches the GPU only when it is first given weights."""

    def __init__(self, spec: ModelSpec, device: Device, max_memory: int | None, ranks: Ranks) -> None:
        chip = driver.describe(device.ordinal)
        if chip.capability < 80:
            raise ValueError(f"the cuda backend needs compute capability 8.0, but {device} has {chip.capability / 10}")
        if spec.quantization and chip.capability < 89:
            raise ValueError(f"FP8 needs compute capability 8.9, but {device} has {chip.capability / 10}")
        if spec.quantization and spec.dtype == "float32":
            raise ValueError("FP8 needs dtype='bfloat16' or 'float16' for all that is not quantised, not float32")
        page_bytes = spec.layers * PAGE_SIZE * spec.slot_width * ITEM_BYTES[spec.dtype]
        self.limits = Limits(SEATS, PREFILL_TOKENS, LAG, page_bytes)
        self._arguments = spec, device, chip, max_memory, ranks
        self._opened: Gpu | None = None

    @property
    def _gpu(self) -> "Gpu":
        self._opened = self._opened or Gpu(*self._arguments)
        return self._opened

    @property
    def exchange(self) -> str | None:
        exchange = self._opened.links.exchange if self._opened else None
        return exchange.name if exchange else None

    def acquire_weights(self) -> None:
        gpu = self._gpu
        with gpu.runtime.active():
            gpu.memory.require(gpu.weights.arena, gpu.weights.size, "the weights")

    def write_weights(self, tensors: Sequence[Any], copies: Sequence[Copy]) -> list[Copy]:
        with self._gpu.runtime.active():
            return self._gpu.writer.write(tensors, copies)

    def fingerprint(self) -> str:
        gpu = self._gpu
        with gpu.runtime.active():
            return fingerprint(gpu.runtime, gpu.memory, gpu.writer.tables, gpu.weights.stored)

    def transport(self) -> Callable[[Peer, bool], Channel]:
        from rollout_kernels.cuda import channel, nccl

        nccl.load()
        spec, device = self._arguments[:2]
        page_bytes = self.limits.page_bytes // spec.layers
        return lambda *ends: channel.NcclChannel(self._gpu.runtime, device.ordinal, self._gpu.cache, page_bytes, *ends)

    def acquire_workspace(self) -> None:
        with self._gpu.runtime.active():
            self._gpu.wake()

    def connect(self) -> None:
        gpu = self._gpu
        with gpu.runtime.active():
            gpu.links.connect(gpu.tuning.spec, gpu.work)

    def grow_cache(self, pages: int) -> int:
        gpu = self._gpu
        with gpu.runtime.active():
            gpu.memory.grow(gpu.cache.arena, gpu.cache.bytes_for(pages))
        return gpu.cache.pages

    def run(self, batch: Batch) -> Callable[[], Drawn | None]:
        with self._gpu.runtime.active():
            return self._gpu.run(batch)

    def release(self, keep_weights: bool) -> None:
        if gpu := self._opened:
            with gpu.runtime.active():
                gpu.memory.release_all(keep=gpu.weights.arena if keep_weights else None)
                gpu.links.release()

    def memory(self) -> Memory:
        if not (gpu := self._opened):
            return Memory()
        named = gpu.weights.arena.size, gpu.cache.arena.size, gpu.memory.expert_buffers
        return Memory(*named, workspace=gpu.memory.held - sum(named))

    def close(self) -> None:
        if self._opened:
            self._opened.close()
            self._opened = None


class Gpu:
    """One model's addresses and graphs on one GPU, and the steps that run on them."""

    def __init__(self, spec: ModelSpec, device: Device, chip: Chip, max_memory: int | None, ranks: Ranks) -> None:
        self.runtime = driver.DriverRuntime(device.ordinal, chip)
        self.memory = DeviceMemory(self.runtime, device.ordinal, max_memory)
        self.close = on_drop(self, self.memory.close)
        self.tuning = Tuning(spec, chip)
        with self.runtime.active():
            self.weights = Weights(self.memory, self.tuning)
            self.cache = Cache(self.memory, self.tuning)
            self.work = Workspace(self.memory, self.tuning, ranks.expert.size)
            self.images = spec.vision and Images(self.runtime, self.memory, self.tuning, self.weights, self.work)
            self.writer = WeightWriter(self.runtime, self.memory, device, self.weights.pointers)
            self._results, self._results_pointer = self.runtime.host_words((LAG + 1) * SEATS * 3)
        self.links = Links(ranks, self.runtime, self.memory, device)
        self._steps = 0
        self._id_lists: Ints | None = None

    def wake(self) -> None:
        self.memory.require(self.work.arena, self.work.size, "the activations")
        if self.images:
            self.images.wake()
        self.runtime.upload(self.work.frequencies.address, self.tuning.spec.rotary.frequencies)
        self._id_lists = None

    def run(self, batch: Batch) -> Callable[[], Drawn | None]:
        rows, vote, graphs = len(batch.token_ids), batch.vote, self._graphs
        self._update_tables(batch)
        all_decoding = not vote.any_prefilling if vote else batch.sampling is not None
        replay: Callable[[], None] | None
        if all_decoding and not visuals_of(batch):
            step, replay = graphs[bisect.bisect_left(BUCKETS, vote.most_tokens if vote else rows)]
        else:
            step = StepInputs(self.work.inputs, self.tuning, max(rows, 1), decoding=batch.sampling is not None)
            replay = None
        self._steps += 1
        first = self._steps % (LAG + 1) * SEATS
        words = step.pack(batch, self.cache.place(batch.cache_slots, PAGE_SIZE), first)
        self.runtime.upload(self.work.inputs.address, words)
        if replay:
            replay()
        else:
            self.runtime.run(self.program(step, vote, batch))
        routes = None if batch.routes is None else self._fetch_routes(batch.routes.size)
        wait, results = self.runtime.mark(), self._results.reshape(-1, 3)[first : first + rows]

        def finish() -> Drawn | None:
            wait()
            if batch.routes is not None and routes is not None:
                batch.routes[...] = routes.reshape(batch.routes.shape)
            if batch.sampling is None:
                return None
            token_ids, logprobs, sampling_logprobs = results.T.copy()
            return Drawn(token_ids, logprobs.view(np.float32), sampling_logprobs.view(np.float32))

        return finish

    def program(self, step: StepInputs, vote: Vote | None = None, batch: Batch | None = None) -> Program:
        """Without a batch, one that serves any."""
        ops = CudaOps(self.tuning, self.weights, self.cache, self.work, self._results_pointer, step, self.links, vote)
        if batch:
            ops.runs_last_layer, ops.on_cached = batch.runs_last_layer, batch.on_cached
            if self.images and (visuals := visuals_of(batch)):
                ops.images = self.images.prepare(visuals, step.rows)
        self.tuning.spec.forward(ops)
        return ops.program

    @cached_property
    def _graphs(self) -> list[tuple[StepInputs, Callable[[], None]]]:
        """Everything is compiled and captured before the first step, so that no later one stalls."""
        steps = [StepInputs(self.work.inputs, self.tuning, rows, decoding=True) for rows in BUCKETS]
        small = [rows for rows in BUCKETS if rows <= SKINNY_ROWS] + [PREFILL_TOKENS]
        prefills = [StepInputs(self.work.inputs, self.tuning, rows, decoding=False) for rows in small]
        exchange = self.links.exchange
        programs = [
            self.program(step, Vote(step.rows, True, False, True) if exchange else None) for step in steps + prefills
        ]
        self.runtime.compile([*programs, [self._scatter_pages(1)]])
        capture = exchange.graph if exchange else lambda _, program: self.runtime.capture(program)
        return [(step, capture(step.rows, program)) for step, program in zip(steps, programs, strict=False)]

    @cached_property
    def _routes(self) -> np.ndarray:
        """Host memory for each step that may be running."""
        routing = self.work.experts.routing
        words, _ = self.runtime.host_words((LAG + 1) * PREFILL_TOKENS * routing.layers * routing.top_k)
        return words.reshape(LAG + 1, -1)

    def _fetch_routes(self, count: int) -> np.ndarray:
        routes = self._routes[self._steps % (LAG + 1), :count]
        self.runtime.copy(routes.ctypes.data, self.work.experts.routes.address, routes.nbytes)
        return routes

    def _update_tables(self, batch: Batch) -> None:
        for start in range(0, len(batch.changed_pages), PAGE_UPDATES):
            entries = batch.changed_pages[start : start + PAGE_UPDATES]
            pairs = np.array([entries, self.cache.place(batch.page_table.reshape(-1)[entries])], np.int32)
            self.runtime.upload(self.work.page_updates.address, pairs)
            self.runtime.run([self._scatter_pages(len(entries))])
        if batch.id_lists is not self._id_lists:
            self.memory.require(self.work.id_arena, batch.id_lists.nbytes, "the lists of stop and suppressed ids")
            self.runtime.upload(self.work.id_lists.address, batch.id_lists)
            self._id_lists = batch.id_lists

    def _scatter_pages(self, count: int) -> Launch:
        return launch(scatter, (-(-count // 512),), self.work.page_table, self.work.page_updates, count, BLOCK=512)
