"""`attention`'s two kernels for a latent of 512 channels on Hopper, in Gluon, Triton's dialect with explicit layouts.

The results of 64 heads fill two warp groups' registers. Left to itself Triton has both groups compute every score,
and loads a tile only after it has used the last. The interpreter cannot run Gluon, so only a GPU tests this.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from rollout_kernels.cuda.kernels.attention import (
    END,
    FIRST_TOKEN,
    GAP,
    ITEM_WIDTH,
    PART,
    REQUEST_SLOT,
    START,
    TOKEN_COUNT,
    is_written,
    look_up,
    slot_places,
    softmax_step,
)
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs

# Triton 3.6 has only the second names, and 3.9 only the first.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

TILE = gl.constexpr(64)  # rows, and slots
LOADS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
RESULTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _rows(item: gl.tensor, HEADS: gl.constexpr, GROUPS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Each of the tile's rows as a row of the batch and a head, and whether it is in use."""
    RATIO: gl.constexpr = HEADS // GROUPS
    index = gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))
    return (
        gl.load(item + FIRST_TOKEN) + index // RATIO,
        gl.program_id(0) * RATIO + index % RATIO,
        index // RATIO < gl.load(item + TOKEN_COUNT),
    )


@gluon.jit
def _fetch(latents: gl.tensor, rotated: gl.tensor, starts: gl.tensor, wanted: gl.tensor) -> None:
    """Starts to fill both buffers. Rows that are not wanted become zeros."""
    ACROSS: gl.constexpr = gl.SliceLayout(0, LOADS)
    starts, wanted = starts[:, None], wanted[:, None]
    async_load(latents, starts + gl.arange(0, latents.shape[1], ACROSS)[None, :], wanted)
    starts += latents.shape[1]
    async_load(rotated, starts + gl.arange(0, rotated.shape[1], ACROSS)[None, :], wanted)
    async_copy.commit_group()


