"""The start of a forward pass."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs


@triton.jit
def embed(
    residual: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    table: tl.tensor,
    frequencies: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    ROTARY_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    PADDING_IDX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Also works out, once for all layers, each token's cosines and sines and whether its sequence is running."""
    row = tl.program_id(0)
    wait_for_inputs(PDL)
    start_next(PDL)  # only now, so that later kernels can read what `prepare` wrote before they wait
    token = tl.load(token_ids + row)
    tl.store(live + row, (token >= 0).to(tl.int32))
    column = tl.arange(0, HIDDEN_BLOCK)
    values = tl.load(
        table + token.to(tl.int64) * HIDDEN + column, (column < HIDDEN) & (token >= 0) & (token != PADDING_IDX), 0.0
    )
    tl.store(residual + row * HIDDEN + column, values.to(tl.float32) * SCALE, column < HIDDEN)

    pair = tl.arange(0, HALF_BLOCK)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0)
    tl.store(angles + row * 2 * HALF + pair, tl.cos(angle) * ROTARY_SCALE, pair < HALF)
    tl.store(angles + (row * 2 + 1) * HALF + pair, tl.sin(angle) * ROTARY_SCALE, pair < HALF)
