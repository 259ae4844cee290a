"""The KV connector of a decode engine, whose prompts are prefilled elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from rollout.disaggregation.connector import PrefillClient, Routes
from rollout.disaggregation.protocol import MOST_PROMPTS, Identity, PrefillRequest
from rollout.errors import PeerError, WeightsError
from rollout.scheduling.kv_connector import KVConnector
from rollout.scheduling.output_processor import OutputProcessor
from rollout.scheduling.request_slots import RequestSlots
from rollout.stats import Stats
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints

STEPS_PER_PREFILL = 32  # decode steps that take about as long as a full prefill step


class KVTransfer(NamedTuple):
    """Sequences that have their request slots and pages, and wait for what goes in them."""

    due: int  # the step at which they join the others
    slots: list[int]
    tokens: int
    pages: list[Ints]  # for each prompt that was sent
    fetch: Future[Routes] | None


class KVConsumer(KVConnector):
    """Decoding goes on while pages are on their way. A transfer is due at a step that follows from counting tokens, and
    is waited for then, so batches never depend on timing. Transfers end in turn, as one may share another's pages.

    A sample's own tokens, after a turn or a preemption, are prefilled here: their context is here already.
    """

    failures = PeerError, WeightsError

    def __init__(
        self, clients: list[PrefillClient], identity: Callable[[], Identity], stats: Stats, step_tokens: int
    ) -> None:
        self._clients, self._identity, self._stats, self._step_tokens = clients, identity, stats, step_tokens

    @property
    def waiting(self) -> set[int]:
        return {slot for transfer in self._transfers for slot in transfer.slots}

    def reset(self, slots: RequestSlots, outputs: OutputProcessor) -> None:
        for client in self._clients:
            client.cancel()
        self._transfers: deque[KVTransfer] = deque()
        self._now, self._busy_until = 0, [0] * len(self._clients)  # in steps
        super().reset(slots, outputs)

    def load(self, admitted: Iterable[int], decoding: bool) -> Iterator[int]:
        self._now += 1
        for client in self._clients:
            client.begin_phase(self._identity())  # before the cache grows, as a channel needs memory too
            client.store()
        together: list[int] = []
        tokens = prompts = 0
        for slot in admitted:
            if more := self._missing(slot):
                if prompts == MOST_PROMPTS or (prompts and tokens + more > self._step_tokens):
                    self._start(together, tokens)
                    together, tokens, prompts = [], 0, 0
                tokens, prompts = tokens + more, prompts + 1
            together.append(slot)
        if together:
            self._start(together, tokens)
        while self._transfers and (self._transfers[0].due <= self._now or not decoding):
            yield from self.finish_next()
            decoding = True

    def finish_next(self) -> list[int]:
        transfer, start = self._transfers[0], time.perf_counter()
        for pages, routes in zip(transfer.pages, transfer.fetch.result() if transfer.fetch else [], strict=True):
            if routes is not None:
                self._outputs.note_routes(pages, routes)
        for client in self._clients:
            client.store()
        self._stats.add_wait(time.perf_counter() - start)
        self._stats.remote_prefill_tokens += transfer.tokens
        self._now = max(self._now, self._transfers.popleft().due)
        return transfer.slots

    def _missing(self, slot: int) -> int:
        return max(int(self._slots.prefix_lens[slot] - self._slots.computed[slot]), 0)

    def _start(self, slots: list[int], tokens: int) -> None:
        prompts, pages = [], []
        for slot in filter(self._missing, slots):
            sequence, held = self._slots.sequences[slot], int(self._slots.computed[slot]) // PAGE_SIZE
            group = sequence.group
            prompts.append(PrefillRequest(group.prompt_ids, held, sequence.routes is not None, group.images))
            pages.append(np.array(group.pages[held:], np.int32))
            self._slots.computed[slot] = len(group.prefix)
        due, fetch = self._now, None
        if prompts:
            chosen, steps = int(np.argmin(self._busy_until)), -(-tokens * STEPS_PER_PREFILL // self._step_tokens)
            due = self._busy_until[chosen] = max(self._busy_until[chosen], self._now) + steps
            fetch = self._clients[chosen].fetch(self._identity(), prompts, np.concatenate(pages))
        self._transfers.append(KVTransfer(due, slots, tokens, pages, fetch))
