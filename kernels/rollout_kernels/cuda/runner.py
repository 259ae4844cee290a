"""The model runner: one model's buffers and graphs on one GPU, and its steps."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from rollout_kernels.cuda.buffers import REQUEST_SLOTS, TABLE_UPDATES, KVCache, Weights, Workspace
from rollout_kernels.cuda.communicators import Communicators
from rollout_kernels.cuda.gemm import Gemms
from rollout_kernels.cuda.inputs import StepInputs
from rollout_kernels.cuda.kernels.sequence_table import prepare, scatter
from rollout_kernels.cuda.ops import CudaOps
from rollout_kernels.cuda.runtime import DeviceProperties, Launch, Program, driver, launch
from rollout_kernels.cuda.runtime.memory import DeviceMemory, on_drop
from rollout_kernels.cuda.sampler import sampling_program
from rollout_kernels.cuda.tuning import BUCKETS, PREFILL_TOKENS, StepShape, Tuning, padded
from rollout_kernels.cuda.vision import Images
from rollout_kernels.cuda.weights import WeightWriter
from rollout_kernels.interface.batch import Batch, SamplerOutput, Vote, multimodal_of
from rollout_kernels.interface.device import Device
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks
from rollout_kernels.interface.sequence_table import SEQUENCE_WORDS, Ints, Tables

LAG = 2
MOST_PROGRAMS = 128  # that are kept besides the graphs


class Forward(NamedTuple):
    inputs: StepInputs
    run: Callable[[], None]


class ModelRunner:
    """A step is a forward pass, which starts by preparing its inputs, and then a sampling program if any row samples.

    The two are apart so that one graph of each serves any mix of prefill and decode.
    """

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
            self._results, self._results_pointer = self.runtime.host_words((LAG + 1) * REQUEST_SLOTS * 4)
        self.communicators = Communicators(ranks, self.runtime, self.memory, device)
        self._programs: dict[StepShape, Forward] = {}
        self._steps = 0
        self._id_lists: Ints | None = None

    def wake(self) -> None:
        self.memory.require(self.work.arena, self.work.size, "the activations")
        if self.images:
            self.images.wake()
        for rotary, pointer in self.work.frequencies.items():
            self.runtime.upload(pointer.address, rotary.frequencies)
        self._id_lists = None

    def run(self, batch: Batch) -> Callable[[], SamplerOutput]:
        outputs, forward = batch.output_count, self._forward(batch)
        self._update_tables(batch.tables)
        self._steps += 1
        first = self._steps % (LAG + 1) * REQUEST_SLOTS
        self.runtime.upload(self.work.inputs.address, forward.inputs.pack(batch, first))
        forward.run()
        if outputs:
            self._graphs[1][padded(outputs)]()
        routes = None if batch.routes is None else self._fetch_routes(batch.routes.size)
        wait, results = self.runtime.mark(), self._results.reshape(-1, 4)[first : first + outputs]

        def finish() -> SamplerOutput:
            wait()
            if batch.routes is not None and routes is not None:
                batch.routes[...] = routes.reshape(batch.routes.shape)
            token_ids, logprobs, sampling_logprobs, _ = results.T.copy()
            return SamplerOutput(token_ids, logprobs.view(np.float32), sampling_logprobs.view(np.float32))

        return finish

    def trace(self, shape: StepShape, batch: Batch | None = None) -> tuple[StepInputs, Program]:
        """A forward pass's launches. Without a batch, they serve any of that shape."""
        work, inputs = self.work, StepInputs(self.work.inputs, self.tuning, shape)
        ops = CudaOps(Gemms(self.tuning, self.weights, work), self.cache, inputs, self.communicators, shape)
        if batch:
            ops.on_cached = batch.on_cached
            if self.images and (multimodal := multimodal_of(batch)):
                ops.images = self.images.prepare(multimodal, shape.tokens)
        ops.gemms.launch(
            prepare,
            (shape.tokens,),
            *(inputs.fields.token_ids, work.positions, work.cache_slots, work.output_slots),
            *(inputs.last_items, inputs.fields.item_indices, inputs.header, inputs.rows),
            *(work.sequences, work.page_table, self.tuning.spec.max_pages),
            BLOCK=128,
            warps=1,
        )
        self.tuning.spec.forward(ops)
        return inputs, ops.gemms.program

    def _forward(self, batch: Batch) -> Forward:
        graphs, shape = self._graphs[0], StepShape.of(batch)
        if batch.on_cached or multimodal_of(batch):  # their launches hold this batch's pages or pixels
            return self._eager(*self.trace(shape, batch))
        if shape not in graphs and shape not in self._programs:
            if len(self._programs) == MOST_PROGRAMS:
                self._programs.clear()
            self._programs[shape] = self._eager(*self.trace(shape))
        return graphs.get(shape) or self._programs[shape]

    def _eager(self, inputs: StepInputs, program: Program) -> Forward:
        return Forward(inputs, partial(self.runtime.run, program))

    @cached_property
    def _graphs(self) -> tuple[dict[StepShape, Forward], dict[int, Callable[[], None]]]:
        """Forward passes, and sampling programs by their outputs. All is compiled and captured before the first step,
        so that no later one stalls."""
        exchange, results = self.communicators.exchange, self._results_pointer
        shapes = [StepShape(size, True, True, Vote(size, True, False, True) if exchange else None) for size in BUCKETS]
        traced = {shape: self.trace(shape) for shape in shapes}
        sampling = {
            size: sampling_program(Gemms(self.tuning, self.weights, self.work), size, results) for size in BUCKETS
        }
        _, prefill = self.trace(shapes[0]._replace(tokens=PREFILL_TOKENS, split_kv=False))
        self.runtime.compile(
            [*(program for _, program in traced.values()), *sampling.values(), prefill, [self._scatter(1)]]
        )
        capture = exchange.graph if exchange else lambda _, program: self.runtime.capture(program)
        forward = {
            shape: Forward(inputs, capture(shape.tokens, program)) for shape, (inputs, program) in traced.items()
        }
        return forward, {size: self.runtime.capture(program) for size, program in sampling.items()}

    @cached_property
    def _routes(self) -> np.ndarray:
        """Host memory for each step that may be running."""
        moe = self.work.experts.moe
        words, _ = self.runtime.host_words((LAG + 1) * PREFILL_TOKENS * moe.layers * moe.top_k)
        return words.reshape(LAG + 1, -1)

    def _fetch_routes(self, count: int) -> np.ndarray:
        routes = self._routes[self._steps % (LAG + 1), :count]
        self.runtime.copy(routes.ctypes.data, self.work.experts.routes.address, routes.nbytes)
        return routes

    def _update_tables(self, tables: Tables) -> None:
        """The page table follows the sequence table, so that one launch writes words of both."""
        places = np.concatenate([tables.changed_words, REQUEST_SLOTS * SEQUENCE_WORDS + tables.changed_pages])
        pages = self.cache.place(tables.pages.reshape(-1)[tables.changed_pages])
        values = np.concatenate([tables.sequences.view(np.int32)[tables.changed_words], pages])
        for start in range(0, len(places), TABLE_UPDATES):
            pairs = np.array([places[start : start + TABLE_UPDATES], values[start : start + TABLE_UPDATES]], np.int32)
            self.runtime.upload(self.work.table_updates.address, pairs)
            self.runtime.run([self._scatter(pairs.shape[1])])
        if tables.id_lists is not self._id_lists:
            self.memory.require(self.work.id_arena, tables.id_lists.nbytes, "the lists of stop and suppressed ids")
            self.runtime.upload(self.work.id_lists.address, tables.id_lists)
            self._id_lists = tables.id_lists

    def _scatter(self, count: int) -> Launch:
        return launch(scatter, (-(-count // 512),), self.work.sequences, self.work.table_updates, count, BLOCK=512)
