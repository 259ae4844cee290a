"""The weight copy: transpose, scale or add a low-rank product, cast or quantise, and check in one pass."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.fp8 import FP8_BLOCK, scale_for
from rollout_kernels.cuda.kernels.pdl import wait_for_inputs

# A piece is the target's address, the source, its two factors and the bits of their scale, and the address of the
# target's scales. An FP8 source has its scales in place of the factors, and then the piece's first row and column.
# A matrix is: address, rows, columns, row stride and column stride.
MATRIX_WIDTH = tl.constexpr(5)
PIECE_WIDTH = tl.constexpr(18)
TILES_PER_TASK = tl.constexpr(16)


@triton.jit
def _matrix(fields: tl.tensor, TYPE: tl.constexpr, CONTIGUOUS: tl.constexpr) -> tl.tuple:
    """Shows the compiler what is aligned, so that it reads 16 bytes at a time."""
    start = tl.load(fields).to(tl.pointer_type(TYPE))
    rows, columns = tl.load(fields + 1).to(tl.int32), tl.load(fields + 2).to(tl.int32)
    row_stride, column_stride = tl.load(fields + 3), tl.load(fields + 4)
    if CONTIGUOUS is not None:
        start, columns = tl.multiple_of(start, 16), columns // 8 * 8
        if CONTIGUOUS == "columns":
            row_stride, column_stride = row_stride // 8 * 8, tl.full((), 1, tl.int64)
        else:
            row_stride, column_stride, rows = tl.full((), 1, tl.int64), column_stride // 8 * 8, rows // 8 * 8
    return start, rows, columns, row_stride, column_stride


@triton.jit
def _tile(matrix: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start, rows, columns, row_stride, column_stride = matrix
    places = start + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    return tl.load(places, (row < rows) & (column < columns), 0)


@triton.jit
def _decode_fp8(byte: tl.tensor) -> tl.tensor:
    """From e4m3's bits, as GPUs before sm_89 have no such type. In float16's fields they stand for 1/256 of it."""
    bits = byte.to(tl.uint16)
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where(bits & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256)


@triton.jit
def copy_pieces(
    failed: tl.tensor,
    pieces: tl.tensor,
    tasks: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    SOURCE_SCALES: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    FACTORS: tl.constexpr,
    PRECISION: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    VERIFY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    RANK_STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A task is a piece and its first tile. CONTIGUOUS is the unit-stride axis of all its matrices, if all is aligned.

    SOURCE_SCALES and FACTORS are their types, or None. With SOURCE_SCALES the source is FP8, given as bytes. With
    SCALE_ROWS the target is FP8, and a tile is its block.
    """
    wait_for_inputs(PDL)
    index, first = tl.load(tasks + 2 * tl.program_id(0)), tl.load(tasks + 2 * tl.program_id(0) + 1)
    piece = pieces + index * PIECE_WIDTH
    target = tl.load(piece).to(tl.pointer_type(TARGET))
    if CONTIGUOUS is not None:
        target = tl.multiple_of(target, 16)
    source = _matrix(piece + 1, SOURCE, CONTIGUOUS)
    rows, columns = source[1], source[2]
    if FACTORS is not None:
        left = _matrix(piece + 1 + MATRIX_WIDTH, FACTORS, CONTIGUOUS)
        right = _matrix(piece + 1 + 2 * MATRIX_WIDTH, FACTORS, CONTIGUOUS)
        scale = tl.load(piece + PIECE_WIDTH - 2).to(tl.int32).to(tl.float32, bitcast=True)
    if SOURCE_SCALES is not None:
        source_scales = _matrix(piece + 1 + MATRIX_WIDTH, SOURCE_SCALES, None)
        first_row, first_column = tl.load(piece + 1 + 2 * MATRIX_WIDTH), tl.load(piece + 2 + 2 * MATRIX_WIDTH)
    target_scales = tl.load(piece + PIECE_WIDTH - 1).to(tl.pointer_type(tl.float32))

    across = tl.cdiv(columns, BLOCK_COLUMNS)
    bad = tl.zeros((1,) if SCALE_ROWS else (BLOCK_ROWS, BLOCK_COLUMNS), tl.int1)
    stride = 1 if FACTORS is None else across  # down a column of tiles, which all have the same right factor
    HELD: tl.constexpr = RANK_STEPS if RANK_STEPS <= 2 else 0
    held = ()  # type: tl.tuple
    for step in tl.static_range(HELD):
        strip = first % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        held += (_tile(right, (step * BLOCK_RANK + tl.arange(0, BLOCK_RANK))[:, None], strip[None, :]),)
    end = tl.minimum(first + TILES_PER_TASK * stride, across * tl.cdiv(rows, BLOCK_ROWS))
    for tile in tl.range(first, end, stride, num_stages=STAGES):
        row = (tile // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        column = (tile % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
        inside = (row < rows) & (column < columns)
        values = _tile(source, row, column)
        if FACTORS is not None:
            product = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
            for step in tl.static_range(RANK_STEPS):
                rank = step * BLOCK_RANK + tl.arange(0, BLOCK_RANK)
                rights = held[step] if HELD else _tile(right, rank[:, None], column)
                product = tl.dot(_tile(left, row, rank[None, :]), rights, product, input_precision=PRECISION)
            values = values.to(tl.float32) + scale * product
        if SOURCE_SCALES is not None:
            factors = _tile(source_scales, (first_row + row) // FP8_BLOCK, (first_column + column) // FP8_BLOCK)
            values = _decode_fp8(values) * factors.to(tl.float32)
        places = target + row.to(tl.int64) * columns + column
        if SCALE_ROWS:
            values = values.to(tl.float32)
            highest = tl.max(tl.where(values == values, tl.abs(values), float("inf")))
            bad |= tl.full((1,), highest, tl.float32) == float("inf")
            stored = tile // across * (FP8_BLOCK // SCALE_ROWS) + tl.arange(0, FP8_BLOCK // SCALE_ROWS)
            tl.store(target_scales + stored * across + tile % across, scale_for(highest), stored * SCALE_ROWS < rows)
            tl.store(places, (values * (1 / scale_for(highest))).to(TARGET), inside)
        else:
            if values.dtype != TARGET:
                values = values.to(tl.float32).to(TARGET)
            if VERIFY:
                bad |= tl.load(places, inside, 0.0).to(tl.float32) != values.to(tl.float32)
            else:
                tl.store(places, values, inside)
                bad |= ~(tl.abs(values.to(tl.float32)) < float("inf"))
    if tl.max(bad.to(tl.int32)) > 0:
        tl.store(failed + index, 1)
