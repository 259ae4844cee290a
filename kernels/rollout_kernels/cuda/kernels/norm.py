"""The residual stream and its RMS norm."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.fp8 import store_quantised
from rollout_kernels.cuda.kernels.gemm import projected
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs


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
    out_rows: tl.tensor,
    HIDDEN: tl.constexpr,
    HIDDEN_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PARTS_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `out_rows`, each row goes to that row of `normed`, or nowhere if it is negative."""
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
    out_row = tl.program_id(0) if out_rows is None else tl.load(out_rows + tl.program_id(0))
    tl.store(normed + out_row * HIDDEN + column, values, inside & (out_row >= 0))
    if unrounded is not None:
        tl.store(unrounded + places, values, inside)
    if quantised is not None:
        store_quantised(quantised, scales, scale_stride, values.to(normed.dtype.element_ty), HIDDEN)
