"""The sequence table on the device: writing it, deriving a step's inputs from it, and adding the step's tokens."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.attention import END, ITEM_WIDTH, PAGE_SIZE
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs
from rollout_kernels.interface import batch, sequence_table

FINISHED, PREVIOUS_TOKEN = tl.constexpr(sequence_table.FINISHED), tl.constexpr(batch.PREVIOUS_TOKEN)
SEQUENCE_WORDS = tl.constexpr(sequence_table.SEQUENCE_WORDS)
# As constants, so that Triton's cache sees a change of layout.
_FIELDS = sequence_table.SEQUENCE.names or ()
_WORDS = tl.constexpr({name: sequence_table.word_of(name) for name in _FIELDS})
_TYPES = tl.constexpr({name: sequence_table.SEQUENCE[name].name for name in _FIELDS})

# A step's upload starts with these words. A row is the next four: the last is its place among the outputs, or -1.
ROW_COUNT, OUTPUT_COUNT, FIRST_RESULT, HEADER_WORDS = map(tl.constexpr, (0, 1, 2, 4))
REQUEST_SLOT, FIRST_TOKEN, QUERY_LEN, OUTPUT, ROW_WORDS = map(tl.constexpr, range(5))


@triton.constexpr_function
def _word(name: str) -> int:
    return _WORDS.value[name]


@triton.constexpr_function
def _type(name: str) -> tl.dtype:
    return tl.pointer_type(getattr(tl, _TYPES.value[name]))


@triton.jit
def field(sequence: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """The address of that field of a SEQUENCE record."""
    return (sequence + _word(NAME)).to(_type(NAME))


@triton.jit
def output_sequence(sequences: tl.tensor, output_slots: tl.tensor, output: tl.tensor) -> tl.tensor:
    return sequences + tl.load(output_slots + output) * SEQUENCE_WORDS


@triton.jit
def scatter(target: tl.tensor, pairs: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    """target[index] = value, for `count` indices followed by as many values."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    tl.store(target + tl.load(pairs + i, i < count), tl.load(pairs + count + i, i < count), i < count)


@triton.jit
def prepare(
    token_ids: tl.tensor,
    positions: tl.tensor,
    cache_slots: tl.tensor,
    output_slots: tl.tensor,
    last_items: tl.tensor,
    item_indices: tl.tensor,
    header: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    page_table: tl.tensor,
    max_pages: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's tokens go on from its sequence's length. Each gets its position, its slot and its attention's end."""
    wait_for_inputs(PDL)
    start_next(PDL)
    if tl.program_id(0) < tl.load(header + ROW_COUNT):
        row = rows + tl.program_id(0) * ROW_WORDS
        request_slot, first, count = tl.load(row + REQUEST_SLOT), tl.load(row + FIRST_TOKEN), tl.load(row + QUERY_LEN)
        sequence, output = sequences + request_slot * SEQUENCE_WORDS, tl.load(row + OUTPUT)
        length, prefix_len = tl.load(field(sequence, "length")), tl.load(field(sequence, "prefix_len"))
        offset, last_token = tl.load(field(sequence, "position_offset")), tl.load(field(sequence, "last_token"))
        tl.store(token_ids + first, last_token, tl.load(token_ids + first) == PREVIOUS_TOKEN)
        tl.store(output_slots + output, request_slot, output >= 0)
        pages = page_table + request_slot.to(tl.int64) * max_pages
        for done in range(0, count, BLOCK):
            within = done + tl.arange(0, BLOCK)
            token, index, used = first + within, length + within, within < count
            slot = index + tl.where(index >= prefix_len, tl.cdiv(prefix_len, PAGE_SIZE) * PAGE_SIZE - prefix_len, 0)
            tl.store(positions + token, index + offset, used)
            tl.store(cache_slots + token, tl.load(pages + slot // PAGE_SIZE, used) * PAGE_SIZE + slot % PAGE_SIZE, used)
            if last_items is not None:
                tl.store(last_items + (tl.load(item_indices + token, used) + 1) * ITEM_WIDTH + END, slot + 1, used)
        tl.debug_barrier()  # every thread has read the length
        tl.store(field(sequence, "length"), length + count)


@triton.jit
def commit(
    results: tl.tensor,
    drawn: tl.tensor,
    header: tl.tensor,
    output_slots: tl.tensor,
    sequences: tl.tensor,
    id_lists: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each sequence keeps its new token, unless that stops it. The three words that were drawn go to host memory."""
    output, word = tl.program_id(0), tl.arange(0, 4)
    wait_for_inputs(PDL)
    if output < tl.load(header + OUTPUT_COUNT):
        sequence, token = output_sequence(sequences, output_slots, output), tl.load(drawn + 4 * output)
        tl.store(results + 4 * (tl.load(header + FIRST_RESULT) + output) + word, tl.load(drawn + 4 * output + word))
        following, end = tl.maximum(token, FINISHED), tl.load(field(sequence, "stop_end"))
        for first in range(tl.load(field(sequence, "stop_start")), end, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            following = tl.min(tl.where(tl.load(id_lists + entry, entry < end, -1) == token, FINISHED, following))
        tl.store(field(sequence, "last_token"), following)
