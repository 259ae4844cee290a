"""What one step is asked to do, and what it answers. The same for every backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout_kernels.interface.sequence_table import Floats, Ints, Tables, cache_slots_of, slots_of

PREVIOUS_TOKEN = -1  # as a row's first token id: the one that its sequence drew last, which only the device knows yet


def places_in_runs(counts: Ints) -> Ints:
    """0 to count - 1, for each count in turn."""
    starts = np.repeat(counts.cumsum(dtype=np.int32) - counts, counts)
    return np.arange(len(starts), dtype=np.int32) - starts


class Vote(NamedTuple):
    """What the ranks that share experts run in one step. One with no work runs a batch of no rows."""

    most_tokens: int  # on any of them; at least 1
    any_decoding: bool
    any_prefilling: bool  # one of them has a token that draws nothing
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


@dataclass
class Batch:
    """One step: a row for each of some sequences, with any number of its next tokens, which go into the KV cache.

    The arrays are the scheduler's: a backend reads them before `run` returns and changes none but `routes`,
    which is complete once the step has been waited for.
    """

    token_ids: Ints  # row by row
    request_slots: Ints  # this and the next three are by row. Rows that share a prefix should be adjacent.
    query_lens: Ints
    cached_lens: Ints  # the host's count of the tokens before the row's, by which it cuts attention into parts
    samples: NDArray[np.bool_]  # whether the row has an output: the token that follows its last
    tables: Tables
    vote: Vote | None = None  # with expert parallelism only
    routes: NDArray[np.int16] | None = None  # [tokens, layers with experts, top-k], for the backend to fill in
    on_cached: Callable[[int], None] | None = None  # called once a layer's cache writes are queued
    multimodal: MultimodalInputs | None = None

    @cached_property
    def output_count(self) -> int:
        return int(np.count_nonzero(self.samples))

    @property
    def runs_last_layer(self) -> bool:
        return self.vote.runs_last_layer if self.vote else self.output_count > 0 or self.routes is not None

    @cached_property
    def token_slots(self) -> Ints:
        """Each token's request slot."""
        return np.repeat(self.request_slots, self.query_lens)

    @cached_property
    def token_indices(self) -> Ints:
        """Each token's index in its sequence."""
        return np.repeat(self.cached_lens, self.query_lens) + places_in_runs(self.query_lens)

    @property
    def positions(self) -> Ints:
        return self.token_indices + self.tables.sequences["position_offset"][self.token_slots]

    @property
    def cache_slots(self) -> Ints:
        slots = slots_of(self.token_indices, self.tables.sequences["prefix_len"][self.token_slots])
        return cache_slots_of(self.tables.pages, self.token_slots, slots)


class SamplerOutput(NamedTuple):
    """One entry for each row that samples. Beside a negative id, such as FINISHED, the logprobs mean nothing."""

    token_ids: Ints
    logprobs: Floats  # log-softmax of logits / temperature over every row of the head
    sampling_logprobs: Floats  # over the kept tokens


def multimodal_of(batch: Batch) -> MultimodalInputs | None:
    """A rank with only text has multimodal inputs too, if others need its image experts."""
    if batch.multimodal is None and batch.vote and batch.vote.any_images:
        return MultimodalInputs(np.tile(batch.positions, (3, 1)), np.empty(0, np.int32), ())
    return batch.multimodal
