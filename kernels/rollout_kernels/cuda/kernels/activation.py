"""The MLP's activation, where the GEMM does not apply it."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.fp8 import store_quantised
from rollout_kernels.cuda.kernels.gemm import projected
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs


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
