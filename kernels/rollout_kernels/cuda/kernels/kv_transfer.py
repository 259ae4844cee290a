"""What one engine needs in order to hand pages to another: a hash of its weights, and pages packed side by side."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.pdl import wait_for_inputs


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """One to one, on uint32."""
    bits *= 0x7FEB352D
    bits ^= bits >> 15
    bits *= 0x2C1B3C6D
    return bits ^ (bits >> 16)


@triton.jit
def hash_pieces(hashes: tl.tensor, pieces: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    """A piece is an address and a size in bytes. Each lane chains every BLOCK-th word, from a start of its own."""
    wait_for_inputs(PDL)
    piece = pieces + 2 * tl.program_id(0)
    words = tl.multiple_of(tl.load(piece).to(tl.pointer_type(tl.int32)), 16)
    size = tl.load(piece + 1).to(tl.int32)
    lanes = tl.arange(0, BLOCK)
    state = _mix((lanes + 1).to(tl.uint32))
    whole = size // (4 * BLOCK)
    for block in range(whole):
        state = _mix(state ^ tl.load(words + block * BLOCK + lanes).to(tl.uint32, bitcast=True))
    # What follows the last byte is garbage, even within its word.
    left = size - 4 * (whole * BLOCK + lanes)
    last = tl.load(words + whole * BLOCK + lanes, left > 0, 0)
    last = last << (8 * tl.minimum(tl.maximum(4 - left, 0), 3))
    state = _mix(state ^ last.to(tl.uint32, bitcast=True))
    tl.store(hashes + tl.program_id(0), tl.sum(state.to(tl.int64)))


@triton.jit
def move_pages(
    packed: tl.tensor,
    layer: tl.tensor,
    pages: tl.tensor,
    PAGE_WORDS: tl.constexpr,
    PACK: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    word = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = word < PAGE_WORDS
    in_pack = packed + tl.program_id(0) * PAGE_WORDS + word
    in_cache = layer + tl.load(pages + tl.program_id(0)).to(tl.int64) * PAGE_WORDS + word
    if PACK:
        tl.store(in_pack, tl.load(in_cache, inside), inside)
    else:
        tl.store(in_cache, tl.load(in_pack, inside), inside)
