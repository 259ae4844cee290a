"""Paged attention over a list of work items, and the merge of a row's partial results."""

import triton
import triton.language as tl

from rollout_kernels import batch
from rollout_kernels.cuda.kernels.overlap import start_next, wait_for_inputs

PAGE_SIZE = tl.constexpr(batch.PAGE_SIZE)

# An item is the fields of `Spans` and then which of its rows' partial results it makes. A list starts with its length.
ITEM_WIDTH = tl.constexpr(8)


@triton.jit
def _accumulate(
    state: tuple[tl.tensor, tl.tensor, tl.tensor],
    query: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    gap: tl.tensor,
    last_visible: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Online softmax, in base 2, over slots `start` to `end`. Unwritten slots may hold NaN, so they are not loaded."""
    highest, mass, total = state
    channel = tl.arange(0, query.shape[1])[None, :]
    gap_end = tl.cdiv(gap, PAGE_SIZE) * PAGE_SIZE
    for first in range(start, end, BLOCK_N):
        slot = first + tl.arange(0, BLOCK_N)
        if MASKED:
            written = (slot < end) & ((slot < gap) | (slot >= gap_end))
            page = tl.load(pages + slot // PAGE_SIZE, slot < end, 0)
            wanted = written[:, None] & (channel < DIM)
        else:
            page = tl.load(pages + slot // PAGE_SIZE)
            wanted = channel < DIM
        places = (
            keys + (page.to(tl.int64) * (2 * KV_HEADS * PAGE_SIZE * DIM) + slot % PAGE_SIZE * DIM)[:, None] + channel
        )
        key = tl.load(places, wanted, 0.0)
        value = tl.load(places + PAGE_SIZE * DIM, wanted, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if MASKED:
            visible = written[None, :]
            if last_visible is not None:
                visible &= slot[None, :] <= last_visible[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        SCALE: tl.constexpr = 1.4426950408889634 / DIM**0.5
        new_highest = tl.maximum(highest, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
        highest = new_highest
    return highest, mass, total


@triton.jit
def attend(
    out: tl.tensor,
    log_masses: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    items: tl.tensor,
    first_parts: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ALONGSIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes an item's tokens times the query heads of one KV head as the rows of one tile.

    Without `first_parts` this is causal prefill, and `out` is the result. With it, `out` and `log_masses` are
    partial results. ALONGSIDE runs beside the attention kernel before it, which has already waited for the queries.
    """
    RATIO: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    token = tl.arange(0, BLOCK_M) // RATIO
    head = kv_head * RATIO + tl.arange(0, BLOCK_M) % RATIO
    channel = tl.arange(0, DIM_BLOCK)[None, :]
    keys = cache + kv_head * (2 * PAGE_SIZE * DIM)
    item_count = tl.load(items)
    if not ALONGSIDE:
        wait_for_inputs(PDL)
    start_next(PDL)

    for index in range(tl.program_id(1), item_count, tl.num_programs(1)):
        item = items + (index + 1) * ITEM_WIDTH
        row, count, seat = tl.load(item) + token, tl.load(item + 1), tl.load(item + 2)
        start, end, gap = tl.multiple_of(tl.load(item + 3), PAGE_SIZE), tl.load(item + 4), tl.load(item + 5)
        inside = (token < count)[:, None] & (channel < DIM)
        query = tl.load(queries + (row * HEADS + head)[:, None] * DIM + channel, inside, 0.0, cache_modifier=".cg")
        pages = page_table + seat.to(tl.int64) * max_pages
        state = (
            tl.full((BLOCK_M,), float("-inf"), tl.float32),
            tl.zeros((BLOCK_M,), tl.float32),
            tl.zeros((BLOCK_M, DIM_BLOCK), tl.float32),
        )
        if first_parts is None:
            plain = tl.minimum(gap, end - count) // BLOCK_N * BLOCK_N
            last = end - count + token
            state = _accumulate(state, query, keys, pages, 0, plain, gap, None, KV_HEADS, DIM, BLOCK_N, False)
            _, mass, total = _accumulate(state, query, keys, pages, plain, end, gap, last, KV_HEADS, DIM, BLOCK_N, True)
        else:
            row = tl.load(first_parts + row, token < count, 0) + tl.load(item + 6)
            top, mass, total = _accumulate(
                state, query, keys, pages, start, end, gap, None, KV_HEADS, DIM, BLOCK_N, True
            )
            tl.store(log_masses + row * HEADS + head, top + tl.log2(mass), token < count)
        tl.store(out + (row * HEADS + head)[:, None] * DIM + channel, total / mass[:, None], inside)

    if ALONGSIDE:  # noqa: SIM102
        if (kv_head == 0) & (tl.program_id(1) == 0):
            wait_for_inputs(PDL)


@triton.jit
def merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_masses: tl.tensor,
    first_parts: tl.tensor,
    part_counts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[None, :, None]
    channel = tl.arange(0, DIM_BLOCK)[None, None, :]
    start_next(PDL)
    first, count = tl.load(first_parts + row), tl.load(part_counts + row)
    wait_for_inputs(PDL)
    highest = tl.full((1, HEAD_BLOCK, 1), -1e30, tl.float32)
    mass = tl.zeros((1, HEAD_BLOCK, 1), tl.float32)
    total = tl.zeros((1, HEAD_BLOCK, DIM_BLOCK), tl.float32)
    for done in range(0, count, PART_BLOCK):
        part = done + tl.arange(0, PART_BLOCK)[:, None, None]
        inside = (part < count) & (head < HEADS)
        log_mass = tl.load(log_masses + (first + part) * HEADS + head, inside, float("-inf"))
        values = tl.load(parts + ((first + part) * HEADS + head) * DIM + channel, inside & (channel < DIM), 0.0)
        new_highest = tl.maximum(highest, tl.max(log_mass, 0, keep_dims=True))
        weights, decay = tl.exp2(log_mass - new_highest), tl.exp2(highest - new_highest)
        mass = mass * decay + tl.sum(weights, 0, keep_dims=True)
        total = total * decay + tl.sum(values * weights, 0, keep_dims=True)
        highest = new_highest
    result = total / tl.maximum(mass, 1.0)  # the mass is at least 1, except in a padding row
    tl.store(out + (row * HEADS + head) * DIM + channel, result, (head < HEADS) & (channel < DIM))
