"""From float32 logits to a token and both of its logprobs. `interface/sequence_table.py` defines the result.

Each kernel takes rows of logits, which are the step's outputs from `first` on. The vocabulary comes in units that show
its alignment, so one compiled kernel serves many models.
"""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.cutoff import BLOCK, TILE_ROWS, bisect, find_cutoff, likely_window, load_blocks
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs
from rollout_kernels.cuda.kernels.sequence_table import FINISHED, OUTPUT_COUNT, field, output_sequence
from rollout_kernels.interface import sequence_table

BROKEN, BEYOND_LIMIT = tl.constexpr(sequence_table.BROKEN), tl.constexpr(sequence_table.BEYOND_LIMIT)
PADDING_PROBABILITY = tl.constexpr(sequence_table.PADDING_PROBABILITY)
GOLDEN_GAMMA, FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, (sequence_table.GOLDEN_GAMMA, *sequence_table.MIXERS))
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3e38)


@triton.jit
def _scale(sequence: tl.tensor) -> tl.tensor:
    """Turns a difference of logits into a base-2 exponent."""
    temperature = tl.load(field(sequence, "temperature"))
    return LOG2_E / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _remove(top: tl.tensor, mass: tl.tensor, places: tl.tensor, used: tl.tensor, scale: tl.tensor) -> tl.tuple:
    logits = tl.load(places, used, float("-inf"))
    new_top = tl.maximum(top, tl.max(logits))
    tl.store(places, float("-inf"), used)
    return new_top, mass * tl.exp2((top - new_top) * scale) + tl.sum(tl.exp2((logits - new_top) * scale))


@triton.jit
def remove_banned(
    banned: tl.tensor,
    id_lists: tl.tensor,
    limit: tl.tensor,
    limit_is_guess: tl.tensor,
    logits: tl.tensor,
    header: tl.tensor,
    output_slots: tl.tensor,
    sequences: tl.tensor,
    first: tl.tensor,
    vocab_units: tl.tensor,
    VOCAB_UNIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sets banned logits, and those from `limit` up, to -inf. Their highest and their mass still count in `logprobs`.

    The third result is the highest of those from a guessed limit up.
    """
    row, vocab = tl.program_id(0), vocab_units * VOCAB_UNIT
    start_next(PDL)
    wait_for_inputs(PDL)
    if first + row >= tl.load(header + OUTPUT_COUNT):
        return
    logits, sequence = logits + row.to(tl.int64) * vocab, output_sequence(sequences, output_slots, first + row)
    scale, too_short = _scale(sequence), tl.load(field(sequence, "length")) < tl.load(field(sequence, "min_length"))
    end = tl.where(too_short, tl.load(field(sequence, "stop_end")), tl.load(field(sequence, "stop_start")))
    top, mass = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32)
    for done in range(limit, vocab, BLOCK):
        token = done + tl.arange(0, BLOCK)
        top, mass = _remove(top, mass, logits + token, token < vocab, scale)
    tl.store(banned + 3 * row + 2, tl.where(limit_is_guess != 0, top, float("-inf")))
    for done in range(tl.load(field(sequence, "ban_start")), end, BLOCK):
        entry = done + tl.arange(0, BLOCK)
        top, mass = _remove(top, mass, logits + tl.load(id_lists + entry, entry < end, 0), entry < end, scale)
    tl.store(banned + 3 * row, top)
    tl.store(banned + 3 * row + 1, mass)


@triton.jit
def summarise_blocks(
    tops: tl.tensor,
    masses: tl.tensor,
    logits: tl.tensor,
    header: tl.tensor,
    output_slots: tl.tensor,
    sequences: tl.tensor,
    first: tl.tensor,
    vocab_units: tl.tensor,
    VOCAB_UNIT: tl.constexpr,
    BLOCKS: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each block's highest logit, and its mass relative to that. BLOCKS is the stride of both results."""
    row, vocab = tl.program_id(1), vocab_units * VOCAB_UNIT
    block = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    start_next(PDL)
    used = first + row < tl.load(header + OUTPUT_COUNT)
    wait_for_inputs(PDL)
    values = load_blocks(logits + row.to(tl.int64) * vocab, block, vocab)  # first, so that the next loads overlap it
    scale = _scale(output_sequence(sequences, output_slots, tl.where(used, first + row, 0)))
    top = tl.maximum(tl.max(values, 1), LOWEST)
    tl.store(tops + row * BLOCKS + block, top)
    tl.store(masses + row * BLOCKS + block, tl.sum(tl.exp2((values - top[:, None]) * scale), 1))


@triton.jit
def _kept_masses(
    logits: tl.tensor, kept: tl.tensor, tops: tl.tensor, cutoff: tl.tensor, scale: tl.tensor, vocab: tl.tensor
) -> tl.tensor:
    """Each block's mass at or above the cutoff."""
    top = tl.max(tops)
    for first in range(0, tl.cdiv(vocab, BLOCK), TILE_ROWS):
        blocks = first + tl.arange(0, TILE_ROWS)
        values = load_blocks(logits, blocks, vocab)
        tl.store(kept + blocks, tl.sum(tl.where(values >= cutoff, tl.exp2((values - top) * scale), 0.0), 1))
    tl.debug_barrier()
    return tl.load(kept + tl.arange(0, tops.shape[0]), tops >= cutoff, 0.0)


@triton.jit
def _split_mix(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = seed + counter.to(tl.int64).to(tl.uint64) * GOLDEN_GAMMA
    bits = (bits ^ bits >> 30) * FIRST_MIXER
    bits = (bits ^ bits >> 27) * SECOND_MIXER
    return bits ^ bits >> 31


@triton.jit
def _pick(masses: tl.tensor, seed: tl.tensor, ids: tl.tensor, greedy: tl.tensor) -> tl.tensor:
    """The entry with the highest mass / `sequence_table.noise`. If greedy, the first with the highest mass."""
    uniform = tl.minimum(((_split_mix(seed, ids) >> 1).to(tl.int64).to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))  # 1 - uniform would lose its bits
    noise = tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))
    return tl.argmax(tl.where(greedy, masses, masses / noise), 0)


