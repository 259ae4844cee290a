"""Paged attention over a list of work items, and the merge of a row's partial results."""

import triton
import triton.language as tl

from rollout_kernels import batch
from rollout_kernels.cuda.kernels.overlap import prefetch, start_next, wait_for_inputs

PAGE_SIZE = tl.constexpr(batch.PAGE_SIZE)

# An item is the fields of `Spans` and then which of its rows' partial results it makes. A list starts with its length.
ITEM_WIDTH = tl.constexpr(8)
PREFETCH_PAGES = tl.constexpr(4)


@triton.jit
def _look_up(pages: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    found = ()  # type: tl.tuple
    for index in tl.static_range(BLOCK_N // PAGE_SIZE):
        found += (tl.load(pages + first // PAGE_SIZE + index, first + index * PAGE_SIZE < end, 0),)
    return found


@triton.jit
def _accumulate(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tensor,
    pages: tl.tensor,
    upcoming: tl.tuple,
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
    offset = tl.arange(0, BLOCK_N)[:, None]
    for first in range(start, end, BLOCK_N):
        # Looked up a turn ahead, as scalars: the compiler then gives all its pipeline stages to the keys and values.
        page = tl.zeros((BLOCK_N, 1), tl.int32)
        for index in tl.static_range(BLOCK_N // PAGE_SIZE):
            page = tl.where(offset // PAGE_SIZE == index, upcoming[index], page)
        upcoming = _look_up(pages, first + BLOCK_N, end, BLOCK_N)
        places = keys + page.to(tl.int64) * (2 * KV_HEADS * PAGE_SIZE * DIM) + (offset % PAGE_SIZE * DIM + channel)
        slot = first + tl.arange(0, BLOCK_N)
        wanted = channel < DIM
        if MASKED:
            written = (slot < end) & ((slot < gap) | (slot >= gap_end))
            wanted &= written[:, None]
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
def _attend_item(
    item: tl.tensor,
    first_parts: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CAUSAL: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tuple:
    """The rows of the tile are the item's tokens times the query heads of KV head `program_id(0)`.

    Returns each row's place among the results, whether it is in use, the log2 of its mass, and its result.
    """
    RATIO: tl.constexpr = HEADS // KV_HEADS
    token = tl.arange(0, BLOCK_M) // RATIO
    head = tl.program_id(0) * RATIO + tl.arange(0, BLOCK_M) % RATIO
    channel = tl.arange(0, DIM_BLOCK)[None, :]
    row, count, seat = tl.load(item) + token, tl.load(item + 1), tl.load(item + 2)
    start, end, gap = tl.multiple_of(tl.load(item + 3), PAGE_SIZE), tl.load(item + 4), tl.load(item + 5)
    keys, pages = cache + tl.program_id(0) * (2 * PAGE_SIZE * DIM), page_table + seat.to(tl.int64) * max_pages
    opening = _look_up(pages, start, end, BLOCK_N)
    result_row = row if first_parts is None else tl.load(first_parts + row, token < count, 0) + tl.load(item + 6)
    if WAIT and not CAUSAL and DIM % 8 == 0:  # memory is idle while the queries are made
        slot = start + tl.arange(0, 128) * PAGE_SIZE
        wanted = (slot < end) & (tl.arange(0, 128) < PREFETCH_PAGES)
        page = tl.load(pages + slot // PAGE_SIZE, wanted, 0).to(tl.int64)
        size = tl.where(wanted, 2 * PAGE_SIZE * DIM * cache.dtype.element_ty.primitive_bitwidth // 8, 0)
        prefetch(keys + page * (2 * KV_HEADS * PAGE_SIZE * DIM), size, WAIT)
    wait_for_inputs(WAIT)
    start_next(WAIT)
    places = queries + (row * HEADS + head)[:, None] * DIM + channel
    query = tl.load(places, (token < count)[:, None] & (channel < DIM), 0.0, cache_modifier=".cg")
    state = (
        tl.full((BLOCK_M,), float("-inf"), tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, DIM_BLOCK), tl.float32),
    )
    if CAUSAL:
        plain = tl.minimum(gap, end - count) // BLOCK_N * BLOCK_N
        state = _accumulate(state, query, keys, pages, opening, 0, plain, gap, None, KV_HEADS, DIM, BLOCK_N, False)
        opening = _look_up(pages, plain, end, BLOCK_N)
        state = _accumulate(
            state, query, keys, pages, opening, plain, end, gap, end - count + token, KV_HEADS, DIM, BLOCK_N, True
        )
    else:
        state = _accumulate(state, query, keys, pages, opening, start, end, gap, None, KV_HEADS, DIM, BLOCK_N, True)
    highest, mass, total = state
    return result_row * HEADS + head, token < count, highest + tl.log2(mass), total * (1 / mass)[:, None]


@triton.jit
def attend(
    out: tl.tensor,
    log_masses: tl.tensor,
    first_parts: tl.tensor,
    items: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without `first_parts` this is causal prefill, and `out` is the result. With it, these are partial results."""
    channel = tl.arange(0, DIM_BLOCK)[None, :]
    for index in range(tl.program_id(1), tl.load(items), tl.num_programs(1)):
        place, used, log_mass, result = _attend_item(
            items + (index + 1) * ITEM_WIDTH, first_parts, queries, cache, page_table, max_pages,
            HEADS, KV_HEADS, DIM, DIM_BLOCK, BLOCK_M, BLOCK_N, first_parts is None, PDL,
        )  # fmt: skip
        if first_parts is not None:
            tl.store(log_masses + place, log_mass, used)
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
    log_masses: tl.tensor,
    first_parts: tl.tensor,
    items: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    max_pages: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RATIO_BLOCK: tl.constexpr,
    PART_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Item i is the last part of row i. It runs beside `attend`, which starts it only once the queries are there,
    and waits for that kernel just to merge the row's other parts."""
    RATIO: tl.constexpr = HEADS // KV_HEADS
    row = tl.program_id(1)
    start_next(PDL)
    if row >= tl.load(items):
        if row == 0:  # a rank with no work
            wait_for_inputs(PDL)
        return
    item = items + (row + 1) * ITEM_WIDTH
    first, count = tl.load(first_parts + row), tl.load(item + 6)
    _, _, log_mass, result = _attend_item(
        item, None, queries, cache, page_table, max_pages,
        HEADS, KV_HEADS, DIM, DIM_BLOCK, BLOCK_M, BLOCK_N, False, False,
    )  # fmt: skip
    highest, total = _first_rows(log_mass[:, None], RATIO_BLOCK), _first_rows(result, RATIO_BLOCK)
    mass = tl.full(highest.shape, 1.0, tl.float32)
    used = tl.arange(0, RATIO_BLOCK)[None, :, None] < RATIO
    head = tl.program_id(0) * RATIO + tl.arange(0, RATIO_BLOCK)[None, :, None]
    channel = tl.arange(0, DIM_BLOCK)[None, None, :]
    if count > 0 or row == 0:
        wait_for_inputs(PDL)
    for done in tl.range(0, count, PART_BLOCK, num_stages=1):
        part = done + tl.arange(0, PART_BLOCK)[:, None, None]
        inside = (part < count) & used
        log_mass_of_part = tl.load(log_masses + (first + part) * HEADS + head, inside, float("-inf"))
        values = tl.load(parts + ((first + part) * HEADS + head) * DIM + channel, inside & (channel < DIM), 0.0)
        new_highest = tl.maximum(highest, tl.max(log_mass_of_part, 0, keep_dims=True))
        weights, decay = tl.exp2(log_mass_of_part - new_highest), tl.exp2(highest - new_highest)
        mass = mass * decay + tl.sum(weights, 0, keep_dims=True)
        total = total * decay + tl.sum(values * weights, 0, keep_dims=True)
        highest = new_highest
    tl.store(out + (row * HEADS + head) * DIM + channel, total / mass, used & (channel < DIM))
