"""The weight copy: transpose, cast and check in one pass."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.overlap import wait_for_inputs

# A piece is: source address, target address, rows, columns, and the source's row and column strides.
PIECE_WIDTH = tl.constexpr(6)
TILES_PER_JOB = tl.constexpr(16)


@triton.jit
def copy_pieces(
    failed: tl.tensor,
    pieces: tl.tensor,
    jobs: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    VERIFY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job is a piece and its first tile. CONTIGUOUS is the source's unit-stride axis, if all is aligned."""
    wait_for_inputs(PDL)
    index, first = tl.load(jobs + 2 * tl.program_id(0)), tl.load(jobs + 2 * tl.program_id(0) + 1)
    piece = pieces + index * PIECE_WIDTH
    source = tl.load(piece).to(tl.pointer_type(SOURCE))
    target = tl.load(piece + 1).to(tl.pointer_type(TARGET))
    rows, columns = tl.load(piece + 2).to(tl.int32), tl.load(piece + 3).to(tl.int32)
    row_stride, column_stride = tl.load(piece + 4), tl.load(piece + 5)
    if CONTIGUOUS is not None:
        source, target, columns = tl.multiple_of(source, 16), tl.multiple_of(target, 16), columns // 8 * 8
        if CONTIGUOUS == "columns":
            row_stride, column_stride = row_stride // 8 * 8, 1
        else:
            row_stride, column_stride, rows = 1, column_stride // 8 * 8, rows // 8 * 8

    across = tl.cdiv(columns, BLOCK_COLUMNS)
    bad = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.int1)
    for tile in range(first, tl.minimum(first + TILES_PER_JOB, across * tl.cdiv(rows, BLOCK_ROWS))):
        row = (tile // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
        column = (tile % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
        inside = (row < rows) & (column < columns)
        values = tl.load(source + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride, inside, 0.0)
        if SOURCE != TARGET:
            values = values.to(tl.float32).to(TARGET)
        places = target + row.to(tl.int64) * columns + column
        if VERIFY:
            bad |= tl.load(places, inside, 0.0).to(tl.float32) != values.to(tl.float32)
        else:
            tl.store(places, values, inside)
            bad |= ~(tl.abs(values.to(tl.float32)) < float("inf"))
    if tl.max(bad.to(tl.int32)) > 0:
        tl.store(failed + index, 1)
