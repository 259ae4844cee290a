"""From the running sequences to one step's batch."""

from collections import deque

import numpy as np

from rollout.scheduling.encoder_cache import EncoderCache
from rollout.scheduling.request_slots import NO_INTS, RequestSlots
from rollout_kernels.interface.backend import Limits
from rollout_kernels.interface.batch import PREVIOUS_TOKEN, Batch
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import Ints, pages_for

MOST_BUDGETS = 4  # more prefill than this many token budgets runs in steps of its own, which then skip the last layer


class BatchBuilder:
    """A sequence waits in a queue until all its tokens but the last are prefilled, and then decodes from that one.

    The queue is served in order, so a sequence never runs before the one that computes its prefix.
    """

    def __init__(self, slots: RequestSlots, limits: Limits, spec: ModelSpec) -> None:
        self._slots, self._limits, self._moe = slots, limits, spec.moe
        self._encoder_cache = spec.vision and EncoderCache(spec.vision, limits.request_slots, limits.prefill_tokens)
        self._queue: deque[tuple[int, Ints]] = deque()  # request slots, with their tokens. The first has some.
        self.queued_tokens = 0
        self._decoding = NO_INTS
        self._prefilled: list[int] = []  # since `decoding` was last read
        self._next_ids = np.zeros(limits.request_slots, np.int32)
        self._routed = np.zeros(limits.request_slots, bool)

    @property
    def decoding(self) -> Ints:
        """The request slots that draw a token in the next step, in the order in which they started to."""
        if self._prefilled:
            self._decoding, self._prefilled = np.append(self._decoding, np.array(self._prefilled, np.int32)), []
        return self._decoding

    @property
    def can_mix(self) -> bool:
        """Whether the queue is short enough to ride along with decode."""
        tokens = len(self.decoding) + len(self._queue) + self.queued_tokens
        return self.queued_tokens <= MOST_BUDGETS * self._limits.token_budget and tokens <= self._limits.prefill_tokens

    def start(self, slot: int) -> None:
        sequence = self._slots.sequences[slot]
        token_ids = sequence.token_ids_from(int(self._slots.computed[slot]))
        self._slots.start(slot)
        self._next_ids[slot], self._routed[slot] = token_ids[-1], sequence.routes is not None
        if self._encoder_cache:
            self._encoder_cache.admit(slot, sequence.group.images)
        self._queue.append((slot, token_ids[:-1]))
        self.queued_tokens += len(token_ids) - 1
        self._dequeue(0)

    def remove(self, slots: list[int]) -> None:
        """They must not be queued."""
        gone = np.zeros(self._limits.request_slots, bool)
        gone[slots] = True
        self._decoding = self.decoding[~gone[self.decoding]]

    def prefill_batch(self) -> Batch:
        return self._batch(self._dequeue(self._limits.prefill_tokens), NO_INTS)

    def mixed_batch(self) -> Batch:
        """All that decode, and the prefill that fills the step up to a multiple of the token budget. If none decodes
        yet, no later step is sure to come that the rest could ride with."""
        rows, budget = len(self.decoding) + len(self._queue), self._limits.token_budget
        least = -(-budget // 4)
        chunks = self._dequeue(least + -(rows + least) % budget if len(self.decoding) else self.queued_tokens)
        slots, decoding = self._slots, self.decoding
        last_prefix_pages = slots.page_table[decoding, np.maximum(pages_for(slots.prefix_lens[decoding]) - 1, 0)]
        batch = self._batch(chunks, decoding[np.argsort(last_prefix_pages, kind="stable")])
        self._next_ids[decoding] = PREVIOUS_TOKEN
        self._decoding = decoding[slots.computed[decoding] < slots.most_computed[decoding]]
        return batch

    def empty_batch(self) -> Batch:
        return self._batch({}, NO_INTS)

    def _dequeue(self, room: int) -> dict[int, Ints]:
        """Up to that many tokens, by request slot."""
        chunks = {}
        while self._queue:
            slot, token_ids = self._queue.popleft()
            if count := min(len(token_ids), room):
                chunks[slot], room = token_ids[:count], room - count
                self.queued_tokens -= count
            if count < len(token_ids):
                self._queue.appendleft((slot, token_ids[count:]))
                break
            if self._slots.sequences[slot].budget:
                self._prefilled.append(slot)
        return chunks

    def _batch(self, chunks: dict[int, Ints], sampling: Ints) -> Batch:
        """A sequence that is in both has one row, which ends with the token that it decodes from."""
        request_slots, token_ids, query_lens = sampling, self._next_ids[sampling], np.ones_like(sampling)
        if chunks:
            rows = {slot: row for row, slot in enumerate(dict.fromkeys([*sampling.tolist(), *chunks]))}
            request_slots, ordered = np.fromiter(rows, np.int32), sorted(chunks, key=rows.__getitem__)
            chunk_rows, counts = np.array([(rows[slot], len(chunks[slot])) for slot in ordered]).T
            query_lens = np.pad(query_lens, (0, len(rows) - len(sampling)))
            query_lens[chunk_rows] += counts
            places = np.repeat(np.minimum(chunk_rows, len(sampling)), counts)
            token_ids = np.insert(token_ids, places, np.concatenate([chunks[slot] for slot in ordered]))
        slots, samples = self._slots, np.arange(len(request_slots)) < len(sampling)
        batch = Batch(token_ids, request_slots, query_lens, slots.computed[request_slots], samples, slots.tables())
        slots.computed[request_slots] += query_lens
        if self._moe and self._routed[request_slots].any():
            batch.routes = np.empty((len(token_ids), self._moe.layers, self._moe.top_k), np.int16)
        if self._encoder_cache:
            batch.multimodal = self._encoder_cache.plan(batch, lambda slot: slots.sequences[slot].group.images)
        return batch
