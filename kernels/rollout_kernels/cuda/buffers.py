"""Where everything lives on the GPU. The addresses are fixed for the engine's life."""

import math
from typing import NamedTuple

from triton import next_power_of_2

from rollout_kernels.cuda.inputs import StepInputs
from rollout_kernels.cuda.kernels.cutoff import TILE_ROWS
from rollout_kernels.cuda.runtime import GEMM_SCRATCH_BYTES, ITEM_BYTES, Pointer
from rollout_kernels.cuda.runtime.memory import DeviceMemory, Layout, round_up
from rollout_kernels.cuda.tuning import (
    BUCKETS,
    LOGIT_ROWS,
    LOW_LATENCY_TOKENS,
    MOST_SPLITS,
    PREFILL_TOKENS,
    SKINNY_ROWS,
    StepShape,
    Tuning,
)
from rollout_kernels.frameworks.views import FP8
from rollout_kernels.interface.layers import FP8_BLOCK, MoEConfig, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import PAGE_SIZE, SAMPLING_BLOCK, SEQUENCE_WORDS, Ints

REQUEST_SLOTS = BUCKETS[-1]
TABLE_UPDATES = 1 << 16  # words that are written at a time


def scales_of(weight: Weight, values: Pointer, row: int = 0) -> Pointer:
    """An FP8 weight's scales, from that row of them on. They lie just before it."""
    before = round_up(4 * math.prod(_scales_shape(weight)), 256)
    return Pointer(values.address - before, "float32").plus(row * _scales_shape(weight)[1])


