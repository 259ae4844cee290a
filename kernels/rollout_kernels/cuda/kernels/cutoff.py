"""Where top-k and top-p cut a row of logits, found exactly and without a sort."""

import triton
import triton.language as tl

from rollout_kernels.interface import sequence_table

BLOCK = tl.constexpr(sequence_table.SAMPLING_BLOCK)
TILE_ROWS = tl.constexpr(16)  # this many blocks of logits fit in a program's registers
CLOSE = tl.constexpr(1e-7)  # logits are tied if they, and their base-2 exponents too, differ by less


@triton.jit
def load_blocks(logits: tl.tensor, blocks: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    token = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.load(logits + token, token < vocab, float("-inf"))


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Above `low`, even when no float lies between the two."""
    middle = low + (high - low) / 2
    return tl.where(middle > low, middle, high)


@triton.jit
def bisect(
    values: tl.tensor, masses: tl.tensor, low: tl.tensor, high: tl.tensor, target: tl.tensor, tolerance: tl.tensor
) -> tl.tensor:
    """The highest level from `low` to `high` at or above which the values have `target` mass, or else `low`."""
    while high - low > tolerance:
        middle = _middle(low, high)
        enough = tl.sum(tl.where(values >= middle, masses, 0.0)) >= target
        low, high = tl.where(enough, middle, low), tl.where(enough, high, tl.where(middle < high, middle, low))
    return low


@triton.jit
def likely_window(
    logits: tl.tensor, low: tl.tensor, top: tl.tensor, scale: tl.tensor, dropped: tl.tensor, vocab: tl.tensor
) -> tl.tuple:
    """Levels between which the mass from the bottom up probably reaches `dropped`, going by a sample of blocks.

    If the sample shows few logits above `low`, the window is all of them.
    """
    stride = vocab // (TILE_ROWS * BLOCK)
    bottom, ceiling = low, top
    if stride > 0:
        values = load_blocks(logits, tl.arange(0, TILE_ROWS) * stride, vocab)
        if tl.sum((values >= low).to(tl.int32)) * stride > 4 * BLOCK:
            masses = tl.exp2((values - top) * scale)
            total, share = tl.sum(masses), dropped * (TILE_ROWS * BLOCK / vocab)
            bottom = bisect(values, masses, low, top, total - 0.93 * share, 0.02 / scale)
            ceiling = bisect(values, masses, bottom, top, total - 1.07 * share, 0.02 / scale) + 0.02 / scale
    return bottom, tl.minimum(ceiling, top)


@triton.jit
def find_cutoff(
    logits: tl.tensor,
    gathered: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    window: tl.tuple,
    scale: tl.tensor,
    target: tl.tensor,
    vocab: tl.tensor,
    COUNTING: tl.constexpr,
) -> tl.tensor:
    """As `bisect`, over a whole row. If COUNTING, every logit has a mass of 1.

    A pass over the row weighs all from a window's bottom up, and gathers what is in the window, a column to each
    thread. If that fits a tile and holds the cutoff, the rest happens in registers. Otherwise the range shrinks.
    """
    high, close = top, CLOSE / tl.maximum(scale, 1.0)
    bottom, ceiling = window
    column = tl.arange(0, BLOCK)
    while high - low > close:
        from_bottom = tl.zeros((BLOCK,), tl.float32)
        free = column
        for first in range(0, vocab, TILE_ROWS * BLOCK):
            blocks = ()  # type: tl.tuple  # loaded first, because a load cannot move above a store
            for index in tl.static_range(TILE_ROWS):
                token = first + index * BLOCK + column
                blocks += (tl.load(logits + token, token < vocab, float("-inf")),)
            for index in tl.static_range(TILE_ROWS):
                values = blocks[index]
                from_bottom += tl.where(values >= bottom, 1.0 if COUNTING else tl.exp2((values - top) * scale), 0.0)
                hit = (values >= bottom) & (values <= ceiling)
                tl.store(gathered + free, values, hit & (free < TILE_ROWS * BLOCK))
                free += tl.where(hit, BLOCK, 0)
        surplus = tl.sum(from_bottom) - target
        if surplus < 0:
            high = tl.where(bottom < high, bottom, low)
        elif tl.max(free) >= (TILE_ROWS + 1) * BLOCK:
            low = bottom
        else:
            tl.debug_barrier()
            place = tl.arange(0, TILE_ROWS)[:, None] * BLOCK + column[None, :]
            found = tl.load(gathered + place, place < free[None, :], float("-inf"))
            masses = (place < free[None, :]).to(tl.float32) if COUNTING else tl.exp2((found - top) * scale)
            missing = tl.sum(masses) - surplus
            low = bisect(found, masses, bottom, ceiling, missing, close) if missing > 0 else ceiling
            high = low if missing > 0 else high
        tl.debug_barrier()
        bottom, ceiling = _middle(low, high), high
    return low
