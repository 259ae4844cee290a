"""Head norms and RoPE, and the write to the KV cache."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.gemm import projected
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs
from rollout_kernels.interface import sequence_table

PAGE_SIZE = tl.constexpr(sequence_table.PAGE_SIZE)


@triton.jit
def rotate_and_cache(
    queries: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    cache_slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    SPLITS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A page of one layer is [KV head, key or value, token, channel]."""
    DIM: tl.constexpr = 2 * HALF
    row = tl.program_id(0)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    pair = tl.arange(0, HALF_BLOCK)[None, :]
    left = 2 * pair if INTERLEAVED else pair
    right = left + (1 if INTERLEAVED else HALF)
    inside = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    start_next(PDL)
    slot = tl.load(cache_slots + row)
    if query_gain is not None:
        gain = tl.where(is_query, query_gain, key_gain)
        left_gain = tl.load(gain + left, inside, 0.0).to(tl.float32)
        right_gain = tl.load(gain + right, inside, 0.0).to(tl.float32)

    wait_for_inputs(PDL)
    running = tl.load(live + row) != 0
    cos = tl.load(angles + row * DIM + pair, pair < HALF, 0.0)
    sin = tl.load(angles + row * DIM + HALF + pair, pair < HALF, 0.0)
    a = projected(parts, bias, head * DIM + left, inside, tl.num_programs(0), (HEADS + 2 * KV_HEADS) * DIM, SPLITS)
    b = projected(parts, bias, head * DIM + right, inside, tl.num_programs(0), (HEADS + 2 * KV_HEADS) * DIM, SPLITS)
    x, y = a, b
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + EPS)
        x, y = a * scale * left_gain, b * scale * right_gain
    a, b = tl.where(is_value, a, x * cos - y * sin), tl.where(is_value, b, y * cos + x * sin)

    query = queries + (row * HEADS + head) * DIM
    tl.store(query + left, a * QUERY_SCALE, inside & is_query)
    tl.store(query + right, b * QUERY_SCALE, inside & is_query)
    kv = tl.where(is_value, 2 * (head - HEADS - KV_HEADS) + 1, 2 * (head - HEADS))
    cached = cache + (((slot // PAGE_SIZE).to(tl.int64) * 2 * KV_HEADS + kv) * PAGE_SIZE + slot % PAGE_SIZE) * DIM
    tl.store(cached + left, a, inside & (head >= HEADS) & running)
    tl.store(cached + right, b, inside & (head >= HEADS) & running)
