"""Rounding to FP8, with a float32 scale for each block."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs
from rollout_kernels.interface import layers

FP8_BLOCK = tl.constexpr(layers.FP8_BLOCK)


@triton.jit
def scale_for(highest: tl.tensor) -> tl.tensor:
    """Takes a block's highest magnitude to FP8's, 448. The floor keeps a block of zeros finite."""
    return tl.maximum(highest, 1e-10) * (1 / 448)


@triton.jit
def first_scales(scales: tl.tensor, stride: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A row's scales lie `stride` apart: together, or as cuBLAS wants them, with each block's together."""
    return scales + row * tl.where(stride == 1, tl.cdiv(width, FP8_BLOCK), 1)


@triton.jit
def store_quantised(
    out: tl.tensor, scales: tl.tensor, stride: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Part `program_id(1)` of row `program_id(0)`. Values past the row's end are zeros."""
    BLOCKS: tl.constexpr = values.shape[0] // FP8_BLOCK
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    column = block[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    values = tl.reshape(values, column.shape).to(tl.float32)
    block_scales = scale_for(tl.max(tl.abs(values), 1))
    tl.store(out + row * WIDTH + column, (values * (1 / block_scales)[:, None]).to(tl.float8e4nv), column < WIDTH)
    tl.store(first_scales(scales, stride, row, WIDTH) + block * stride, block_scales, block * FP8_BLOCK < WIDTH)


@triton.jit
def quantise(
    out: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    inputs: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    values = tl.load(inputs + tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH, 0.0)
    store_quantised(out, scales, stride, values, WIDTH)