def _scales_shape(weight: Weight) -> tuple[int, int]:
    return -(-weight.shape[0] // weight.scale_rows), -(-weight.shape[1] // FP8_BLOCK)


class Weights:
    def __init__(self, memory: DeviceMemory, tuning: Tuning) -> None:
        self.arena = memory.arena()
        self.pointers: dict[Weight, Pointer] = {}
        self.stored: list[tuple[Pointer, int]] = []  # all that holds values, with its size in bytes
        layout = Layout(self.arena.address)
        for weight in tuning.spec.weights:
            scales = [("float32", _scales_shape(weight))] if weight.scale_rows else []
            for dtype, shape in (*scales, (weight.dtype or tuning.spec.dtype, weight.shape)):
                self.pointers[weight] = pointer = layout.take(dtype, *shape)
                self.stored.append((pointer, math.prod(shape) * ITEM_BYTES[dtype]))
        self.size = layout.size


class Quantised(NamedTuple):
    values: Pointer
    scales: Pointer

    @classmethod
    def take(cls, layout: Layout, *shapes: tuple[int, int]) -> "Quantised":
        """With room for any one of the shapes."""
        blocks = max(round_up(rows, 256) * -(-width // FP8_BLOCK) for rows, width in shapes)
        return cls(layout.take(FP8, blocks, FP8_BLOCK), layout.take("float32", blocks))


class KVCache:
    """[block, layer, page in block]: it grows at one end, and one layer's pages still fill whole TLB entries."""

    def __init__(self, memory: DeviceMemory, tuning: Tuning) -> None:
        spec = tuning.spec
        self.arena = memory.arena()
        self._base = Pointer(self.arena.address, spec.dtype)
        self._layers = len(spec.layers)
        self._page_size = PAGE_SIZE * spec.attention.slot_width
        self._block_pages = 32

    @property
    def pages(self) -> int:
        return self.arena.size // self.bytes_for(1) * self._block_pages

    def bytes_for(self, pages: int) -> int:
        return round_up(pages, self._block_pages) * self._layers * self._page_size * ITEM_BYTES[self._base.dtype]

    def layer(self, index: int) -> Pointer:
        return self._base.plus(index * self._block_pages * self._page_size)

    def place(self, pages: Ints) -> Ints:
        """As counted from a layer's pointer."""
        return pages + pages // self._block_pages * (self._block_pages * (self._layers - 1))


class ExpertSpace:
    def __init__(self, layout: Layout, spec: ModelSpec, moe: MoEConfig, ranks: int) -> None:
        take, top_k = layout.take, moe.top_k
        self.moe, self.held = moe, moe.experts // ranks
        self.rows_per_rank = max(PREFILL_TOKENS // ranks // 16 * 16, 4 * LOW_LATENCY_TOKENS)  # exchanged at a time
        self.rows = ranks * self.rows_per_rank
        exact = any(weight.dtype == "float32" and len(weight.shape) == 2 for weight in spec.weights)
        self.unrounded = take("float32", PREFILL_TOKENS * exact, spec.hidden_size)  # for a float32 router
        self.choices = take("int64", PREFILL_TOKENS, top_k)
        self.weights = take("float32", PREFILL_TOKENS, top_k)
        self.routes = take("int32", PREFILL_TOKENS, moe.layers, top_k)
        self.mixed = take(spec.dtype, PREFILL_TOKENS, spec.hidden_size)
        self.counts = take("int32", next_power_of_2(self.held))
        self.lists = take("int32", self.held, self.rows)
        remote = self.rows * (ranks > 1)
        self.received = (
            take(spec.dtype, remote, spec.hidden_size),
            take("int64", remote, top_k),
            take("float32", remote, top_k),
        )
        pairs = max(self.rows * top_k, moe.experts * LOW_LATENCY_TOKENS * (ranks > 1))
        self.gated = take(spec.dtype, pairs, moe.expert_size)
        self.results = take(spec.dtype, pairs, spec.hidden_size)
        sorted_rows = moe.experts * LOW_LATENCY_TOKENS * (ranks > 1)
        self.inputs = [(max(self.rows, sorted_rows), spec.hidden_size), (pairs, moe.expert_size)]  # their shapes


class Workspace:
    experts: ExpertSpace  # if the model has any
    quantised_normed: Quantised  # if it is FP8
    quantised: Quantised  # any other input of a GEMM

    def __init__(self, memory: DeviceMemory, tuning: Tuning, expert_ranks: int) -> None:
        spec, shape, dtype, tokens = tuning.spec, tuning.spec.attention, tuning.spec.dtype, PREFILL_TOKENS
        self.arena, self.id_arena = memory.arena(), memory.arena()
        self.id_lists = Pointer(self.id_arena.address, "int32")
        layout = Layout(self.arena.address)
        take = layout.take
        start = Pointer(self.arena.address, "int32")
        shapes = [StepShape(size, size <= BUCKETS[-1], True, None) for size in (*BUCKETS, tokens)]
        steps = [StepInputs(start, tuning, each) for each in shapes]
        self.inputs = take("int32", max(step.most_words for step in steps))
        self.sequences = take("int32", REQUEST_SLOTS, SEQUENCE_WORDS + spec.max_pages)
        self.page_table = self.sequences.plus(REQUEST_SLOTS * SEQUENCE_WORDS)
        self.table_updates = take("int32", 2, TABLE_UPDATES)
        self.positions, self.cache_slots = take("int32", tokens), take("int32", tokens)
        self.output_slots, self.drawn = take("int32", REQUEST_SLOTS), take("int32", REQUEST_SLOTS, 4)
        self.frequencies = {rotary: take("float32", len(rotary.frequencies)) for rotary in spec.rotaries}
        self.gemm_scratch = take("int8", GEMM_SCRATCH_BYTES)

        attention = shape.heads * shape.value_width
        projected = shape.heads * shape.query_width + shape.slot_width
        query_rank, value_dim = (shape.mla.query_rank, shape.mla.value_dim) if shape.mla else (0, shape.head_dim)
        widest = max(2 * spec.intermediate_size, projected, query_rank + shape.slot_width, spec.hidden_size)
        widest = max(widest, 2 * spec.moe.experts if spec.moe else 0)
        self.live = take("int32", tokens)
        self.angles = {rotary: take("float32", tokens, shape.head_dim) for rotary in spec.rotaries}
        self.residual = take("float32", tokens, spec.hidden_size)
        # Nothing from here on outlasts a step, so the vision tower works there before the first layer.
        self.normed = take(dtype, tokens, spec.hidden_size)
        # Under MLA each of the two also serves, while it is free, for the other's narrow form.
        self.queries = take(dtype, tokens, shape.heads * max(shape.key_width, value_dim))
        self.attended = take(dtype, tokens, max(attention, query_rank))
        self.gated = take(dtype, tokens, spec.intermediate_size)

        # A GEMM's result, attention's partial results and the logits are never needed at once.
        parts = max(step.attention.most_parts for step in steps if step.last_items)
        gemm = widest * max(tokens * ITEM_BYTES[dtype], 4 * MOST_SPLITS * SKINNY_ROWS)
        self.scratch = take("int8", max(gemm, 4 * parts * attention, 4 * LOGIT_ROWS * spec.vocab_size))
        self.lses = take("float32", parts, shape.heads)

        self.blocks = max(next_power_of_2(-(-spec.vocab_size // SAMPLING_BLOCK)), 16)
        self.block_tops = take("float32", LOGIT_ROWS, self.blocks)
        self.block_masses = take("float32", LOGIT_ROWS, self.blocks)
        self.gathered = take("float32", LOGIT_ROWS, TILE_ROWS.value, SAMPLING_BLOCK)
        self.banned = take("float32", LOGIT_ROWS, 3)
        if spec.moe:
            self.experts = ExpertSpace(layout, spec, spec.moe, expert_ranks)
        if spec.quantization:
            self.quantised_normed = Quantised.take(layout, (tokens, spec.hidden_size))
            deepest = max(spec.intermediate_size, shape.heads * value_dim, query_rank)
            self.quantised = Quantised.take(layout, (tokens, deepest), *(self.experts.inputs if spec.moe else ()))
        self.size = layout.size
