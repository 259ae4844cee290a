"""What happens to each token between the products: embedding, residual and norm, rotary, gating."""

import triton
import triton.language as tl

from rollout_kernels import batch
from rollout_kernels.cuda.kernels.fp8 import store_quantised
from rollout_kernels.cuda.kernels.overlap import start_next, wait_for_inputs

PAGE_SIZE = tl.constexpr(batch.PAGE_SIZE)
PREVIOUS_TOKEN = tl.constexpr(batch.PREVIOUS_TOKEN)


@triton.jit
def scatter(target: tl.tensor, pairs: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    """target[index] = value, for `count` indices followed by as many values."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    tl.store(target + tl.load(pairs + i, i < count), tl.load(pairs + count + i, i < count), i < count)


@triton.jit
def embed(
    residual: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    table: tl.tensor,
    frequencies: tl.tensor,
    last_tokens: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    ROTARY_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    BLANK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Also works out, once for all layers, each token's cosines and sines and whether its seat is still running."""
    row = tl.program_id(0)
    wait_for_inputs(PDL)
    start_next(PDL)
    token = tl.load(token_ids + row)
    if token == PREVIOUS_TOKEN:
        token = tl.load(last_tokens + tl.load(seats + row))
    tl.store(live + row, (token >= 0).to(tl.int32))
    column = tl.arange(0, HIDDEN_BLOCK)
    values = tl.load(
        table + token.to(tl.int64) * HIDDEN + column, (column < HIDDEN) & (token >= 0) & (token != BLANK), 0.0
    )
    tl.store(residual + row * HIDDEN + column, values.to(tl.float32) * SCALE, column < HIDDEN)

    pair = tl.arange(0, HALF_BLOCK)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0)
    tl.store(angles + row * 2 * HALF + pair, tl.cos(angle) * ROTARY_SCALE, pair < HALF)
    tl.store(angles + (row * 2 + 1) * HALF + pair, tl.sin(angle) * ROTARY_SCALE, pair < HALF)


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
    """Row `program_id(0)` of a product that is stored as SPLITS partial sums."""
    total = tl.zeros(column.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        row = split * rows + tl.program_id(0)
        total += tl.load(parts + row.to(tl.int64) * WIDTH + column, mask, 0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def add_and_norm(
    normed: tl.tensor,
    unrounded: tl.tensor,
    quantised: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    residual: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PARTS_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    column = tl.arange(0, HIDDEN_BLOCK)
    inside = column < HIDDEN
    places = tl.program_id(0) * HIDDEN + column
    start_next(PDL)
    gains = tl.load(gain + column, inside, 0.0).to(tl.float32)
    wait_for_inputs(PDL)
    values = tl.load(residual + places, inside, 0.0)
    if SPLITS > 0 or bias is not None:
        values += PARTS_SCALE * projected(parts, bias, column, inside, tl.num_programs(0), HIDDEN, SPLITS)
        tl.store(residual + places, values, inside)
    values *= tl.rsqrt(tl.sum(values * values) / HIDDEN + EPS) * SCALE * gains
    tl.store(normed + places, values, inside)
    if unrounded is not None:
        tl.store(unrounded + places, values, inside)
    if quantised is not None:
        store_quantised(quantised, scales, scale_stride, values.to(normed.dtype.element_ty), HIDDEN)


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


@triton.jit
def gate(
    out: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    gates = projected(parts, bias, column, column < WIDTH, tl.num_programs(0), 2 * WIDTH, SPLITS)
    ups = projected(parts, bias, WIDTH + column, column < WIDTH, tl.num_programs(0), 2 * WIDTH, SPLITS)
    if scales is None:
        tl.store(out + tl.program_id(0) * WIDTH + column, gates * tl.sigmoid(gates) * ups, column < WIDTH)
    else:
        store_quantised(out, scales, scale_stride, gates * tl.sigmoid(gates) * ups, WIDTH)