@gluon.jit
def _attend_item(
    item: gl.tensor,
    queries: gl.tensor,
    cache: gl.tensor,
    page_table: gl.tensor,
    max_pages: gl.tensor,
    HEADS: gl.constexpr,
    GROUPS: gl.constexpr,
    DIM: gl.constexpr,
    ROTATED: gl.constexpr,
    CAUSAL: gl.constexpr,
) -> gl.tuple:
    """Each row's highest exponent, its mass, and its sum of weighted values."""
    TYPE: gl.constexpr = cache.dtype.element_ty
    query = gl.allocate_shared_memory(TYPE, [TILE, DIM], SHARED)
    rotated_query = gl.allocate_shared_memory(TYPE, [TILE, ROTATED], SHARED)
    latents = gl.allocate_shared_memory(TYPE, [2, TILE, DIM], SHARED)
    rotated = gl.allocate_shared_memory(TYPE, [2, TILE, ROTATED], SHARED)
    chances = gl.allocate_shared_memory(TYPE, [TILE, TILE], SHARED)

    start, end, gap = gl.load(item + START), gl.load(item + END), gl.load(item + GAP)
    pages = page_table + gl.load(item + REQUEST_SLOT).to(gl.int64) * max_pages
    offset = gl.arange(0, TILE, gl.SliceLayout(1, LOADS))
    row, head, used = _rows(item, HEADS, GROUPS, LOADS)
    _fetch(query, rotated_query, queries + (row * HEADS + head) * (DIM + ROTATED), used)
    places = slot_places(look_up(pages, start, end, TILE), offset, GROUPS, DIM, ROTATED)
    _fetch(latents.index(0), rotated.index(0), cache + places, is_written(start + offset, end, gap))
    upcoming = look_up(pages, start + TILE, end, TILE)

    last_visible = (
        _rows(item, HEADS, GROUPS, SCORES)[0] + end - gl.load(item + FIRST_TOKEN) - gl.load(item + TOKEN_COUNT)
    )
    highest = gl.full([TILE], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    masses, total = gl.zeros([TILE, TILE], gl.float32, SCORES), gl.zeros([TILE, DIM], gl.float32, RESULTS)
    for first in range(start, end, TILE):
        now = (first - start) // TILE % 2
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        scores = gl.zeros_like(masses)
        scores = hopper.warpgroup_mma(query, latents.index(now).permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = hopper.warpgroup_mma(rotated_query, rotated.index(now).permute((1, 0)), scores, is_async=True)
        places = slot_places(upcoming, offset, GROUPS, DIM, ROTATED)
        _fetch(
            latents.index(1 - now), rotated.index(1 - now), cache + places, is_written(first + TILE + offset, end, gap)
        )
        upcoming = look_up(pages, first + 2 * TILE, end, TILE)

        slot = first + gl.arange(0, TILE, gl.SliceLayout(0, SCORES))
        visible = is_written(slot, end, gap)[None, :]
        if CAUSAL:
            visible &= slot[None, :] <= last_visible[:, None]
        scores = gl.where(visible, hopper.warpgroup_mma_wait(0, [scores]), float("-inf"))
        highest, weights, decay = softmax_step(highest, scores, DIM)
        masses = masses * decay[:, None] + weights
        chances.store(weights.to(TYPE))
        total *= _for_results(decay)[:, None]
        hopper.fence_async_shared()
        barrier()
        total = hopper.warpgroup_mma(chances, latents.index(now), total)
    async_copy.wait_group(0)
    barrier()
    latents._keep_alive()  # or the compiler would reuse them while the last fetch is under way
    rotated._keep_alive()
    query._keep_alive()
    rotated_query._keep_alive()
    return _for_results(highest), _for_results(gl.sum(masses, 1)), total


@gluon.jit
def _for_results(by_row: gl.tensor) -> gl.tensor:
    return gl.convert_layout(by_row, gl.SliceLayout(1, RESULTS), assert_trivial=True)


@gluon.jit
def _store(out: gl.tensor, place: gl.tensor, used: gl.tensor, values: gl.tensor) -> None:
    LAYOUT: gl.constexpr = LOADS if out.dtype.element_ty.primitive_bitwidth == 16 else RESULTS  # whole sectors
    place, used = (
        gl.convert_layout(place, gl.SliceLayout(1, LAYOUT)),
        gl.convert_layout(used, gl.SliceLayout(1, LAYOUT)),
    )
    places = out + place[:, None] * values.shape[1] + gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(places, gl.convert_layout(values.to(out.dtype.element_ty), LAYOUT), used[:, None])


@gluon.jit
def attend(
    out: gl.tensor,
    lses: gl.tensor,
    first_parts: gl.tensor,
    items: gl.tensor,
    queries: gl.tensor,
    cache: gl.tensor,
    page_table: gl.tensor,
    max_pages: gl.tensor,
    HEADS: gl.constexpr,
    GROUPS: gl.constexpr,
    DIM: gl.constexpr,
    ROTATED: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    start_next(PDL)
    for index in range(gl.program_id(1), gl.load(items), gl.num_programs(1)):
        item = items + (index + 1) * ITEM_WIDTH
        highest, mass, total = _attend_item(
            item, queries, cache, page_table, max_pages, HEADS, GROUPS, DIM, ROTATED, first_parts is None
        )
        row, head, used = _rows(item, HEADS, GROUPS, RESULTS)
        if first_parts is not None:
            row = gl.load(first_parts + row, used, 0) + gl.load(item + PART)
            gl.store(lses + row * HEADS + head, highest + gl.log2(mass), used)
        _store(out, row * HEADS + head, used, total * (1 / mass)[:, None])


@gluon.jit
def attend_and_merge(
    out: gl.tensor,
    parts: gl.tensor,
    lses: gl.tensor,
    first_parts: gl.tensor,
    items: gl.tensor,
    queries: gl.tensor,
    cache: gl.tensor,
    page_table: gl.tensor,
    max_pages: gl.tensor,
    HEADS: gl.constexpr,
    GROUPS: gl.constexpr,
    DIM: gl.constexpr,
    ROTATED: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    start_next(PDL)
    if gl.program_id(1) < gl.load(items):
        item = items + (gl.program_id(1) + 1) * ITEM_WIDTH
        highest, mass, total = _attend_item(
            item, queries, cache, page_table, max_pages, HEADS, GROUPS, DIM, ROTATED, False
        )
        row, head, used = _rows(item, HEADS, GROUPS, RESULTS)
        first, count = gl.load(first_parts + gl.load(item + FIRST_TOKEN)), gl.load(item + PART)
        if count > 0:
            wait_for_inputs(PDL)
        for part in range(first, first + count):
            lse = gl.load(lses + part * HEADS + head, used, float("-inf"))
            new_highest = gl.maximum(highest, lse)
            weight, decay = gl.exp2(lse - new_highest), gl.exp2(highest - new_highest)
            places = (
                parts + (part * HEADS + head)[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, RESULTS))[None, :]
            )
            total = total * decay[:, None] + gl.load(places, used[:, None], 0.0) * weight[:, None]
            highest, mass = new_highest, mass * decay + weight
        _store(out, row * HEADS + head, used, total * (1 / mass)[:, None])
    if gl.program_id(1) == 0:
        wait_for_inputs(PDL)
