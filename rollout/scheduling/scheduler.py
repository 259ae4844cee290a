"""Decides what each step runs: admission, chunked prefill, decode and preemption."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol
from weakref import WeakSet

from rollout.errors import DeviceMemoryError
from rollout.scheduling.batch_builder import BatchBuilder, Run, in_steps
from rollout.scheduling.kv_cache import KVCacheManager
from rollout.scheduling.sequence import Sequence, SequenceGroup
from rollout.stats import Stats
from rollout_kernels.interface.backend import Backend
from rollout_kernels.interface.batch import PAGE_SIZE, Batch, SamplerOutput, Vote, pages_for
from rollout_kernels.interface.model import ModelSpec

HORIZON = 128  # when memory is short, admit only if every sample could then run this many more steps
ADMISSION_INTERVAL = 8  # a prefill step reads all the weights, so let room build up for this many decode steps


class StepSync(Protocol):
    """Where a rank's plans depend on those of others."""

    def vote(self, batch: Batch) -> Batch:
        """Announce the next step. Returns it with the vote of the ranks that share experts."""

    def fewest_pages(self, pages: int) -> int:
        """On any rank of the tensor shard."""


class Uncached(NamedTuple):
    """What is left to prefill for a sequence that has been admitted."""

    prefix: Run
    own: Run


