"""GEMMs: the tile loops, and the GEMM that is used with few rows and with FP8."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.fp8 import FP8_BLOCK, first_scales
from rollout_kernels.cuda.kernels.pdl import prefetch, start_next, start_next_if, wait_for_inputs


@triton.jit
def weight_rows(n: tl.tensor, width: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Gates and ups alternate in a tile. Rows past the end repeat the last, which spares the loads a mask."""
    return (tl.minimum(n // 2, width - 1) + n % 2 * width if GATED else tl.minimum(n, width - 1)).to(tl.int64)


@triton.jit
def _load_rows(starts: tl.tensor, used: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Either mask may be None."""
    if used is None:
        tile = tl.load(starts) if inside is None else tl.load(starts, inside[None, :], 0.0)
    else:
        tile = tl.load(starts, used[:, None] if inside is None else used[:, None] & inside[None, :], 0.0)
    return tile


@triton.jit
def multiply_tiles(
    weight: tl.tensor,
    weight_scales: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    scale_stride: tl.tensor,
    first_row: tl.tensor,
    tile: tl.tensor,
    m: tl.tensor,
    used: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    SCALE_ROWS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    START_NEXT: tl.constexpr,
) -> tl.tensor:
    """Input rows `m` times that tile of the matrix at the weight's `first_row`, over the depth from `first` to `end`.

    The weights are the left operand, because the tensor cores want 64 rows there and take as few as 16 on the right.
    Many FP8 inputs go left, where a thread has few rows to scale.
    """
    k, n = tl.arange(0, BLOCK_K), first_row + weight_rows(tile * BLOCK_N + tl.arange(0, BLOCK_N), width, GATED)
    ws, xs = weight + n[:, None] * depth + first + k[None, :], inputs + m[:, None] * depth + first + k[None, :]
    INPUTS_LEFT: tl.constexpr = SCALE_ROWS >= BLOCK_N and m.shape[0] >= 64
    total = tl.zeros((m.shape[0], BLOCK_N) if INPUTS_LEFT else (BLOCK_N, m.shape[0]), tl.float32)
    if SCALE_ROWS:
        blocks = tl.cdiv(depth, FP8_BLOCK)
        if INPUTS_LEFT:  # the tile's gates are in one block, and its ups in another
            n = first_row + weight_rows(tile * BLOCK_N, width, GATED)
        w_places = (weight_scales + n // SCALE_ROWS * blocks, weight_scales + (n + width) // SCALE_ROWS * blocks)
        x_places = first_scales(input_scales, scale_stride, m, depth)
        upcoming = _load_scales(w_places, x_places, scale_stride, used, first, end, GATED and INPUTS_LEFT)
    for done in range(first, end, BLOCK_K):
        start_next_if(done + 2 * BLOCK_K >= end, START_NEXT)  # the last loads are under way
        inside = None if WHOLE_TILES else done + k < end
        w, x = _load_rows(ws, None, inside), _load_rows(xs, used, inside)
        if SCALE_ROWS:
            w_scale, up_scale, x_scale = upcoming  # loaded a turn ahead, as the compiler pipelines only the tiles
            upcoming = _load_scales(w_places, x_places, scale_stride, used, done + BLOCK_K, end, GATED and INPUTS_LEFT)
            if INPUTS_LEFT:
                w_scale = tl.where(tl.arange(0, BLOCK_N) % 2 == 0, w_scale, up_scale)
                total += tl.dot(x, tl.trans(w)) * (x_scale[:, None] * w_scale[None, :])
            else:
                total += tl.dot(w, tl.trans(x)) * (w_scale[:, None] * x_scale[None, :])
        else:
            total = tl.dot(w, tl.trans(x), total, input_precision="ieee")
        ws += BLOCK_K
        xs += BLOCK_K
    return total if INPUTS_LEFT else tl.trans(total)


@triton.jit
def _load_scales(
    w_places: tl.tuple,
    x_places: tl.tensor,
    stride: tl.tensor,
    used: tl.tensor,
    done: tl.tensor,
    end: tl.tensor,
    BOTH: tl.constexpr,
) -> tl.tuple:
    block = tl.minimum(done, end - 1) // FP8_BLOCK
    w_scale, x_scale = tl.load(w_places[0] + block), tl.load(x_places + block * stride, used, 0.0)
    return w_scale, tl.load(w_places[1] + block) if BOTH else w_scale, x_scale


@triton.jit
def store_tile(
    out: tl.tensor,
    used: tl.tensor,
    result: tl.tensor,
    tile: tl.tensor,
    width: tl.tensor,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """That tile of the rows that start at `out`. If GATED, silu(gate) * up."""
    if GATED:
        gate, up = tl.split(tl.reshape(result, (result.shape[0], result.shape[1] // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    n = tile * result.shape[1] + tl.arange(0, result.shape[1])
    places, inside = out[:, None] + n[None, :], used[:, None] & (n[None, :] < width)
    if ADD:
        result += tl.load(places, inside, 0.0).to(tl.float32)
    tl.store(places, result, inside)


@triton.jit
def gemm(
    out: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    scale_stride: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    rows: tl.tensor,
    width_units: tl.tensor,
    depth_units: tl.tensor,
    splits: tl.tensor,
    bytes_before: tl.tensor,
    bytes_after: tl.tensor,
    WIDTH_UNIT: tl.constexpr,
    DEPTH_UNIT: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
    START_IN_LOOP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[split] = inputs @ weight.T over that split of the depth; if GATED, silu(gate) * up.

    The grid is: a few tiles of rows, which L2 holds; the weight's tiles; the splits of each further run of rows.
    Sizes come in units that show their alignment, so one compiled kernel serves every layer of that alignment.

    Memory stays busy between kernels: each weight row's first `bytes_before` are fetched before the inputs are
    ready, and each warp ends by fetching `bytes_after` of what follows the weight.
    """
    width, depth = width_units * WIDTH_UNIT, depth_units * DEPTH_UNIT
    tile, split = tl.program_id(1), tl.program_id(2) % splits
    m = (tl.program_id(2) // splits * tl.num_programs(0) + tl.program_id(0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    share = tl.cdiv(depth, BLOCK_K * splits) * BLOCK_K
    first, end = split * share, tl.minimum((split + 1) * share, depth)

    ITEM: tl.constexpr = weight.dtype.element_ty.primitive_bitwidth // 8
    PREFETCH: tl.constexpr = PDL and DEPTH_UNIT * ITEM % 16 == 0
    thread = tl.arange(0, 32 * WARPS)
    starts = weight + weight_rows(tile * BLOCK_N + thread, width, GATED) * depth + first
    prefetch(starts, tl.where(thread < BLOCK_N, tl.minimum(bytes_before, ITEM * (end - first)), 0), PREFETCH)
    wait_for_inputs(PDL)

    total = multiply_tiles(
        weight, weight_scales, inputs, input_scales, scale_stride, 0, tile, m, m < rows, width, depth, first, end,
        SCALE_ROWS, GATED, BLOCK_N, BLOCK_K, DEPTH_UNIT % BLOCK_K == 0, PDL and START_IN_LOOP,
    )  # fmt: skip
    start_next(PDL and not START_IN_LOOP)
    warp = (split * tl.num_programs(1) + tile) * WARPS + thread // 32
    following = weight + (2 if GATED else 1) * width.to(tl.int64) * depth
    prefetch(following + warp * (bytes_after // ITEM), tl.where(thread % 32 == 0, bytes_after, 0), PREFETCH)
    store_tile(out + (split * rows + m) * width, m < rows, total, tile, width, GATED, ADD)


@triton.jit
def projected(
    parts: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Row `program_id(0)` of a GEMM that is stored as SPLITS partial sums."""
    total = tl.zeros(column.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        row = split * rows + tl.program_id(0)
        total += tl.load(parts + row.to(tl.int64) * WIDTH + column, mask, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, mask, 0.0).to(tl.float32)
    return total
