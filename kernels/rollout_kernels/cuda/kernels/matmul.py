"""16-bit products with few rows, whose time is that of reading the weights."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.overlap import prefetch, start_next_if, wait_for_inputs


@triton.jit
def _weight_rows(n: tl.tensor, width: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Gates and ups alternate in a tile. Rows past the end repeat the last, which spares the loads a mask."""
    return (tl.minimum(n // 2, width - 1) + n % 2 * width if GATED else tl.minimum(n, width - 1)).to(tl.int64)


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
    The weights are the left operand, because the tensor cores want 64 rows there and take as few as 16 on the right.

    Memory stays busy between kernels: each weight row's first `bytes_before` are fetched before the inputs are
    ready, and each warp ends by fetching `bytes_after` of what follows the weight.
    """
    width, depth = width_units * WIDTH_UNIT, depth_units * DEPTH_UNIT
    m = tl.arange(0, BLOCK_M)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    first = split * split_tiles * BLOCK_K
    tiles = tl.minimum(split_tiles, tl.cdiv(depth - first, BLOCK_K))
    k = first + tl.arange(0, BLOCK_K)
    weights = weight + _weight_rows(n, width, GATED)[:, None] * depth + k[None, :]
    values = inputs + m[None, :] * depth + k[:, None]

    thread = tl.arange(0, 32 * WARPS)
    PREFETCH: tl.constexpr = PDL and DEPTH_UNIT % 8 == 0
    starts = weight + _weight_rows(tl.program_id(0) * BLOCK_N + thread, width, GATED) * depth + first
    size = tl.minimum(bytes_before, 2 * tl.minimum(tiles * BLOCK_K, depth - first))
    prefetch(starts, tl.where(thread < BLOCK_N, size, 0), PREFETCH)
    wait_for_inputs(PDL)

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for tile in range(tiles):
        start_next_if(tile + 2 >= tiles, PDL)  # the last loads are under way
        if DEPTH_UNIT % BLOCK_K == 0:
            w = tl.load(weights)
            x = tl.load(values, m[None, :] < rows, 0.0)
        else:
            w = tl.load(weights, k[None, :] < depth, 0.0)
            x = tl.load(values, (m[None, :] < rows) & (k[:, None] < depth), 0.0)
        total = tl.dot(w, x, total)
        weights += BLOCK_K
        values += BLOCK_K
        k += BLOCK_K
    warp = (split * tl.num_programs(0) + tl.program_id(0)) * WARPS + thread // 32
    following = weight + (2 if GATED else 1) * width.to(tl.int64) * depth
    prefetch(following + warp * (bytes_after // 2), tl.where(thread % 32 == 0, bytes_after, 0), PREFETCH)

    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
        n = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    places = (split * rows + m[:, None]) * width + n[None, :]
    tl.store(out + places, result, (m[:, None] < rows) & (n[None, :] < width))
