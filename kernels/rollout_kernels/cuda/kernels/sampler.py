"""From float32 logits to a token and both of its logprobs. `batch.Sampling` defines the result."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.cutoff import BLOCK, TILE_ROWS, bisect, find_cutoff, likely_window, load_blocks
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs
from rollout_kernels.interface import batch

FINISHED = tl.constexpr(batch.FINISHED)
BROKEN = tl.constexpr(batch.BROKEN)
BEYOND_LIMIT = tl.constexpr(batch.BEYOND_LIMIT)
PADDING_PROBABILITY = tl.constexpr(batch.PADDING_PROBABILITY)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3e38)


@triton.jit
def _scale(temperature: tl.tensor) -> tl.tensor:
    """Turns a difference of logits into a base-2 exponent."""
    return LOG2_E / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _add_mass(top: tl.tensor, mass: tl.tensor, logits: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(logits))
    return new_top, mass * tl.exp2((top - new_top) * scale) + tl.sum(tl.exp2((logits - new_top) * scale))


@triton.jit
def remove_banned(
    banned: tl.tensor,
    logits: tl.tensor,
    id_lists: tl.tensor,
    temperature: tl.tensor,
    ban_start: tl.tensor,
    ban_end: tl.tensor,
    VOCAB: tl.constexpr,
    LIMIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sets banned logits to -inf. Their highest and their mass, with the padding rows', still count in `logprobs`.

    The third result is the highest of the padding rows alone.
    """
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    start_next(PDL)
    scale, start, end = _scale(tl.load(temperature + row)), tl.load(ban_start + row), tl.load(ban_end + row)
    wait_for_inputs(PDL)
    top, mass = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    for first in range(LIMIT, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        top, mass = _add_mass(top, mass, tl.load(logits + token, token < VOCAB, float("-inf")), scale)
    tl.store(banned + 3 * row + 2, top)
    for first in range(start, end, BLOCK):
        entry = first + tl.arange(0, BLOCK)
        places = logits + tl.load(id_lists + entry, entry < end, 0)
        top, mass = _add_mass(top, mass, tl.load(places, entry < end, float("-inf")), scale)
        tl.store(places, float("-inf"), entry < end)
    tl.store(banned + 3 * row, top)
    tl.store(banned + 3 * row + 1, mass)


@triton.jit
def summarise_blocks(
    tops: tl.tensor,
    masses: tl.tensor,
    logits: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each block's highest logit, and its mass relative to that. BLOCKS is the stride of both results."""
    row = tl.program_id(1)
    block = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    start_next(PDL)
    scale = _scale(tl.load(temperature + row))
    wait_for_inputs(PDL)
    values = load_blocks(logits + row.to(tl.int64) * VOCAB, block, LIMIT)
    top = tl.maximum(tl.max(values, 1), LOWEST)
    tl.store(tops + row * BLOCKS + block, top)
    tl.store(masses + row * BLOCKS + block, tl.sum(tl.exp2((values - top[:, None]) * scale), 1))


@triton.jit
def _kept_masses(
    logits: tl.tensor,
    kept: tl.tensor,
    tops: tl.tensor,
    cutoff: tl.tensor,
    scale: tl.tensor,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Each block's mass at or above the cutoff."""
    top = tl.max(tops)
    for first in range(0, tl.cdiv(LIMIT, BLOCK), TILE_ROWS):
        blocks = first + tl.arange(0, TILE_ROWS)
        values = load_blocks(logits, blocks, LIMIT)
        tl.store(kept + blocks, tl.sum(tl.where(values >= cutoff, tl.exp2((values - top) * scale), 0.0), 1))
    tl.debug_barrier()
    return tl.load(kept + tl.arange(0, tops.shape[0]), tops >= cutoff, 0.0)


@triton.jit
def _pick(masses: tl.tensor, draw: tl.tensor) -> tl.tensor:
    """The first entry whose running mass exceeds that share. Rounding can never choose an entry with no mass."""
    index = tl.arange(0, masses.shape[0])
    last = tl.max(tl.where(masses > 0, index, 0))
    return tl.min(tl.where((tl.cumsum(masses) > draw * tl.sum(masses)) & (masses > 0), index, last))


@triton.jit
def draw(
    results: tl.tensor,
    last_tokens: tl.tensor,
    logits: tl.tensor,
    block_tops: tl.tensor,
    block_masses: tl.tensor,
    gathered: tl.tensor,
    banned: tl.tensor,
    id_lists: tl.tensor,
    live: tl.tensor,
    request_slots: tl.tensor,
    result_rows: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    block_draws: tl.tensor,
    token_draws: tl.tensor,
    top_ks: tl.tensor,
    stop_starts: tl.tensor,
    stop_ends: tl.tensor,
    VOCAB: tl.constexpr,
    LIMIT: tl.constexpr,
    LIMIT_IS_GUESS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes a row's token, logprob and sampling logprob, as three words, straight to host memory."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    gathered, block_masses = gathered + row * TILE_ROWS * BLOCK, block_masses + row * BLOCKS
    result, last_token = results + 3 * tl.load(result_rows + row), last_tokens + tl.load(request_slots + row)
    temperature, top_p, top_k = tl.load(temperatures + row), tl.load(top_ps + row), tl.load(top_ks + row)
    min_p, block_draw, token_draw = tl.load(min_ps + row), tl.load(block_draws + row), tl.load(token_draws + row)
    stop_start, stop_end = tl.load(stop_starts + row), tl.load(stop_ends + row)
    scale = _scale(temperature)
    wait_for_inputs(PDL)
    if tl.load(live + row) == 0:
        tl.store(result, FINISHED)
        return

    block = tl.arange(0, BLOCKS)
    tops = tl.load(block_tops + row * BLOCKS + block, block * BLOCK < LIMIT, float("-inf"))
    top = tl.max(tops)
    masses = tl.load(block_masses + block, block * BLOCK < LIMIT, 0.0) * tl.exp2((tops - top) * scale)
    banned_top, banned_mass = tl.load(banned + 3 * row), tl.load(banned + 3 * row + 1)
    head_top = tl.maximum(top, banned_top)
    head_mass = tl.sum(masses) * tl.exp2((top - head_top) * scale)
    head_mass += banned_mass * tl.exp2((banned_top - head_top) * scale)
    broken = not (head_mass < float("inf")) or top <= LOWEST
    padding_mass = tl.exp2((tl.load(banned + 3 * row + 2) - head_top) * scale) if LIMIT_IS_GUESS else 0.0
    if broken or padding_mass > PADDING_PROBABILITY * head_mass:
        tl.store(result, tl.where(broken, BROKEN, BEYOND_LIMIT))
        tl.store(last_token, FINISHED)
        return

    cutoff = top - 126 / scale  # anything lower has no mass in float32
    if temperature == 0:
        cutoff, masses, block_draw, token_draw = top, (tops == top).to(tl.float32), 0.0, 0.0
    else:
        if top_k > 0 and top_k < LIMIT:
            # A level that top_k blocks reach has few more logits than that above it.
            cutoff = bisect(tops[None, :], 1.0, cutoff, top, top_k, 0.1 / scale)
            cutoff = find_cutoff(logits, gathered, cutoff, top, (cutoff, top), scale, top_k, LIMIT, True)
            masses = _kept_masses(logits, block_masses, tops, cutoff, scale, LIMIT)
        if top_p < 1:
            total = tl.sum(masses)
            # All the tokens below this together hold less than top-p drops.
            cutoff = tl.maximum(cutoff, top + (tl.log2((1 - top_p) * total / LIMIT) - 1e-3) / scale)
            window = likely_window(logits, cutoff, top, scale, (1 - top_p) * total, LIMIT)
            cutoff = find_cutoff(logits, gathered, cutoff, top, window, scale, top_p * total, LIMIT, False)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, top + tl.log2(min_p) / scale)
        if top_p < 1 or min_p > 0:
            masses = _kept_masses(logits, block_masses, tops, cutoff, scale, LIMIT)

    chosen = _pick(masses, block_draw) * BLOCK
    token = chosen + tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < LIMIT, float("-inf"))
    chosen += _pick(tl.where(values >= cutoff, tl.exp2((values - tl.max(values)) * scale), 0.0), token_draw)
    logit = tl.sum(tl.where(token == chosen, values, 0.0))
    logprob = tl.minimum((logit - head_top) * scale - tl.log2(head_mass), 0.0) / LOG2_E
    sampling_logprob = tl.minimum((logit - top) * scale - tl.log2(tl.sum(masses)), 0.0) / LOG2_E
    tl.store(result, chosen)
    tl.store(result + 1, logprob.to(tl.int32, bitcast=True))
    tl.store(result + 2, tl.where(temperature == 0, 0.0, sampling_logprob).to(tl.int32, bitcast=True))

    following = chosen
    for first in range(stop_start, stop_end, BLOCK):
        entry = first + tl.arange(0, BLOCK)
        following = tl.min(tl.where(tl.load(id_lists + entry, entry < stop_end, -1) == chosen, FINISHED, following))
    tl.store(last_token, following)
