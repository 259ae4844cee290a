"""The start of a step: its tables and its embedding."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs
from rollout_kernels.interface import batch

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
    request_slots: tl.tensor,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    ROTARY_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    BLANK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Also works out, once for all layers, each token's cosines and sines and whether its sequence is running."""
    row = tl.program_id(0)
    wait_for_inputs(PDL)
    start_next(PDL)
    token = tl.load(token_ids + row)
    if token == PREVIOUS_TOKEN:
        token = tl.load(last_tokens + tl.load(request_slots + row))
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
