"""Rounding to FP8, with a float32 scale for each block."""

import triton
import triton.language as tl

from rollout_kernels import model
from rollout_kernels.cuda.kernels.overlap import start_next, wait_for_inputs

FP8_BLOCK = tl.constexpr(model.FP8_BLOCK)


@triton.jit
def scale_for(highest: tl.tensor) -> tl.tensor:
    """Takes a block's highest magnitude to FP8's, 448. The floor keeps a block of zeros finite."""
    return tl.maximum(highest, 1e-10) * (1 / 448)


@triton.jit
def quantise_rows(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row is a block."""
    tile = tile.to(tl.float32)
    scales = scale_for(tl.max(tl.abs(tile), 1))
    return (tile * (1 / scales)[:, None]).to(tl.float8e4nv), scales


@triton.jit
def store_quantised(
    out: tl.tensor, scales: tl.tensor, values: tl.tensor, first_block: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Into row `program_id(0)`, from that block on. Values past the row's end are zeros."""
    row, block = tl.program_id(0).to(tl.int64), first_block + tl.arange(0, values.shape[0] // FP8_BLOCK)
    column = block[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    rounded, block_scales = quantise_rows(tl.reshape(values, column.shape))
    tl.store(out + row * WIDTH + column, rounded, column < WIDTH)
    tl.store(scales + row * tl.cdiv(WIDTH, FP8_BLOCK) + block, block_scales, block * FP8_BLOCK < WIDTH)


@triton.jit
def quantise(
    out: tl.tensor, scales: tl.tensor, inputs: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    values = tl.load(inputs + tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH, 0.0)
    store_quantised(out, scales, values, tl.program_id(1) * (BLOCK // FP8_BLOCK), WIDTH)
