"""What one step is asked to do, and what it answers. NumPy only, and the same for every backend.

A running sample has a *request slot*: its row in the page table, which lists the prompt's pages, which the whole group
shares, and then the sample's own. A sample's *slots* are the token places in those pages, counted along the row.
Its own tokens start on a new page, so the rest of the prompt's last page is a *gap* that nothing writes or reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Count = TypeVar("Count", int, Ints)

PAGE_SIZE = 16

# The vocabulary is sampled in two draws, a block and then a token in it, so one pass over the logits is enough.
SAMPLING_BLOCK = 1024

PREVIOUS_TOKEN = -1  # in `Batch.token_ids`: the token that the request slot drew last, which only the device knows yet
FINISHED = -1  # in `SamplerOutput.token_ids`: the request slot had already stopped
BROKEN = -2  # in `SamplerOutput.token_ids`: the logits were not finite
BEYOND_LIMIT = -3  # in `SamplerOutput.token_ids`: an id from a guessed `vocab_limit` up was more likely than this:
PADDING_PROBABILITY = 0.1  # which a row of the head that was never trained does not reach


def pages_for(slots: Count) -> Count:
    return (slots + PAGE_SIZE - 1) // PAGE_SIZE


def places_in_runs(counts: Ints) -> Ints:
    """0 to count - 1, for each count in turn."""
    starts = np.repeat(counts.cumsum(dtype=np.int32) - counts, counts)
    return np.arange(len(starts), dtype=np.int32) - starts


class Spans(NamedTuple):
    """Runs of adjacent tokens in a batch. Each attends to slots `start` to `end` of one request slot, less the gap."""

    first_token: Ints
    token_count: Ints
    request_slot: Ints
    start: Ints  # a multiple of PAGE_SIZE
    end: Ints
    gap: Ints  # the gap runs from this slot to the next multiple of PAGE_SIZE, and is empty if it is one


class Sampling(NamedTuple):
    """How each row of a decode step draws its token.

    Logits are divided by the temperature. Then go, in this order: banned ids and ids from `vocab_limit` up; all but
    the `top_k` likeliest; all but the fewest likeliest that hold `top_p` of what is left; all less than `min_p`
    times as likely as the likeliest. Ties with the last kept token stay. `block_draw` picks the first block whose
    running mass exceeds that share of the kept mass, and `token_draw` picks a token of the block in the same way.
    """

    temperature: Floats  # 0 takes the first likeliest allowed token: logprob at temperature 1, sampling logprob 0
    top_p: Floats
    min_p: Floats
    block_draw: Floats  # uniform in [0, 1)
    token_draw: Floats
    top_k: Ints  # 0 keeps all
    ban_start: Ints  # `id_lists[ban_start:ban_end]` are distinct ids below `vocab_limit` that cannot be drawn
    ban_end: Ints
    stop_start: Ints  # drawing one of `id_lists[stop_start:stop_end]` finishes the request slot
    stop_end: Ints


class Vote(NamedTuple):
    """What the ranks that share experts run in one step. One with no work runs a prefill batch of no tokens."""

    most_tokens: int  # on any of them; at least 1
    any_decoding: bool
    any_prefilling: bool
    runs_last_layer: bool
    any_images: bool = False


class Clip(NamedTuple):
    """A still image, or two frames of a video. The tower encodes each alone, into one *feature* a block of patches."""

    pixels: Floats  # [patches, values]: frame by frame, and in a frame block by block
    frames: int
    rows: int  # of patches
    columns: int
    digest: int  # 63 bits, of all the above


class EncoderBatch(NamedTuple):
    """Encodes `clips`, whose features then replace those that the backend holds, and uses some of the features."""

    clips: Sequence[Clip]  # none to use those of the encoder batch before, which may belong to an earlier step
    features: Ints
    rows: Ints  # of the step: the placeholders that they replace


class MultimodalInputs(NamedTuple):
    """For a step with tokens of a prompt up to the end of its last image. Later tokens are plain text."""

    positions: Ints  # [3, tokens]: time, height and width, in place of `Batch.positions`
    image_rows: Ints  # those that go to the image experts: placeholders, and the markers around them
    encoder_batches: Sequence[EncoderBatch]


@dataclass(frozen=True)
class Batch:
    """One step. A prefill step only fills the cache; a decode step has one token a request slot and draws the next.

    The arrays are the scheduler's: a backend reads them before `run` returns and changes none but `routes`,
    which is complete once the step has been waited for.
    """

    token_ids: Ints
    positions: Ints
    request_slots: Ints
    cache_slots: Ints  # page * PAGE_SIZE + offset: where each token's key and value go
    spans: Spans  # in order, every token in exactly one; causal, with the run's last token in slot `end - 1`
    shared: Spans  # decode only: a prompt that adjacent rows also attend to in full, so it is read once for all
    page_table: Ints  # [request slots, pages]; an entry that no span reaches may be stale
    changed_pages: Ints  # distinct flat indices of the entries written since the last step
    id_lists: Ints  # the same object for as long as its values stay the same
    sampling: Sampling | None  # None for prefill
    vote: Vote | None = None  # with expert parallelism only
    routes: NDArray[np.int16] | None = None  # [tokens, layers with experts, top-k], for the backend to fill in
    on_cached: Callable[[int], None] | None = None  # prefill only: called once a layer's cache writes are queued
    multimodal: MultimodalInputs | None = None  # even a decode step has them, if a prompt ends with an image

    @property
    def runs_last_layer(self) -> bool:
        return self.vote.runs_last_layer if self.vote else self.sampling is not None or self.routes is not None


class SamplerOutput(NamedTuple):
    """One entry per row of a decode step. The logprobs of a row with a negative id mean nothing."""

    token_ids: Ints
    logprobs: Floats  # log-softmax of logits / temperature over every row of the head
    sampling_logprobs: Floats  # over the kept tokens


def multimodal_of(batch: Batch) -> MultimodalInputs | None:
    """A rank with only text has them too, if others need its image experts."""
    if batch.multimodal is None and batch.vote and batch.vote.any_images:
        return MultimodalInputs(np.tile(batch.positions, (3, 1)), np.empty(0, np.int32), ())
    return batch.multimodal
