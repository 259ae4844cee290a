"""Products with few rows, whose time is that of reading the weights."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.overlap import prefetch, start_next, wait_for_inputs


@triton.jit
def skinny_product(
    out: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    upcoming: tl.tensor,
    upcoming_share: tl.tensor,
    own_bytes: tl.tensor,
    trigger: tl.tensor,
    rows: tl.tensor,
    width_units: tl.tensor,
    depth_units: tl.tensor,
    split_tiles: tl.tensor,
    WIDTH_UNIT: tl.constexpr,
    DEPTH_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[split] = inputs @ weight.T over that split's `split_tiles` tiles of depth; if GATED, silu(gate) * up.

    Sizes come in units that show their alignment, so one compiled kernel serves every layer of that alignment.
    The weights are the left operand, because the tensor cores want 64 rows there and take as few as 16 on the right.
    """
    width, depth = width_units * WIDTH_UNIT, depth_units * DEPTH_UNIT
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split = tl.program_id(2)
    weight_row = tl.minimum(n // 2, width - 1) + n % 2 * width if GATED else tl.minimum(n, width - 1)
    first = split * split_tiles * BLOCK_K
    k = first + tl.arange(0, BLOCK_K)
    weights = weight + weight_row[:, None].to(tl.int64) * depth + k[None, :]
    values = inputs + m[None, :] * depth + k[:, None]

    t = tl.arange(0, THREADS)
    tn = tl.program_id(1) * BLOCK_N + t % BLOCK_N
    trow = tl.minimum(tn // 2, width - 1) + tn % 2 * width if GATED else tl.minimum(tn, width - 1)
    if own_bytes > 0:
        prefetch(
            weight + trow.to(tl.int64) * depth + first,
            tl.where((t < BLOCK_N) & (tl.program_id(0) == 0), own_bytes, 0),
            PDL,
        )
    wait_for_inputs(PDL)
    if trigger == 0:
        start_next(PDL)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for _ in range(tl.minimum(split_tiles, tl.cdiv(depth - first, BLOCK_K))):
        if DEPTH_UNIT % BLOCK_K == 0:
            w = tl.load(weights)
            x = tl.load(values, m[None, :] < rows, 0.0)
        else:
            w = tl.load(weights, k[None, :] < depth, 0.0)
            x = tl.load(values, (m[None, :] < rows) & (k[:, None] < depth), 0.0)
        total = tl.dot(w, x, total, input_precision="ieee")
        weights += BLOCK_K
        values += BLOCK_K
        k += BLOCK_K
    if trigger == 1:
        start_next(PDL)
    if upcoming_share > 0:
        program = (split * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
        prefetch(
            upcoming + (program * (THREADS // 32) + t // 32) * upcoming_share,
            tl.where(t % 32 == 0, upcoming_share, 0),
            PDL,
        )

    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
        n = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
    places = (split * rows + m[:, None]) * width + n[None, :]
    tl.store(out + places, result, (m[:, None] < rows) & (n[None, :] < width))
