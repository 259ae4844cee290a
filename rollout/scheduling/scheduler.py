"""Decides what each step runs: admission, chunked prefill, decode and preemption."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol
from weakref import WeakSet

from rollout.errors import DeviceMemoryError
from rollout.scheduling.jobs import Group, Job
from rollout.scheduling.pages import PagePool
from rollout.scheduling.seats import Run, Seats, in_steps
from rollout.stats import Stats
from rollout_kernels.backend import Backend
from rollout_kernels.batch import PAGE_SIZE, Batch, Drawn, Vote, pages_for
from rollout_kernels.model import ModelSpec

HORIZON = 128  # when memory is short, admit only if every sample could then run this many more steps
ADMISSION_INTERVAL = 8  # a prefill step reads all the weights, so let room build up for this many decode steps


class Lockstep(Protocol):
    """Where a rank's plans depend on those of others."""

    def vote(self, batch: Batch) -> Batch:
        """Announce the next step. Returns it with the vote of the ranks that share experts."""

    def fewest_pages(self, pages: int) -> int:
        """On any rank of the tensor shard."""


class Uncached(NamedTuple):
    """What is left to prefill for a job that has sat down."""

    prefix: Run
    own: Run


class Scheduler:
    """Plans step t from the results of step t - lag - 1 exactly, so that batches never depend on timing.

    An exception may come at any point. All else is then built again from `_jobs`, before it is next used.
    """

    def __init__(self, backend: Backend, spec: ModelSpec, stats: Stats, lockstep: Lockstep) -> None:
        self.version = 0
        self.abandoned: list[Collection[Job]] = []  # of sessions that were collected, which may happen at any point
        self.taking_turns: WeakSet[object] = WeakSet()  # open sessions that were given a sample in this phase
        self._backend = backend
        self._spec = spec
        self._stats = stats
        self._lockstep = lockstep
        self._jobs: dict[Job, None] = {}  # until they are in their outboxes, in order of arrival
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        self._torn = False
        self._clock = 0.0
        self._start_afresh()

    def add(self, jobs: list[Job]) -> None:
        with self._changing():
            if not self._jobs:
                self._pool.exhausted = False  # the trainer may have made room since
            self._jobs.update(dict.fromkeys(jobs))
            for job in jobs:
                if job.finish_reason:
                    self._hand_over(job)
                else:
                    self._waiting[job] = None

    def step(self) -> None:
        """Admit and prefill whatever fits, then queue one decode step. Ended jobs go to their outboxes."""
        while self.abandoned:
            self.drop(self.abandoned[0])
            del self.abandoned[0]
        with self._changing():
            self._fresh = False
            self._pool.thrifty = not self.taking_turns  # a turn that waits for its tool will need its pages
            self._step()

    def serve(self, vote: Vote) -> None:
        """Queue a step with no tokens, in which this rank's experts work for the others."""
        with self._changing():
            self._fresh = False
            self._queue(self._seats.empty_batch(vote))

    def drain(self) -> None:
        with self._changing():
            self._drain()

    def abort(self, jobs: Collection[Job]) -> None:
        """End those that are unfinished, with every token that they have drawn."""
        with self._changing():
            self._settle(jobs)
            self._unseat([seat for seat, job in self._seats.jobs.items() if job in jobs])
            for job in jobs:
                self._waiting.pop(job, None)
                if job in self._jobs:
                    job.finish_reason = "abort"
                    self._hand_over(job)

    def drop(self, jobs: Collection[Job]) -> None:
        """`abort` for jobs that nobody wants, which stay dropped even if it is interrupted."""
        self._jobs = {job: None for job in self._jobs if job not in jobs}
        self.abort(jobs)

    def suspend(self) -> None:
        """Put every running job back in the queue, whole, and forget all that was computed from the weights."""
        self.taking_turns.clear()
        with self._changing():
            self._suspend()

    def forget_cache(self) -> None:
        """Safe at any point. A job that is still seated starts again from its last saved token, with the same draws."""
        if self._torn or not self._fresh:
            self._torn = True
            self._forget()
            self._torn = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._torn:
            self._seats.salvage()
            self.forget_cache()
        self._clock, self._torn = time.perf_counter(), True
        yield
        self._torn = False

    def _drain(self) -> None:
        while self._running:
            self._collect()

    def _settle(self, jobs: Collection[Job]) -> None:
        """Afterwards nothing is under way for these."""
        self._drain()

    def _suspend(self) -> None:
        if not self._fresh:
            self._drain()
            self._seats.leave(self._started())
            self._forget()

    def _forget(self) -> None:
        for job in list(self._jobs):
            job.group.pages, job.group.seated = [], 0
            if job.finish_reason:
                self._hand_over(job)
        self._waiting = OrderedDict(self._jobs)
        self._start_afresh()

    def _hand_over(self, job: Job) -> None:
        job.group.outbox.append(job)
        self._jobs.pop(job, None)

    def _start_afresh(self) -> None:
        backend, lockstep, limits = self._backend, self._lockstep, self._backend.limits
        self._pool = PagePool(lambda pages: lockstep.fewest_pages(backend.grow_cache(pages)), limits.page_bytes)
        self._seats = Seats(limits, self._spec)
        self._running: deque[tuple[Batch, Callable[[], Drawn | None]]] = deque()
        self._admission_delay, self._fresh = 0, True

    def _step(self) -> None:
        self._admit()
        if self._make_room():
            self._launch(self._seats.decode_batch())
        elif self._running:
            self._collect()

    def _admit(self) -> None:
        self._admission_delay -= 1
        if not self._waiting or (self._admission_delay > 0 and self._seats.jobs):
            return
        self._prefill(self._seat_waiting())
        if self._waiting:
            self._admission_delay = ADMISSION_INTERVAL
            if not self._seats.jobs:
                job = next(iter(self._waiting))
                pages = pages_for(len(job.group.prefix)) + pages_for(len(job.tokens) + 1)
                raise too_large(f"prompt {job.group.prompt_index}", job, pages, self._pool)

    def _seat_waiting(self) -> Iterator[Uncached]:
        """Lazily, so that the first prefill step runs while the others sit down."""
        spare = self._seats.pages_wanted(HORIZON)
        while self._waiting and self._seats.vacant:
            job = next(iter(self._waiting))
            done = len(job.tokens)
            spare += pages_for(min(done + HORIZON, job.budget)) - pages_for(done)
            uncached = self._seat(job, spare if self._seats.jobs else 0)
            if uncached is None:
                return
            del self._waiting[job]
            yield uncached

    def _prefill(self, seated: Iterable[Uncached]) -> None:
        self._compute(run for uncached in seated for run in self._start(uncached))

    def _start(self, uncached: Uncached) -> Uncached:
        self._seats.start(uncached.own.seat)
        return uncached

    def _compute(self, runs: Iterable[Run]) -> None:
        for step in in_steps(runs, self._backend.limits.prefill_tokens):
            self._launch(self._seats.prefill_batch(step))

    def _seat(self, job: Job, spare: int) -> Uncached | None:
        """Give a job a seat and pages, if there is room."""
        group, prefix, done = job.group, job.group.prefix, len(job.tokens)
        root, inputs = job.root, job.inputs()[:-1]
        if not group.seated:
            group.pages = self._pool.hold_cached(root, group.cache_keys[:-1])
        cached = min(len(group.pages) * PAGE_SIZE, len(prefix))
        own, kept = self._pool.claim(job.own_root, inputs, job.parked_lengths()) if done else ([], 0)
        if not self._pool.reserve(pages_for(len(prefix)) - len(group.pages) + pages_for(done + 1) - len(own), spare):
            self._pool.park(job.own_root, inputs[:kept], own)
            self._let_go_if_unused(group)
            return None
        self._pool.hold_rest(root, group.cache_keys[:-1], group.pages)
        group.seated += 1
        own += self._pool.take(pages_for(done) - len(own))
        self._pool.share(job.own_root, inputs, own[: done // PAGE_SIZE])  # with other branches of this turn
        seat = self._seats.sit(job, own)
        self._stats.prefix_hit_tokens += cached + kept
        rest = Run(seat, inputs[kept:], len(prefix) + kept, len(group.pages) * PAGE_SIZE + kept)
        return Uncached(Run(seat, prefix[cached:], cached, cached), rest)

    def _make_room(self) -> bool:
        """Give a page to each sample that has filled its last, preempting the latest arrivals if need be."""
        while not self._pool.reserve(len(short := self._seats.short_of_a_page())):
            self._free_pages()
        if len(short):
            self._seats.add_pages(short, self._pool.take(len(short)))
        return len(self._seats.decoding) > 0

    def _free_pages(self) -> None:
        if self._running:
            self._drain()  # samples may have ended, and a preempted one must not have a step under way
        else:
            (job,) = self._unseat([int(self._seats.decoding[-1])])
            self._waiting[job] = None
            self._waiting.move_to_end(job, last=False)
            self._stats.preemptions += 1
            self._admission_delay = ADMISSION_INTERVAL

    def _launch(self, batch: Batch) -> None:
        self._queue(self._lockstep.vote(batch))

    def _queue(self, batch: Batch) -> None:
        if batch.vote:
            self._stats.count_step(batch.vote)
        self._running.append((batch, self._backend.run(batch)))
        if len(self._running) > self._backend.limits.lag:
            self._collect()

    def _collect(self) -> None:
        batch, wait = self._running.popleft()
        drawn = wait()
        count, ended = self._seats.record(batch, drawn, self.version)
        before, self._clock = self._clock, time.perf_counter()
        if drawn is None:
            self._stats.prefill_tokens += len(batch.token_ids)
            self._stats.prefill_seconds += self._clock - before if len(batch.token_ids) else 0
            return
        self._stats.generated_tokens += count
        self._stats.decode_seconds += self._clock - before
        if ended:
            self._stats.samples += len(ended)
            for job in self._unseat(ended):
                self._hand_over(job)

    def _started(self) -> list[int]:
        return list(self._seats.jobs)

    def _unseat(self, seats: list[int]) -> list[Job]:
        jobs = []
        for job, own_pages in self._seats.leave(seats):
            used = pages_for(len(job.tokens))
            self._pool.park(job.own_root, job.inputs()[:-1], own_pages[:used])
            self._pool.give_back(own_pages[used:])
            job.group.seated -= 1
            self._let_go_if_unused(job.group)
            jobs.append(job)
        return jobs

    def _let_go_if_unused(self, group: Group) -> None:
        if not group.seated:
            self._pool.let_go(group.pages)
            group.pages = []


def too_large(name: str, job: Job, pages: int, pool: PagePool) -> DeviceMemoryError:
    tokens = len(job.group.prompt_ids) + len(job.tokens)
    return DeviceMemoryError(
        f"{name} needs cache for {tokens} tokens, which take {pages} pages, but there is memory for only "
        f"{pool.capacity}: free some on the device, or raise max_memory"
    )
