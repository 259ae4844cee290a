"""The vision tower between its GEMMs, and what images change in the decoder."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.attention import softmax_step
from rollout_kernels.cuda.kernels.gemm import projected
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs


@triton.jit
def copy_rows(
    out: tl.tensor,
    inputs: tl.tensor,
    targets: tl.tensor,
    sources: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[targets[i]] = inputs[sources[i]], with a cast. A list that is None counts from 0."""
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    target = row if targets is None else tl.load(targets + row)
    source = row if sources is None else tl.load(sources + row)
    values = tl.load(inputs + source.to(tl.int64) * WIDTH + column, column < WIDTH)
    tl.store(out + target.to(tl.int64) * WIDTH + column, values, column < WIDTH)


@triton.jit
def mark_tokens(
    angles: tl.tensor,
    text_live: tl.tensor,
    image_live: tl.tensor,
    live: tl.tensor,
    frequencies: tl.tensor,
    tokens: tl.tensor,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    SPATIAL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Redoes `embed`'s angles, and splits its running rows. A token is its time, height, width and modality."""
    row = tl.program_id(0)
    pair = tl.arange(0, HALF_BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    position = tl.load(tokens + 4 * row + tl.where(pair < SPATIAL, 1 + pair % 2, 0))
    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0)
    tl.store(angles + row * 2 * HALF + pair, tl.cos(angle), pair < HALF)
    tl.store(angles + (row * 2 + 1) * HALF + pair, tl.sin(angle), pair < HALF)
    running, is_image = tl.load(live + row), tl.load(tokens + 4 * row + 3)
    tl.store(text_live + row, running * (1 - is_image))
    tl.store(image_live + row, running * is_image)


@triton.jit
def add_and_layer_norm(
    normed: tl.tensor,
    stream: tl.tensor,
    pending: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`pending` is the bias of the last GEMM that was added to the stream."""
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + column
    start_next(PDL)
    wait_for_inputs(PDL)
    values = projected(stream, pending, column, inside, 0, WIDTH, 1)
    if pending is not None:
        tl.store(stream + places, values, inside)
    values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS) * tl.load(gain + column, inside, 0.0).to(tl.float32)
    tl.store(normed + places, values + tl.load(bias + column, inside, 0.0).to(tl.float32), inside)


@triton.jit
def gelu(
    rows: tl.tensor, bias: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, QUICK: tl.constexpr, PDL: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    values = projected(rows, bias, column, column < WIDTH, 0, WIDTH, 1)
    values *= tl.sigmoid(1.702 * values) if QUICK else 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    tl.store(rows + tl.program_id(0).to(tl.int64) * WIDTH + column, values, column < WIDTH)


@triton.jit
def rotate_patches(
    qkv: tl.tensor,
    bias: tl.tensor,
    angles: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In place. `program_id(1)` is 0 for the queries, 1 for the keys, and 2 for the values, which only get a bias."""
    WIDTH: tl.constexpr = 3 * HEADS * 2 * HALF
    row = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    left, inside = (tl.program_id(1) * HEADS + head) * (2 * HALF) + pair, (head < HEADS) & (pair < HALF)
    start_next(PDL)
    wait_for_inputs(PDL)
    angle = tl.load(angles + row * HALF + pair, (pair < HALF) & (tl.program_id(1) < 2), 0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    a, b = projected(qkv, bias, left, inside, 0, WIDTH, 1), projected(qkv, bias, left + HALF, inside, 0, WIDTH, 1)
    tl.debug_barrier()  # threads that hold the same element must all have read it
    tl.store(qkv + row * WIDTH + left, a * cos - b * sin, inside)
    tl.store(qkv + row * WIDTH + left + HALF, b * cos + a * sin, inside)


@triton.jit
def attend_in_frames(
    out: tl.tensor,
    qkv: tl.tensor,
    items: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An item is a tile's first patch, and its frame's first and end. A head is read in two parts, so that one of 80
    channels costs 64 + 16 and not 128."""
    WIDTH: tl.constexpr = HEADS * DIM
    item, head = items + 3 * tl.program_id(0), qkv + tl.program_id(1) * DIM
    row, start, end = tl.load(item) + tl.arange(0, BLOCK_M)[:, None], tl.load(item + 1), tl.load(item + 2)
    front, back = tl.arange(0, FRONT)[None, :], FRONT + tl.arange(0, BACK)[None, :]
    start_next(PDL)
    wait_for_inputs(PDL)
    queries = head + row.to(tl.int64) * (3 * WIDTH)
    query_front = tl.load(queries + front, (row < end) & (front < DIM), 0.0)
    query_back = tl.load(queries + back, (row < end) & (back < DIM), 0.0)
    highest, mass = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    total_front, total_back = tl.zeros((BLOCK_M, FRONT), tl.float32), tl.zeros((BLOCK_M, BACK), tl.float32)
    for first in range(start, end, BLOCK_N):
        patch = first + tl.arange(0, BLOCK_N)
        keys = head + patch[:, None].to(tl.int64) * (3 * WIDTH) + WIDTH
        in_front, in_back = (patch[:, None] < end) & (front < DIM), (patch[:, None] < end) & (back < DIM)
        scores = tl.dot(query_front, tl.trans(tl.load(keys + front, in_front, 0.0)), input_precision="ieee")
        scores = tl.dot(query_back, tl.trans(tl.load(keys + back, in_back, 0.0)), scores, input_precision="ieee")
        highest, weights, decay = softmax_step(highest, tl.where(patch[None, :] < end, scores, float("-inf")), DIM)
        mass, rounded = mass * decay + tl.sum(weights, 1), weights.to(qkv.dtype.element_ty)
        value_front = tl.load(keys + WIDTH + front, in_front, 0.0)
        value_back = tl.load(keys + WIDTH + back, in_back, 0.0)
        total_front = tl.dot(rounded, value_front, total_front * decay[:, None], input_precision="ieee")
        total_back = tl.dot(rounded, value_back, total_back * decay[:, None], input_precision="ieee")
    results = out + row.to(tl.int64) * WIDTH + tl.program_id(1) * DIM
    tl.store(results + front, total_front / mass[:, None], (row < end) & (front < DIM))
    tl.store(results + back, total_back / mass[:, None], (row < end) & (back < DIM))