@triton.jit
def draw(
    drawn: tl.tensor,
    block_tops: tl.tensor,
    block_masses: tl.tensor,
    gathered: tl.tensor,
    banned: tl.tensor,
    logits: tl.tensor,
    header: tl.tensor,
    output_slots: tl.tensor,
    sequences: tl.tensor,
    first: tl.tensor,
    vocab_units: tl.tensor,
    VOCAB_UNIT: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes an output's token, logprob and sampling logprob, as three words of four."""
    row, vocab = tl.program_id(0), vocab_units * VOCAB_UNIT
    logits, result = logits + row.to(tl.int64) * vocab, drawn + 4 * (first + row)
    gathered, block_masses = gathered + row * TILE_ROWS * BLOCK, block_masses + row * BLOCKS
    used = first + row < tl.load(header + OUTPUT_COUNT)
    sequence = output_sequence(sequences, output_slots, tl.where(used, first + row, 0))
    greedy, scale = tl.load(field(sequence, "temperature")) == 0, _scale(sequence)
    top_k, top_p = tl.load(field(sequence, "top_k")), tl.load(field(sequence, "top_p"))
    min_p, running = tl.load(field(sequence, "min_p")), tl.load(field(sequence, "last_token")) != FINISHED
    seed = _split_mix(tl.load(field(sequence, "key")), tl.load(field(sequence, "length")))
    wait_for_inputs(PDL)
    start_next(PDL)
    if not (used and running):
        tl.store(result, FINISHED)
        return

    block = tl.arange(0, BLOCKS)
    tops = tl.load(block_tops + row * BLOCKS + block, block * BLOCK < vocab, float("-inf"))
    top = tl.max(tops)
    masses = tl.load(block_masses + block, block * BLOCK < vocab, 0.0) * tl.exp2((tops - top) * scale)
    banned_top, banned_mass = tl.load(banned + 3 * row), tl.load(banned + 3 * row + 1)
    head_top = tl.maximum(top, banned_top)
    head_mass = tl.sum(masses) * tl.exp2((top - head_top) * scale)
    head_mass += banned_mass * tl.exp2((banned_top - head_top) * scale)
    broken = not (head_mass < float("inf")) or top <= LOWEST
    if broken or tl.exp2((tl.load(banned + 3 * row + 2) - head_top) * scale) > PADDING_PROBABILITY * head_mass:
        tl.store(result, tl.where(broken, BROKEN, BEYOND_LIMIT))
        return

    cutoff = top - 126 / scale  # anything lower has no mass in float32
    if greedy:
        cutoff, masses = top, (tops == top).to(tl.float32)
    else:
        if top_k > 0 and top_k < vocab:
            # A level that top_k blocks reach has few more logits than that above it.
            cutoff = bisect(tops[None, :], 1.0, cutoff, top, top_k, 0.1 / scale)
            cutoff = find_cutoff(logits, gathered, cutoff, top, (cutoff, top), scale, top_k, vocab, True)
            masses = _kept_masses(logits, block_masses, tops, cutoff, scale, vocab)
        if top_p < 1:
            total = tl.sum(masses)
            # All the tokens below this together hold less than top-p drops.
            cutoff = tl.maximum(cutoff, top + (tl.log2((1 - top_p) * total / vocab) - 1e-3) / scale)
            window = likely_window(logits, cutoff, top, scale, (1 - top_p) * total, vocab)
            cutoff = find_cutoff(logits, gathered, cutoff, top, window, scale, top_p * total, vocab, False)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, top + tl.log2(min_p) / scale)
        if top_p < 1 or min_p > 0:
            masses = _kept_masses(logits, block_masses, tops, cutoff, scale, vocab)

    chosen = _pick(masses, seed, -1 - block, greedy) * BLOCK
    token = chosen + tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < vocab, float("-inf"))
    chosen += _pick(tl.where(values >= cutoff, tl.exp2((values - tl.max(values)) * scale), 0.0), seed, token, greedy)
    logit = tl.sum(tl.where(token == chosen, values, 0.0))
    logprob = tl.minimum((logit - head_top) * scale - tl.log2(head_mass), 0.0) / LOG2_E
    sampling_logprob = tl.minimum((logit - top) * scale - tl.log2(tl.sum(masses)), 0.0) / LOG2_E
    tl.store(result, chosen)
    tl.store(result + 1, logprob.to(tl.int32, bitcast=True))
    tl.store(result + 2, tl.where(greedy, 0.0, sampling_logprob).to(tl.int32, bitcast=True))
