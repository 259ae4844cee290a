"""The scheduler of a decode engine, whose prompts are prefilled elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from rollout.disaggregation.client import PrefillClient, Routes
from rollout.disaggregation.protocol import MOST_PROMPTS, Identity, Prompt
from rollout.errors import PeerError, WeightsError
from rollout.scheduling.jobs import Job
from rollout.scheduling.scheduler import Lockstep, Scheduler, Uncached
from rollout.stats import Stats
from rollout_kernels.backend import Backend
from rollout_kernels.batch import PAGE_SIZE, Ints
from rollout_kernels.model import ModelSpec

STEPS_PER_PREFILL = 32  # decode steps that take about as long as a full prefill step


class Order(NamedTuple):
    """Jobs that have their seats and pages, and wait for what goes in them."""

    due: int  # the step at which they join the others
    seated: list[Uncached]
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
        lockstep: Lockstep,
        clients: list[PrefillClient],
        identity: Callable[[], Identity],
    ) -> None:
        self._clients, self._identity = clients, identity
        super().__init__(backend, spec, stats, lockstep)

    def _settle(self, jobs: Collection[Job]) -> None:
        try:
            while any(self._seats.jobs[seat] in jobs for seat in self._ordered()):
                self._start_next_order()
        except (PeerError, WeightsError):  # the next step will meet it again
            self._suspend()
        super()._settle(jobs)

    def _start_afresh(self) -> None:
        for client in self._clients:
            client.cancel()
        self._orders: deque[Order] = deque()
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
        while self._orders and (self._orders[0].due <= self._now or not len(self._seats.decoding)):
            self._start_next_order()

    def _prefill(self, seated: Iterable[Uncached]) -> None:
        together: list[Uncached] = []
        tokens = prompts = 0
        for uncached in seated:
            if more := len(uncached.prefix.token_ids):
                if prompts == MOST_PROMPTS or (prompts and tokens + more > self._backend.limits.prefill_tokens):
                    self._order(together)
                    together, tokens, prompts = [], 0, 0
                tokens, prompts = tokens + more, prompts + 1
            together.append(uncached)
        if together:
            self._order(together)

    def _order(self, seated: list[Uncached]) -> None:
        prompts, pages = [], []
        for run, _ in seated:
            if len(run.token_ids):
                job, held = self._seats.jobs[run.seat], run.position // PAGE_SIZE
                prompts.append(Prompt(job.group.prompt_ids, held, job.routes is not None, job.group.images))
                pages.append(np.array(job.group.pages[held:], np.int32))
        due, fetch = self._now, None
        if prompts:
            chosen, tokens = int(np.argmin(self._busy_until)), sum(prompt.wanted_tokens for prompt in prompts)
            steps = -(-tokens * STEPS_PER_PREFILL // self._backend.limits.prefill_tokens)
            due = self._busy_until[chosen] = max(self._busy_until[chosen], self._now) + steps
            fetch = self._clients[chosen].fetch(self._identity(), prompts, np.concatenate(pages))
        self._orders.append(Order(due, seated, pages, fetch))

    def _start_next_order(self) -> None:
        order, start = self._orders[0], time.perf_counter()
        for pages, routes in zip(order.pages, order.fetch.result() if order.fetch else [], strict=True):
            if routes is not None:
                self._seats.note_routes(pages, routes)
        for client in self._clients:
            client.store()
        waited = time.perf_counter() - start
        self._clock += waited
        self._stats.prefill_seconds += waited
        self._stats.remote_prefill_tokens += sum(len(run.token_ids) for run, _ in order.seated)
        self._now = max(self._now, self._orders.popleft().due)
        self._compute(self._start(uncached).own for uncached in order.seated)

    def _free_pages(self) -> None:
        if self._orders:
            self._start_next_order()  # the latest arrivals are the ones to preempt
        else:
            super()._free_pages()

    def _started(self) -> list[int]:
        ordered = self._ordered()
        return [seat for seat in self._seats.jobs if seat not in ordered]

    def _ordered(self) -> set[int]:
        return {run.seat for order in self._orders for run, _ in order.seated}
