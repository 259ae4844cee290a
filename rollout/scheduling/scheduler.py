"""Decides what each step runs: admission, chunked prefill beside decode, and preemption."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol
from weakref import WeakSet

import numpy as np

from rollout.errors import DeviceMemoryError
from rollout.scheduling.batch_builder import BatchBuilder
from rollout.scheduling.kv_cache import KVCacheManager
from rollout.scheduling.kv_connector import KVConnector
from rollout.scheduling.output_processor import OutputProcessor
from rollout.scheduling.request_slots import RequestSlots
from rollout.scheduling.sequence import Sequence
from rollout.stats import Stats
from rollout_kernels.interface.backend import Backend
from rollout_kernels.interface.batch import Batch, SamplerOutput, Vote
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import pages_for

HORIZON = 128  # when memory is short, admit only if every sample could then run this many more steps
ADMISSION_INTERVAL = 8  # and let room build up for this many steps before trying again
FEEDING_INTERVAL = 4  # while each call to `step` brings new sequences, only one in this many runs


class StepSync(Protocol):
    """Where a rank's plans depend on those of others."""

    def vote(self, batch: Batch) -> Vote | None:
        """Announce the next step. Returns the vote of the ranks that share experts."""

    def fewest_pages(self, pages: int) -> int:
        """On any rank of the tensor shard."""


class QueuedStep(NamedTuple):
    batch: Batch
    generations: np.ndarray  # of its rows' request slots
    wait: Callable[[], SamplerOutput]


