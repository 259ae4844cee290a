"""Matrix products: the tile loop, and the 16-bit product with few rows, whose time is that of reading its weights."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.overlap import prefetch, start_next_if, wait_for_inputs


@triton.jit
def weight_rows(n: tl.tensor, width: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Gates and ups alternate in a tile. Rows past the end repeat the last, which spares the loads a mask."""
    return (tl.minimum(n // 2, width - 1) + n % 2 * width if GATED else tl.minimum(n, width - 1)).to(tl.int64)


@triton.jit
def multiply_tiles(
    weights: tl.tensor,
    inputs: tl.tensor,
    used: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BLOCK_K: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    START_NEXT: tl.constexpr,
) -> tl.tensor:
    """[weight rows, input rows], given where each row starts, over the depth from `first` to `end`.

    The weights are the left operand, because the tensor cores want 64 rows there and take as few as 16 on the right.
    """
    k = tl.arange(0, BLOCK_K)
    left, right = weights[:, None] + first + k[None, :], inputs[None, :] + first + k[:, None]
    total = tl.zeros((weights.shape[0], inputs.shape[0]), tl.float32)
    for done in range(first, end, BLOCK_K):
        start_next_if(done + 2 * BLOCK_K >= end, START_NEXT)  # the last loads are under way
        if WHOLE_TILES:
            w, x = tl.load(left), tl.load(right, used[None, :], 0.0)
        else:
            inside = done + k < end
            w, x = tl.load(left, inside[None, :], 0.0), tl.load(right, used[None, :] & inside[:, None], 0.0)
        total = tl.dot(w, x, total, input_precision="ieee")
        left += BLOCK_K
        right += BLOCK_K
    return total


@triton.jit
def store_tile(out: tl.tensor, used: tl.tensor, total: tl.tensor, width: tl.tensor, GATED: tl.constexpr) -> None:
    """Columns tile `program_id(0)` of the rows that start at `out`. If GATED, silu(gate) * up."""
    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (result.shape[0], result.shape[1] // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    n = tl.program_id(0) * result.shape[1] + tl.arange(0, result.shape[1])
    tl.store(out[:, None] + n[None, :], result, used[:, None] & (n[None, :] < width))


@triton.jit
def skinny_product(
    out: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    width_units: tl.tensor,
    depth_units: tl.tensor,
    split_tiles: tl.tensor,
    bytes_before: tl.tensor,
    bytes_after: tl.tensor,
    WIDTH_UNIT: tl.constexpr,
    DEPTH_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[split] = inputs @ weight.T over that split's `split_tiles` tiles of depth; if GATED, silu(gate) * up.

    Sizes come in units that show their alignment, so one compiled kernel serves every layer of that alignment.

    Memory stays busy between kernels: each weight row's first `bytes_before` are fetched before the inputs are
    ready, and each warp ends by fetching `bytes_after` of what follows the weight.
    """
    width, depth = width_units * WIDTH_UNIT, depth_units * DEPTH_UNIT
    m = tl.arange(0, BLOCK_M)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    first = split * split_tiles * BLOCK_K
    end = tl.minimum(first + split_tiles * BLOCK_K, depth)

    thread = tl.arange(0, 32 * WARPS)
    PREFETCH: tl.constexpr = PDL and DEPTH_UNIT % 8 == 0
    starts = weight + weight_rows(tl.program_id(0) * BLOCK_N + thread, width, GATED) * depth + first
    size = tl.minimum(bytes_before, 2 * (end - first))
    prefetch(starts, tl.where(thread < BLOCK_N, size, 0), PREFETCH)
    wait_for_inputs(PDL)

    weights = weight + weight_rows(n, width, GATED) * depth
    total = multiply_tiles(weights, inputs + m * depth, m < rows, first, end, BLOCK_K, DEPTH_UNIT % BLOCK_K == 0, PDL)
    warp = (split * tl.num_programs(0) + tl.program_id(0)) * WARPS + thread // 32
    following = weight + (2 if GATED else 1) * width.to(tl.int64) * depth
    prefetch(following + warp * (bytes_after // 2), tl.where(thread % 32 == 0, bytes_after, 0), PREFETCH)
    store_tile(out + (split * rows + m) * width, m < rows, total, width, GATED)
