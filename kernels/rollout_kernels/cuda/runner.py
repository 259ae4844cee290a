"""The model runner: one model's buffers and graphs on one GPU, and its steps."""

import bisect
from collections.abc import Callable
from functools import cached_property

import numpy as np

from rollout_kernels.cuda.buffers import PAGE_UPDATES, REQUEST_SLOTS, KVCache, Weights, Workspace
from rollout_kernels.cuda.communicators import Communicators
from rollout_kernels.cuda.inputs import StepInputs
from rollout_kernels.cuda.kernels.embedding import scatter
from rollout_kernels.cuda.ops import CudaOps
from rollout_kernels.cuda.runtime import DeviceProperties, Launch, Program, driver, launch
from rollout_kernels.cuda.runtime.memory import DeviceMemory, on_drop
from rollout_kernels.cuda.tuning import BUCKETS, PREFILL_TOKENS, SKINNY_ROWS, Tuning
from rollout_kernels.cuda.vision import Images
from rollout_kernels.cuda.weights import WeightWriter
from rollout_kernels.interface.batch import PAGE_SIZE, Batch, Ints, SamplerOutput, Vote, multimodal_of
from rollout_kernels.interface.device import Device
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks

LAG = 2


class ModelRunner:
    """One model's addresses and graphs on one GPU, and the steps that run on them."""

    def __init__(
        self, spec: ModelSpec, device: Device, properties: DeviceProperties, max_memory: int | None, ranks: Ranks
    ) -> None:
        self.runtime = driver.DriverRuntime(device.ordinal, properties)
        self.memory = DeviceMemory(self.runtime, device.ordinal, max_memory)
        self.close = on_drop(self, self.memory.close)
        self.tuning = Tuning(spec, properties)
        with self.runtime.active():
            self.weights = Weights(self.memory, self.tuning)
            self.cache = KVCache(self.memory, self.tuning)
            self.work = Workspace(self.memory, self.tuning, ranks.expert.size)
            self.images = spec.vision and Images(self.runtime, self.memory, self.tuning, self.weights, self.work)
            self.writer = WeightWriter(self.runtime, self.memory, device, self.weights.pointers)
            self._results, self._results_pointer = self.runtime.host_words((LAG + 1) * REQUEST_SLOTS * 3)
        self.communicators = Communicators(ranks, self.runtime, self.memory, device)
        self._steps = 0
        self._id_lists: Ints | None = None

    def wake(self) -> None:
        self.memory.require(self.work.arena, self.work.size, "the activations")
        if self.images:
            self.images.wake()
        self.runtime.upload(self.work.frequencies.address, self.tuning.spec.rotary.frequencies)
        self._id_lists = None

    def run(self, batch: Batch) -> Callable[[], SamplerOutput | None]:
        rows, vote, graphs = len(batch.token_ids), batch.vote, self._graphs
        self._update_tables(batch)
        all_decoding = not vote.any_prefilling if vote else batch.sampling is not None
        replay: Callable[[], None] | None
        if all_decoding and not multimodal_of(batch):
            step, replay = graphs[bisect.bisect_left(BUCKETS, vote.most_tokens if vote else rows)]
        else:
            step = StepInputs(self.work.inputs, self.tuning, max(rows, 1), decoding=batch.sampling is not None)
            replay = None
        self._steps += 1
        first = self._steps % (LAG + 1) * REQUEST_SLOTS
        words = step.pack(batch, self.cache.place(batch.cache_slots, PAGE_SIZE), first)
        self.runtime.upload(self.work.inputs.address, words)
        if replay:
            replay()
        else:
            self.runtime.run(self.program(step, vote, batch))
        routes = None if batch.routes is None else self._fetch_routes(batch.routes.size)
        wait, results = self.runtime.mark(), self._results.reshape(-1, 3)[first : first + rows]

        def finish() -> SamplerOutput | None:
            wait()
            if batch.routes is not None and routes is not None:
                batch.routes[...] = routes.reshape(batch.routes.shape)
            if batch.sampling is None:
                return None
            token_ids, logprobs, sampling_logprobs = results.T.copy()
            return SamplerOutput(token_ids, logprobs.view(np.float32), sampling_logprobs.view(np.float32))

        return finish

    def program(self, step: StepInputs, vote: Vote | None = None, batch: Batch | None = None) -> Program:
        """Without a batch, one that serves any."""
        ops = CudaOps(
            self.tuning, self.weights, self.cache, self.work, self._results_pointer, step, self.communicators, vote
        )
        if batch:
            ops.runs_last_layer, ops.on_cached = batch.runs_last_layer, batch.on_cached
            if self.images and (multimodal := multimodal_of(batch)):
                ops.images = self.images.prepare(multimodal, step.rows)
        self.tuning.spec.forward(ops)
        return ops.program

    @cached_property
    def _graphs(self) -> list[tuple[StepInputs, Callable[[], None]]]:
        """Everything is compiled and captured before the first step, so that no later one stalls."""
        steps = [StepInputs(self.work.inputs, self.tuning, rows, decoding=True) for rows in BUCKETS]
        small = [rows for rows in BUCKETS if rows <= SKINNY_ROWS] + [PREFILL_TOKENS]
        prefills = [StepInputs(self.work.inputs, self.tuning, rows, decoding=False) for rows in small]
        exchange = self.communicators.exchange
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