class Scheduler:
    """Plans step t from the results of step t - lag - 1 exactly, so that batches never depend on timing.

    An exception may come at any point. All else is then built again from `_sequences`, before it is next used.
    """

    def __init__(self, backend: Backend, spec: ModelSpec, stats: Stats, sync: StepSync, connector: KVConnector) -> None:
        self.version = 0
        self.abandoned: list[Collection[Sequence]] = []  # of sessions that were collected, which can be at any point
        self.taking_turns: WeakSet[object] = WeakSet()  # open sessions that were given a sample in this phase
        self._backend, self._spec, self._stats, self._sync, self._connector = backend, spec, stats, sync, connector
        self._sequences: dict[Sequence, None] = {}  # until they are in their outboxes, in order of arrival
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._torn = self._fed = False
        self._feedings = 0  # calls to `step` in a row that came after an `add`
        self._start_afresh()

    @property
    def running(self) -> dict[Sequence, None]:
        return dict.fromkeys(self._slots.sequences.values())

    def add(self, sequences: list[Sequence]) -> None:
        with self._changing():
            if not self._sequences:
                self._kv_cache.exhausted = False  # the trainer may have made room since
            self._sequences.update(dict.fromkeys(sequences))
            self._fed = True
            for sequence in sequences:
                if sequence.finish_reason:
                    self._hand_over(sequence)
                else:
                    self._waiting[sequence] = None

    def step(self) -> None:
        """Admit whatever fits, and queue a step, or as many as its prefill takes. Ended sequences go to their outboxes.

        A caller that keeps adding sequences would start the last of them many steps late, and so end that much later.
        """
        while self.abandoned:
            self.drop(self.abandoned[0])
            del self.abandoned[0]
        self._feedings, self._fed = self._feedings + 1 if self._fed else 0, False
        if self._steps and self._feedings and self._feedings % FEEDING_INTERVAL != 1:
            return
        with self._changing():
            self._fresh = False
            self._kv_cache.thrifty = not self.taking_turns  # a turn that waits for its tool will need its pages
            try:
                self._step()
            except self._connector.failures:  # all that was drawn here is sound
                self._suspend()
                raise

    def serve(self, vote: Vote) -> None:
        """Queue a step with no tokens, in which this rank's experts work for the others."""
        with self._changing():
            self._fresh = False
            self._launch(self._builder.empty_batch(), vote)

    def drain(self) -> None:
        with self._changing():
            self._drain()

    def abort(self, sequences: Collection[Sequence]) -> None:
        """End those that are unfinished, with every token that they have drawn."""
        with self._changing():
            try:  # others may share the pages that are on their way
                while any(self._slots.sequences[slot] in sequences for slot in self._connector.waiting):
                    self._start(self._connector.finish_next())
            except self._connector.failures:  # the next step will meet it again
                self._suspend()
            self._prefill_all()
            self._drain()
            self._release([slot for slot, sequence in self._slots.sequences.items() if sequence in sequences])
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
            self._outputs.save_drawn(but_last=True)
            self.forget_cache()
        self._torn = True
        self._stats.start_clock()
        yield
        self._torn = False

    def _drain(self) -> None:
        while self._steps:
            self._collect()

    def _suspend(self) -> None:
        if not self._fresh:
            self._drain()
            self._outputs.save_drawn(but_last=False)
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
        backend, sync, limits = self._backend, self._sync, self._backend.limits
        self._kv_cache = KVCacheManager(lambda pages: sync.fewest_pages(backend.grow_cache(pages)), limits.page_bytes)
        self._slots = slots = RequestSlots(limits.request_slots, self._spec)
        self._builder, self._outputs = BatchBuilder(slots, limits, self._spec), OutputProcessor(slots)
        self._connector.reset(slots, self._outputs)
        self._steps: deque[QueuedStep] = deque()
        self._admission_delay, self._fresh = 0, True

    def _step(self) -> None:
        """It leaves no prefill queued, because the pages that are to hold it can already be found and shared."""
        self._start(self._connector.load(self._admit(), decoding=len(self._builder.decoding) > 0))
        if not self._builder.can_mix:
            self._prefill_all()
        while self._make_room():
            self._launch(self._builder.mixed_batch())
            if not self._builder.queued_tokens:
                return
        if self._steps:
            self._collect()

    def _admit(self) -> Iterator[int]:
        """Lazily, so that the first prefill step runs while the others are admitted."""
        slots = self._slots
        self._admission_delay -= 1
        if not self._waiting or (self._admission_delay > 0 and slots.sequences):
            return
        spare = slots.pages_wanted(HORIZON)
        while self._waiting and slots.vacant:
            sequence = next(iter(self._waiting))
            spare += sequence.own_pages_after(max(HORIZON, 1)) - sequence.own_pages_after(1)
            if not (allocated := self._kv_cache.allocate(sequence, spare if slots.sequences else 0)):
                break
            del self._waiting[sequence]
            self._stats.prefix_hit_tokens += allocated.computed
            self._outputs.admit(slot := slots.admit(sequence, *allocated), sequence)
            yield slot
        if self._waiting:
            self._admission_delay = ADMISSION_INTERVAL
            if not slots.sequences:
                raise self._too_large(next(iter(self._waiting)))

    def _start(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._builder.start(slot)
            while self._builder.queued_tokens >= self._backend.limits.prefill_tokens:
                self._launch(self._builder.prefill_batch())

    def _prefill_all(self) -> None:
        while self._builder.queued_tokens:
            self._launch(self._builder.prefill_batch())

    def _make_room(self) -> bool:
        """Give a page to each sequence that has filled its last, preempting the latest arrivals if need be.

        Returns whether any has a token to run.
        """
        while not self._kv_cache.reserve(len(short := self._slots.short_of_a_page(self._builder.decoding))):
            if self._connector.waiting or self._builder.queued_tokens:  # they are the latest
                self._start(self._connector.finish_next() if self._connector.waiting else [])
                self._prefill_all()
            elif self._steps:
                self._drain()  # some may have ended, and a preempted one must not have a step under way
            else:
                (sequence,) = self._release([int(self._builder.decoding[-1])])
                self._waiting[sequence] = None
                self._waiting.move_to_end(sequence, last=False)
                self._stats.preemptions += 1
                self._admission_delay = ADMISSION_INTERVAL
        if len(short):
            self._slots.add_pages(short, self._kv_cache.take(len(short)))
        return self._builder.queued_tokens + len(self._builder.decoding) > 0

    def _launch(self, batch: Batch, vote: Vote | None = None) -> None:
        self._connector.save(batch)
        batch.vote = vote or self._sync.vote(batch)
        if batch.vote:
            self._stats.count_step(batch.vote)
        self._steps.append(QueuedStep(batch, self._slots.generations[batch.request_slots], self._backend.run(batch)))
        if len(self._steps) > self._backend.limits.lag:
            self._collect()

    def _collect(self) -> None:
        batch, generations, wait = self._steps.popleft()
        current = self._slots.generations[batch.request_slots] == generations
        count, ended = self._outputs.record(batch, current, wait(), self.version)
        self._stats.count_tokens(len(batch.token_ids) - batch.output_count, batch.output_count, generated=count)
        if ended:
            self._stats.samples += len(ended)
            for sequence in self._release(ended):
                self._hand_over(sequence)

    def _release(self, slots: list[int]) -> list[Sequence]:
        """Their sequences, brought up to date."""
        sequences = []
        for slot in slots:
            self._outputs.save(slot)
            sequence, own_pages = self._slots.leave(slot)
            self._kv_cache.free(sequence, own_pages)
            sequences.append(sequence)
        self._builder.remove(slots)
        return sequences

    def _too_large(self, sequence: Sequence) -> DeviceMemoryError:
        group = sequence.group
        name = f"prompt {group.prompt_index}" if sequence.budget else "a prompt"  # one from another engine has no index
        return DeviceMemoryError(
            f"{name} needs cache for {len(group.prompt_ids) + len(sequence.tokens)} tokens, which "
            f"take {pages_for(len(group.prefix)) + sequence.own_pages_after(1)} pages, but there is memory for only "
            f"{self._kv_cache.capacity}: free some on the device, or raise max_memory"
        )
