"""The scheduler of a decode engine, whose prompts are prefilled elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from rollout.disaggregation.connector import PrefillClient, Routes
from rollout.disaggregation.protocol import MOST_PROMPTS, Identity, PrefillRequest
from rollout.errors import PeerError, WeightsError
from rollout.scheduling.scheduler import Scheduler, StepSync, Uncached
from rollout.scheduling.sequence import Sequence
from rollout.stats import Stats
from rollout_kernels.interface.backend import Backend
from rollout_kernels.interface.batch import PAGE_SIZE, Ints
from rollout_kernels.interface.model import ModelSpec

STEPS_PER_PREFILL = 32  # decode steps that take about as long as a full prefill step


class KVTransfer(NamedTuple):
    """Sequences that have their request slots and pages, and wait for what goes in them."""

    due: int  # the step at which they join the others
    admitted: list[Uncached]
    pages: list[Ints]  # for each prompt that was sent
    fetch: Future[Routes] | None


class SplitScheduler(Scheduler):
    """Decoding goes on while pages are on their way. An order is due at a step that follows from counting tokens, and
    is waited for then, so batches never depend on timing. Orders start in turn, as one may share another's pages.

    A sample's own tokens, after a turn or a preemption, are prefilled here: their context is here already.
    """

    def __init__(
        self,
        backend: Backend,
        spec: ModelSpec,
        stats: Stats,
        step_sync: StepSync,
        clients: list[PrefillClient],
        identity: Callable[[], Identity],
    ) -> None:
        self._clients, self._identity = clients, identity
        super().__init__(backend, spec, stats, step_sync)

    def _settle(self, sequences: Collection[Sequence]) -> None:
        try:
            while any(self._builder.sequences[request_slot] in sequences for request_slot in self._awaiting_transfer()):
                self._finish_next_transfer()
        except (PeerError, WeightsError):  # the next step will meet it again
            self._suspend()
        super()._settle(sequences)

    def _start_afresh(self) -> None:
        for client in self._clients:
            client.cancel()
        self._transfers: deque[KVTransfer] = deque()
        self._now, self._busy_until = 0, [0] * len(self._clients)  # in steps
        super()._start_afresh()

    def _step(self) -> None:
        try:
            super()._step()
        except (PeerError, WeightsError):
            self._suspend()  # all that was drawn here is sound
            raise

    def _admit(self) -> None:
        self._now += 1
        for client in self._clients:
            client.begin_phase(self._identity())  # before the cache grows, as a channel needs memory too
            client.store()
        super()._admit()
        while self._transfers and (self._transfers[0].due <= self._now or not len(self._builder.decoding)):
            self._finish_next_transfer()

    def _prefill(self, admitted: Iterable[Uncached]) -> None:
        together: list[Uncached] = []
        tokens = prompts = 0
        for uncached in admitted:
            if more := len(uncached.prefix.token_ids):
                if prompts == MOST_PROMPTS or (prompts and tokens + more > self._backend.limits.prefill_tokens):
                    self._start_transfer(together)
                    together, tokens, prompts = [], 0, 0
                tokens, prompts = tokens + more, prompts + 1
            together.append(uncached)
        if together:
            self._start_transfer(together)

    def _start_transfer(self, admitted: list[Uncached]) -> None:
        prompts, pages = [], []
        for run, _ in admitted:
            if len(run.token_ids):
                sequence, held = self._builder.sequences[run.request_slot], run.position // PAGE_SIZE
                prompts.append(
                    PrefillRequest(sequence.group.prompt_ids, held, sequence.routes is not None, sequence.group.images)
                )
                pages.append(np.array(sequence.group.pages[held:], np.int32))
        due, fetch = self._now, None
        if prompts:
            chosen, tokens = int(np.argmin(self._busy_until)), sum(prompt.wanted_tokens for prompt in prompts)
            steps = -(-tokens * STEPS_PER_PREFILL // self._backend.limits.prefill_tokens)
            due = self._busy_until[chosen] = max(self._busy_until[chosen], self._now) + steps
            fetch = self._clients[chosen].fetch(self._identity(), prompts, np.concatenate(pages))
        self._transfers.append(KVTransfer(due, admitted, pages, fetch))

    def _finish_next_transfer(self) -> None:
        transfer, start = self._transfers[0], time.perf_counter()
        for pages, routes in zip(transfer.pages, transfer.fetch.result() if transfer.fetch else [], strict=True):
            if routes is not None:
                self._builder.note_routes(pages, routes)
        for client in self._clients:
            client.store()
        waited = time.perf_counter() - start
        self._clock += waited
        self._stats.prefill_seconds += waited
        self._stats.remote_prefill_tokens += sum(len(run.token_ids) for run, _ in transfer.admitted)
        self._now = max(self._now, self._transfers.popleft().due)
        self._compute(self._start(uncached).own for uncached in transfer.admitted)

    def _free_pages(self) -> None:
        if self._transfers:
            self._finish_next_transfer()  # the latest arrivals are the ones to preempt
        else:
            super()._free_pages()

    def _started(self) -> list[int]:
        awaiting = self._awaiting_transfer()
        return [request_slot for request_slot in self._builder.sequences if request_slot not in awaiting]

    def _awaiting_transfer(self) -> set[int]:
        return {run.request_slot for transfer in self._transfers for run, _ in transfer.admitted}
