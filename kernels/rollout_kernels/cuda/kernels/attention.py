"""Paged attention over a list of work items, and the merge of a row's partial results.

The heads form GROUPS, a program each, with a KV head each. With ROTATED channels all groups share one latent key
instead, whose first DIM channels are also its value.
"""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.pdl import prefetch, start_next, wait_for_inputs
from rollout_kernels.interface import sequence_table

PAGE_SIZE = tl.constexpr(sequence_table.PAGE_SIZE)

# An item is the fields of `Spans` and then which of its rows' partial results it makes. A list starts with its length.
FIRST_TOKEN, TOKEN_COUNT, REQUEST_SLOT, START, END, GAP, PART = map(tl.constexpr, range(7))
ITEM_WIDTH = tl.constexpr(8)
PREFETCH_PAGES = tl.constexpr(4)


@triton.constexpr_function
def _page_width(groups: int, dim: int, rotated: int) -> int:
    return sequence_table.PAGE_SIZE * (dim + rotated if rotated else 2 * groups * dim)


@triton.jit
def look_up(pages: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    found = ()  # type: tl.tuple
    for index in tl.static_range(BLOCK_N // PAGE_SIZE):
        found += (tl.load(pages + first // PAGE_SIZE + index, first + index * PAGE_SIZE < end, 0),)
    return found


@triton.jit
def slot_places(
    found: tl.tuple, offset: tl.tensor, GROUPS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr
) -> tl.tensor:
    """Where in the cache the keys lie that are so many slots into the pages found."""
    page = offset * 0
    for index in tl.static_range(len(found)):
        page = tl.where(offset // PAGE_SIZE == index, found[index], page)
    return page.to(tl.int64) * _page_width(GROUPS, DIM, ROTATED) + offset % PAGE_SIZE * (DIM + ROTATED)


@triton.jit
def is_written(slot: tl.tensor, end: tl.tensor, gap: tl.tensor) -> tl.tensor:
    return (slot < end) & ((slot < gap) | (slot >= tl.cdiv(gap, PAGE_SIZE) * PAGE_SIZE))


@triton.jit
def softmax_step(highest: tl.tensor, scores: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Each row's new highest exponent, in base 2, the scores' weights, and the factor for all earlier weights."""
    SCALE: tl.constexpr = 1.4426950408889634 / DIM**0.5
    new_highest = tl.maximum(highest, tl.max(scores, 1) * SCALE)
    return new_highest, tl.exp2(scores * SCALE - new_highest[:, None]), tl.exp2(highest - new_highest)


@triton.jit
def _accumulate(
    state: tl.tuple,
    query: tl.tuple,
    keys: tl.tensor,
    pages: tl.tensor,
    upcoming: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    gap: tl.tensor,
    last_visible: tl.tensor,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Online softmax over slots `start` to `end`. Unwritten slots may hold NaN, so they are not loaded."""
    highest, mass, total = state
    channel = tl.arange(0, query[0].shape[1])[None, :]
    offset = tl.arange(0, BLOCK_N)[:, None]
    for first in range(start, end, BLOCK_N):
        # Looked up a turn ahead, as scalars: the compiler then gives all its pipeline stages to the keys and values.
        places = keys + slot_places(upcoming, offset, GROUPS, DIM, ROTATED)
        upcoming = look_up(pages, first + BLOCK_N, end, BLOCK_N)
        slot = first + tl.arange(0, BLOCK_N)
        written = is_written(slot, end, gap) if MASKED else tl.full((1,), True, tl.int1)
        key = tl.load(places + channel, written[:, None] & (channel < DIM), 0.0)
        scores = tl.dot(query[0], tl.trans(key), input_precision="ieee")
        if ROTATED:
            extra = tl.arange(0, query[1].shape[1])[None, :]
            rest = tl.load(places + DIM + extra, written[:, None] & (extra < ROTATED), 0.0)
            value, scores = key, tl.dot(query[1], tl.trans(rest), scores, input_precision="ieee")
        else:
            value = tl.load(places + PAGE_SIZE * DIM + channel, written[:, None] & (channel < DIM), 0.0)
        if MASKED:
            visible = written[None, :]
            if last_visible is not None:
                visible &= slot[None, :] <= last_visible[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        highest, weights, decay = softmax_step(highest, scores, DIM)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
    return highest, mass, total


@triton.jit
def _attend_item(
    item: tl.tensor,
    first_parts: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAUSAL: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tuple:
    """The rows of the tile are the item's tokens times the query heads of group `program_id(0)`.

    Returns each row's place among the results, whether it is in use, the log2 of its mass, and its result.
    """
    RATIO: tl.constexpr = HEADS // GROUPS
    token = tl.arange(0, BLOCK_M) // RATIO
    head = tl.program_id(0) * RATIO + tl.arange(0, BLOCK_M) % RATIO
    channel = tl.arange(0, DIM_BLOCK)[None, :]
    row, count, request_slot = (
        tl.load(item + FIRST_TOKEN) + token,
        tl.load(item + TOKEN_COUNT),
        tl.load(item + REQUEST_SLOT),
    )
    start, end, gap = tl.multiple_of(tl.load(item + START), PAGE_SIZE), tl.load(item + END), tl.load(item + GAP)
    keys = cache if ROTATED else cache + tl.program_id(0) * _page_width(1, DIM, 0)
    pages = page_table + request_slot.to(tl.int64) * max_pages
    opening = look_up(pages, start, end, BLOCK_N)
    result_row = row if first_parts is None else tl.load(first_parts + row, token < count, 0) + tl.load(item + PART)
    if WAIT and not CAUSAL and DIM % 8 == 0 and not ROTATED:  # memory is idle while the queries are made
        slot = start + tl.arange(0, 128) * PAGE_SIZE
        wanted = (slot < end) & (tl.arange(0, 128) < PREFETCH_PAGES)
        page = tl.load(pages + slot // PAGE_SIZE, wanted, 0).to(tl.int64)
        size = tl.where(wanted, 2 * PAGE_SIZE * DIM * cache.dtype.element_ty.primitive_bitwidth // 8, 0)
        prefetch(keys + page * _page_width(GROUPS, DIM, 0), size, WAIT)
    wait_for_inputs(WAIT)
    start_next(WAIT)
    places = queries + (row * HEADS + head)[:, None] * (DIM + ROTATED)
    query = (tl.load(places + channel, (token < count)[:, None] & (channel < DIM), 0.0, cache_modifier=".cg"),)  # type: tl.tuple
    if ROTATED:
        extra = tl.arange(0, max(triton.next_power_of_2(ROTATED), 16))[None, :]
        query += (
            tl.load(places + DIM + extra, (token < count)[:, None] & (extra < ROTATED), 0.0, cache_modifier=".cg"),
        )
    state = (
        tl.full((BLOCK_M,), float("-inf"), tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, DIM_BLOCK), tl.float32),
    )
    if CAUSAL:
        plain = tl.minimum(gap, end - count) // BLOCK_N * BLOCK_N
        state = _accumulate(
            state, query, keys, pages, opening, 0, plain, gap, None, GROUPS, DIM, ROTATED, BLOCK_N, False
        )
        start, opening = plain, look_up(pages, plain, end, BLOCK_N)
    visible = end - count + token if CAUSAL else None
    state = _accumulate(
        state, query, keys, pages, opening, start, end, gap, visible, GROUPS, DIM, ROTATED, BLOCK_N, True
    )
    highest, mass, total = state
    return result_row * HEADS + head, token < count, highest + tl.log2(mass), total * (1 / mass)[:, None]


@triton.jit
def attend(
    out: tl.tensor,
    lses: tl.tensor,
    first_parts: tl.tensor,
    items: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without `first_parts` this is causal prefill, and `out` is the result. With it, these are partial results."""
    channel = tl.arange(0, DIM_BLOCK)[None, :]
    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        place, used, lse, result = _attend_item(
            items + (index + 1) * ITEM_WIDTH, first_parts, queries, cache, page_table, max_pages,
            HEADS, GROUPS, DIM, ROTATED, DIM_BLOCK, BLOCK_M, BLOCK_N, first_parts is None, PDL,
        )  # fmt: skip
        if first_parts is not None:
            tl.store(lses + place, lse, used)
        tl.store(out + place[:, None] * DIM + channel, result, used[:, None] & (channel < DIM))
    if tl.program_id(0) + tl.program_id(1) == 0:  # in case there was no item
        wait_for_inputs(PDL)


@triton.jit
def _first_rows(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Rows 0 to COUNT of a matrix, as [1, COUNT, columns]."""
    stacked = tl.reshape(tile, (tile.shape[0] // COUNT, COUNT, tile.shape[1]))
    return tl.sum(tl.where(tl.arange(0, stacked.shape[0])[:, None, None] == 0, stacked, 0.0), 0, keep_dims=True)


@triton.jit
def attend_and_merge(
    out: tl.tensor,
    parts: tl.tensor,
    lses: tl.tensor,
    first_parts: tl.tensor,
    items: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RATIO_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each item is the last part of a row. It runs beside `attend`, which starts it only once the queries are there,
    and waits for that kernel just to merge the row's other parts."""
    RATIO: tl.constexpr = HEADS // GROUPS
    index = tl.program_id(1)
    start_next(PDL)
    if index >= tl.load(items):
        if index == 0:  # a rank with no work
            wait_for_inputs(PDL)
        return
    item = items + (index + 1) * ITEM_WIDTH
    row = tl.load(item + FIRST_TOKEN)
    first, count = tl.load(first_parts + row), tl.load(item + PART)
    _, _, lse, result = _attend_item(
        item, None, queries, cache, page_table, max_pages,
        HEADS, GROUPS, DIM, ROTATED, DIM_BLOCK, BLOCK_M, BLOCK_N, False, False,
    )  # fmt: skip
    highest, total = _first_rows(lse[:, None], RATIO_BLOCK), _first_rows(result, RATIO_BLOCK)
    mass = tl.full(highest.shape, 1.0, tl.float32)
    used = tl.arange(0, RATIO_BLOCK)[None, :, None] < RATIO
    head = tl.program_id(0) * RATIO + tl.arange(0, RATIO_BLOCK)[None, :, None]
    channel = tl.arange(0, DIM_BLOCK)[None, None, :]
    if count > 0 or index == 0:
        wait_for_inputs(PDL)
    for done in tl.range(0, count, PART_BLOCK, num_stages=1):
        part = done + tl.arange(0, PART_BLOCK)[:, None, None]
        inside = (part < count) & used
        part_lse = tl.load(lses + (first + part) * HEADS + head, inside, float("-inf"))
        values = tl.load(parts + ((first + part) * HEADS + head) * DIM + channel, inside & (channel < DIM), 0.0)
        new_highest = tl.maximum(highest, tl.max(part_lse, 0, keep_dims=True))
        weights, decay = tl.exp2(part_lse - new_highest), tl.exp2(highest - new_highest)
        mass = mass * decay + tl.sum(weights, 0, keep_dims=True)
        total = total * decay + tl.sum(values * weights, 0, keep_dims=True)
        highest = new_highest
    tl.store(out + (row * HEADS + head) * DIM + channel, total / mass, used & (channel < DIM))