class Scheduler:
    """Plans step t from the results of step t - lag - 1 exactly, so that batches never depend on timing.

    An exception may come at any point. All else is then built again from `_sequences`, before it is next used.
    """

    def __init__(self, backend: Backend, spec: ModelSpec, stats: Stats, step_sync: StepSync) -> None:
        self.version = 0
        self.abandoned: list[
            Collection[Sequence]
        ] = []  # of sessions that were collected, which may happen at any point
        self.taking_turns: WeakSet[object] = WeakSet()  # open sessions that were given a sample in this phase
        self._backend = backend
        self._spec = spec
        self._stats = stats
        self._step_sync = step_sync
        self._sequences: dict[Sequence, None] = {}  # until they are in their outboxes, in order of arrival
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._torn = False
        self._clock = 0.0
        self._start_afresh()

    def add(self, sequences: list[Sequence]) -> None:
        with self._changing():
            if not self._sequences:
                self._pool.exhausted = False  # the trainer may have made room since
            self._sequences.update(dict.fromkeys(sequences))
            for sequence in sequences:
                if sequence.finish_reason:
                    self._hand_over(sequence)
                else:
                    self._waiting[sequence] = None

    def step(self) -> None:
        """Admit and prefill whatever fits, then queue one decode step. Ended sequences go to their outboxes."""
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
            self._queue(self._builder.empty_batch(vote))

    def drain(self) -> None:
        with self._changing():
            self._drain()

    def abort(self, sequences: Collection[Sequence]) -> None:
        """End those that are unfinished, with every token that they have drawn."""
        with self._changing():
            self._settle(sequences)
            self._evict(
                [request_slot for request_slot, sequence in self._builder.sequences.items() if sequence in sequences]
            )
            for sequence in sequences:
                self._waiting.pop(sequence, None)
                if sequence in self._sequences:
                    sequence.finish_reason = "abort"
                    self._hand_over(sequence)

    def drop(self, sequences: Collection[Sequence]) -> None:
        """`abort` for sequences that nobody wants, which stay dropped even if it is interrupted."""
        self._sequences = {sequence: None for sequence in self._sequences if sequence not in sequences}
        self.abort(sequences)

    def suspend(self) -> None:
        """Put every running sequence back in the queue, whole, and forget all that was computed from the weights."""
        self.taking_turns.clear()
        with self._changing():
            self._suspend()

    def forget_cache(self) -> None:
        """Safe at any point. A running sequence starts again from its last saved token, with the same draws."""
        if self._torn or not self._fresh:
            self._torn = True
            self._forget()
            self._torn = False

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if self._torn:
            self._builder.salvage()
            self.forget_cache()
        self._clock, self._torn = time.perf_counter(), True
        yield
        self._torn = False

    def _drain(self) -> None:
        while self._running:
            self._collect()

    def _settle(self, sequences: Collection[Sequence]) -> None:
        """Afterwards nothing is under way for these."""
        self._drain()

    def _suspend(self) -> None:
        if not self._fresh:
            self._drain()
            self._builder.leave(self._started())
            self._forget()

    def _forget(self) -> None:
        for sequence in list(self._sequences):
            sequence.group.pages, sequence.group.admitted = [], 0
            if sequence.finish_reason:
                self._hand_over(sequence)
        self._waiting = OrderedDict(self._sequences)
        self._start_afresh()

    def _hand_over(self, sequence: Sequence) -> None:
        sequence.group.outbox.append(sequence)
        self._sequences.pop(sequence, None)

    def _start_afresh(self) -> None:
        backend, step_sync, limits = self._backend, self._step_sync, self._backend.limits
        self._pool = KVCacheManager(lambda pages: step_sync.fewest_pages(backend.grow_cache(pages)), limits.page_bytes)
        self._builder = BatchBuilder(limits, self._spec)
        self._running: deque[tuple[Batch, Callable[[], SamplerOutput | None]]] = deque()
        self._admission_delay, self._fresh = 0, True

    def _step(self) -> None:
        self._admit()
        if self._make_room():
            self._launch(self._builder.decode_batch())
        elif self._running:
            self._collect()

    def _admit(self) -> None:
        self._admission_delay -= 1
        if not self._waiting or (self._admission_delay > 0 and self._builder.sequences):
            return
        self._prefill(self._admit_waiting())
        if self._waiting:
            self._admission_delay = ADMISSION_INTERVAL
            if not self._builder.sequences:
                sequence = next(iter(self._waiting))
                pages = pages_for(len(sequence.group.prefix)) + pages_for(len(sequence.tokens) + 1)
                raise too_large(f"prompt {sequence.group.prompt_index}", sequence, pages, self._pool)

    def _admit_waiting(self) -> Iterator[Uncached]:
        """Lazily, so that the first prefill step runs while the others are admitted."""
        spare = self._builder.pages_wanted(HORIZON)
        while self._waiting and self._builder.vacant:
            sequence = next(iter(self._waiting))
            done = len(sequence.tokens)
            spare += pages_for(min(done + HORIZON, sequence.budget)) - pages_for(done)
            uncached = self._allocate(sequence, spare if self._builder.sequences else 0)
            if uncached is None:
                return
            del self._waiting[sequence]
            yield uncached

    def _prefill(self, admitted: Iterable[Uncached]) -> None:
        self._compute(run for uncached in admitted for run in self._start(uncached))

    def _start(self, uncached: Uncached) -> Uncached:
        self._builder.start(uncached.own.request_slot)
        return uncached

    def _compute(self, runs: Iterable[Run]) -> None:
        for step in in_steps(runs, self._backend.limits.prefill_tokens):
            self._launch(self._builder.prefill_batch(step))

    def _allocate(self, sequence: Sequence, spare: int) -> Uncached | None:
        """Give a sequence a request slot and pages, if there is room."""
        group, prefix, done = sequence.group, sequence.group.prefix, len(sequence.tokens)
        root, inputs = sequence.root, sequence.inputs()[:-1]
        if not group.admitted:
            group.pages = self._pool.hold_cached(root, group.cache_keys[:-1])
        cached = min(len(group.pages) * PAGE_SIZE, len(prefix))
        own, kept = self._pool.claim(sequence.own_root, inputs, sequence.parked_lengths()) if done else ([], 0)
        if not self._pool.reserve(pages_for(len(prefix)) - len(group.pages) + pages_for(done + 1) - len(own), spare):
            self._pool.park(sequence.own_root, inputs[:kept], own)
            self._let_go_if_unused(group)
            return None
        self._pool.hold_rest(root, group.cache_keys[:-1], group.pages)
        group.admitted += 1
        own += self._pool.take(pages_for(done) - len(own))
        self._pool.share(sequence.own_root, inputs, own[: done // PAGE_SIZE])  # with other branches of this turn
        request_slot = self._builder.admit(sequence, own)
        self._stats.prefix_hit_tokens += cached + kept
        rest = Run(request_slot, inputs[kept:], len(prefix) + kept, len(group.pages) * PAGE_SIZE + kept)
        return Uncached(Run(request_slot, prefix[cached:], cached, cached), rest)

    def _make_room(self) -> bool:
        """Give a page to each sample that has filled its last, preempting the latest arrivals if need be."""
        while not self._pool.reserve(len(short := self._builder.short_of_a_page())):
            self._free_pages()
        if len(short):
            self._builder.add_pages(short, self._pool.take(len(short)))
        return len(self._builder.decoding) > 0

    def _free_pages(self) -> None:
        if self._running:
            self._drain()  # samples may have ended, and a preempted one must not have a step under way
        else:
            (sequence,) = self._evict([int(self._builder.decoding[-1])])
            self._waiting[sequence] = None
            self._waiting.move_to_end(sequence, last=False)
            self._stats.preemptions += 1
            self._admission_delay = ADMISSION_INTERVAL

    def _launch(self, batch: Batch) -> None:
        self._queue(self._step_sync.vote(batch))

    def _queue(self, batch: Batch) -> None:
        if batch.vote:
            self._stats.count_step(batch.vote)
        self._running.append((batch, self._backend.run(batch)))
        if len(self._running) > self._backend.limits.lag:
            self._collect()

    def _collect(self) -> None:
        batch, wait = self._running.popleft()
        drawn = wait()
        count, ended = self._builder.record(batch, drawn, self.version)
        before, self._clock = self._clock, time.perf_counter()
        if drawn is None:
            self._stats.prefill_tokens += len(batch.token_ids)
            self._stats.prefill_seconds += self._clock - before if len(batch.token_ids) else 0
            return
        self._stats.generated_tokens += count
        self._stats.decode_seconds += self._clock - before
        if ended:
            self._stats.samples += len(ended)
            for sequence in self._evict(ended):
                self._hand_over(sequence)

    def _started(self) -> list[int]:
        return list(self._builder.sequences)

    def _evict(self, request_slots: list[int]) -> list[Sequence]:
        sequences = []
        for sequence, own_pages in self._builder.leave(request_slots):
            used = pages_for(len(sequence.tokens))
            self._pool.park(sequence.own_root, sequence.inputs()[:-1], own_pages[:used])
            self._pool.give_back(own_pages[used:])
            sequence.group.admitted -= 1
            self._let_go_if_unused(sequence.group)
            sequences.append(sequence)
        return sequences

    def _let_go_if_unused(self, group: SequenceGroup) -> None:
        if not group.admitted:
            self._pool.let_go(group.pages)
            group.pages = []


def too_large(name: str, sequence: Sequence, pages: int, pool: KVCacheManager) -> DeviceMemoryError:
    tokens = len(sequence.group.prompt_ids) + len(sequence.tokens)
    return DeviceMemoryError(
        f"{name} needs cache for {tokens} tokens, which take {pages} pages, but there is memory for only "
        f"{pool.capacity}: free some on the device, or raise max_memory"
    )
