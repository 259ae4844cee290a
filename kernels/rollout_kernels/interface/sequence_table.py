"""What a device remembers of each running sequence, and how a token is drawn from that.

A running sequence has a *request slot*: its record in the sequence table, and its row in the page table. The row lists
the pages of its *prefix*, the prompt less its last token, which its whole group shares, and then its own. *Slots* are
the token places in those pages, counted along the row. Its own tokens start on a new page, so the rest of the prefix's
last page is a *gap* that nothing writes or reads.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Count = TypeVar("Count", int, Ints)

PAGE_SIZE = 16
SAMPLING_BLOCK = 1024  # a draw picks a block of the vocabulary and then a token in it, so it reads the logits once

# Logits are divided by the temperature. Then go, in this order: banned ids and ids from `vocab_limit` up; all but the
# `top_k` likeliest (0 keeps all); all but the fewest likeliest that hold `top_p` of what is left; all less than `min_p`
# times as likely as the likeliest. Ties with the last kept token stay. Temperature 0 takes the first likeliest allowed
# token, with its logprob at temperature 1 and a sampling logprob of 0.
SAMPLING_PARAMS = {"temperature": "f4", "top_p": "f4", "min_p": "f4", "top_k": "i4"}

SEQUENCE = np.dtype(
    [
        ("key", "u8"),  # of its random numbers
        ("length", "i4"),  # its tokens that have been through the model. Each step adds its row's.
        ("last_token", "i4"),  # the one that it drew last, or FINISHED
        ("prefix_len", "i4"),
        ("position_offset", "i4"),  # from a token's index to its rotary position, which images make differ
        ("ban_start", "i4"),  # `id_lists[ban_start:stop_start]` are distinct ids that are never drawn
        ("stop_start", "i4"),  # drawing one of `id_lists[stop_start:stop_end]` finishes it
        ("stop_end", "i4"),
        ("min_length", "i4"),  # while it is shorter, those are banned too
        *SAMPLING_PARAMS.items(),
    ],
    align=True,
)
SEQUENCE_WORDS = SEQUENCE.itemsize // 4

FINISHED = -1  # in place of a drawn token: the sequence had already stopped
BROKEN = -2  # its logits were not finite
BEYOND_LIMIT = -3  # an id from a guessed `vocab_limit` up was more likely than this:
PADDING_PROBABILITY = 0.1  # which a row of the head that was never trained does not reach

GOLDEN_GAMMA, MIXERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's constants


class Tables(NamedTuple):
    """The host's copies, and what it has written to them since the last step. The device's records move on alone."""

    sequences: np.ndarray  # of SEQUENCE, by request slot
    changed_words: Ints  # distinct indices into those as int32
    pages: Ints  # [request slots, pages]; an entry that no token reaches may be stale
    changed_pages: Ints  # distinct flat indices
    id_lists: Ints  # the same object for as long as its values stay the same


def word_of(field: str) -> int:
    return SEQUENCE.fields[field][1] // 4  # type: ignore[index]


def pages_for(slots: Count) -> Count:
    return (slots + PAGE_SIZE - 1) // PAGE_SIZE


def slots_of(indices: Ints, prefix_lens: Ints | int) -> Ints:
    """Of the tokens with these indices in their sequences."""
    return indices + (indices >= prefix_lens) * np.int32(-prefix_lens % PAGE_SIZE)


def cache_slots_of(page_table: Ints, request_slots: Ints | int, slots: Ints) -> Ints:
    """Where in the KV cache those slots lie."""
    return page_table[request_slots, slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE


def noise(sequences: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Exponential, for [sequence, id]. The id with the highest mass / noise is drawn, which is the Gumbel-max trick.

    It depends on the key, the length and the id alone, so two nearly equal distributions mostly draw the same token.
    Block b has the id -1 - b. The deciding values are those near zero, which keep all of their 63 bits.
    """
    bits = _split_mix(_split_mix(sequences["key"], sequences["length"])[:, None], ids)
    return -np.log1p(-np.minimum(((bits >> np.uint64(1)).view(np.int64) + 0.5) * 2.0**-63, 1 - 2**-24))


def _split_mix(seed: np.ndarray, counter: np.ndarray) -> np.ndarray:
    bits = seed + counter.astype(np.uint64) * np.uint64(GOLDEN_GAMMA)
    for shift, mixer in zip((30, 27), MIXERS, strict=True):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(mixer)
    return bits ^ bits >> np.uint64(31)
