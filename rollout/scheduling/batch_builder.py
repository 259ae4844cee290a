"""The running samples, as arrays by request slot, and the batches that are made from them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rollout.scheduling.encoder_cache import EncoderCache
from rollout.scheduling.records import Records
from rollout.scheduling.rng import uniform_pairs
from rollout.scheduling.sequence import TOKEN, IdRules, Sequence, SequenceGroup
from rollout_kernels.interface.backend import Limits
from rollout_kernels.interface.batch import (
    BROKEN,
    PAGE_SIZE,
    PREVIOUS_TOKEN,
    Batch,
    Ints,
    SamplerOutput,
    Sampling,
    Spans,
    Vote,
    pages_for,
    places_in_runs,
)
from rollout_kernels.interface.model import ModelSpec

_NONE = np.empty(0, np.int32)
_NO_SPANS = Spans(*[_NONE] * len(Spans._fields))

Ending = tuple[str | None, int | str | None]  # the finish reason and the stop reason
_GOING_ON = None, None


class Run(NamedTuple):
    """Adjacent tokens of one request slot that are to be prefilled."""

    request_slot: int
    token_ids: Ints
    position: int
    slot: int

    def split(self, count: int) -> tuple["Run", "Run"]:
        rest = Run(self.request_slot, self.token_ids[count:], self.position + count, self.slot + count)
        return self._replace(token_ids=self.token_ids[:count]), rest


def in_steps(runs: Iterable[Run], tokens: int) -> Iterator[list[Run]]:
    """Cut into steps of that many tokens, except for the last."""
    step, room = [], tokens
    for run in runs:
        while len(run.token_ids):
            part, run = run.split(room)
            step.append(part)
            room -= len(part.token_ids)
            if not room:
                yield step
                step, room = [], tokens
    if step:
        yield step


class BatchBuilder:
    """A step costs a fixed number of NumPy calls; Python visits a sample only when it is admitted or leaves."""

    def __init__(self, limits: Limits, spec: ModelSpec) -> None:
        count = limits.request_slots
        self._encoder_cache = EncoderCache(spec.vision, count, limits.prefill_tokens) if spec.vision else None
        self._routing = spec.routing
        self.sequences: dict[int, Sequence] = {}  # in order of arrival
        self.vacant = list(range(count - 1, -1, -1))
        self._decoding = _NONE  # in order of arrival, so that a group's samples are adjacent
        self._arrivals: list[int] = []
        self._page_table = np.zeros((count, spec.max_pages), np.int32)
        self._changed: list[Ints] = []
        self._floats = np.zeros((3, count), np.float32)
        self._ints = np.zeros((5, count), np.int32)
        self._keys = np.zeros(count, np.uint64)
        # `_planned` counts a sample's tokens, those of steps still running included; `_drawn` leaves those out.
        self._prefix, self._budget, self._planned, self._drawn, self._next_id = np.zeros((5, count), np.int32)
        self._rule_starts: dict[IdRules, int] = {}
        self._id_lists = _NONE
        self._closers = np.zeros(spec.vocab_size, bool)  # tokens that may complete some request slot's stop string
        self._watched: set[tuple[str, ...]] = set()
        self._routed = np.zeros(count, bool)
        self._tokens, self._routes = Records(), Records()  # a token is kept in the slot of the one before it
        self._planned_steps = self._recorded_steps = 0
        self._endings: dict[int, Ending] = {}  # by request slot, until it is left
        self._first_step = np.zeros(count, np.int64)  # earlier steps' rows for the request slot are its last occupant's

    @property
    def decoding(self) -> Ints:
        """The request slots in the next decode step."""
        if self._arrivals:
            self._decoding = np.concatenate([self._decoding, np.array(self._arrivals, np.int32)])
            self._arrivals = []
        return self._decoding

    def admit(self, sequence: Sequence, own_pages: list[int]) -> int:
        if len(self._rule_starts) + len(self._watched) > 4 * len(
            self.sequences
        ):  # most are left from earlier sequences
            self._rule_starts, self._id_lists, self._watched, self._closers[:] = {}, _NONE, set(), False
            for request_slot, admitted in self.sequences.items():
                self._follow_rules(request_slot, admitted.group)
        request_slot = self.vacant.pop()
        group, params = sequence.group, sequence.group.params
        pages = group.pages + own_pages
        self._page_table[request_slot, : len(pages)] = pages
        self._changed.append(np.arange(len(pages), dtype=np.int32) + request_slot * self._page_table.shape[1])
        self._floats[:, request_slot] = params.temperature, params.top_p, params.min_p
        self._ints[:2, request_slot] = (
            min(params.top_k, 2**31 - 1),
            min(sequence.turn_start + params.min_tokens, sequence.budget),
        )
        self._follow_rules(request_slot, group)
        self._keys[request_slot], self._prefix[request_slot], self._budget[request_slot] = (
            sequence.key,
            len(group.prefix),
            sequence.budget,
        )
        self._planned[request_slot] = self._drawn[request_slot] = len(sequence.tokens)
        self._next_id[request_slot], self._routed[request_slot] = sequence.inputs()[-1], sequence.routes is not None
        if self._encoder_cache:
            self._encoder_cache.admit(request_slot, group.images)
        self.sequences[request_slot] = sequence
        return request_slot

    def start(self, request_slot: int) -> None:
        """It joins the decode steps. Its prefill must be queued before the next."""
        self._arrivals.append(request_slot)

    def note_routes(self, pages: Ints, routes: np.ndarray) -> None:
        """Those of the first slots of these pages, which no step here computed."""
        slots = np.arange(len(routes), dtype=np.int32)
        self._routes.write(pages[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE, routes)

    def leave(self, request_slots: list[int]) -> list[tuple[Sequence, list[int]]]:
        """Each request slot's sequence, with its tokens brought up to date, and its own pages."""
        left = []
        for request_slot in request_slots:
            sequence = self._save(
                request_slot, int(self._drawn[request_slot]), self._endings.pop(request_slot, _GOING_ON)
            )
            left.append((sequence, self.own_pages(request_slot)))
            self._first_step[request_slot] = self._planned_steps
            self.vacant.append(request_slot)
            del self.sequences[request_slot]
        gone = np.zeros(len(self._keys), bool)
        gone[request_slots] = True
        self._decoding = self.decoding[~gone[self.decoding]]
        return left

    def own_pages(self, request_slot: int) -> list[int]:
        return self._page_table[request_slot, pages_for(self._prefix[request_slot]) :][
            : pages_for(self._planned[request_slot])
        ].tolist()

    def salvage(self) -> None:
        """After an exception: save each sequence's tokens but the last, which may have ended it unnoticed."""
        for request_slot, sequence in self.sequences.items():
            if (count := int(self._drawn[request_slot]) - 1) > len(sequence.tokens):
                self._save(request_slot, count, _GOING_ON)

    def short_of_a_page(self) -> Ints:
        return self.decoding[self._planned[self.decoding] % PAGE_SIZE == 0]

    def add_pages(self, request_slots: Ints, pages: list[int]) -> None:
        columns = pages_for(self._prefix[request_slots]) + self._planned[request_slots] // PAGE_SIZE
        self._page_table[request_slots, columns] = pages
        self._changed.append(request_slots * self._page_table.shape[1] + columns)

    def pages_wanted(self, horizon: int) -> int:
        """How many more pages the admitted samples can need in that many steps."""
        request_slots = np.fromiter(self.sequences, np.int32)
        planned = self._planned[request_slots]
        return int((pages_for(np.minimum(planned + horizon, self._budget[request_slots])) - pages_for(planned)).sum())

    def prefill_batch(self, runs: list[Run]) -> Batch:
        request_slot, position, slot, count = np.array(
            [(r.request_slot, r.position, r.slot, len(r.token_ids)) for r in runs], "i4"
        ).T
        first = np.cumsum(count, dtype=np.int32) - count
        within = places_in_runs(count)
        spans = Spans(first, count, request_slot, np.zeros_like(request_slot), slot + count, self._prefix[request_slot])
        token_ids = np.concatenate([run.token_ids for run in runs])
        positions, slots = np.repeat(position, count) + within, np.repeat(slot, count) + within
        return self._batch(token_ids, positions, np.repeat(request_slot, count), slots, spans, _NO_SPANS, None)

    def decode_batch(self) -> Batch:
        request_slots = self.decoding
        prefix, planned, token_ids = (
            self._prefix[request_slots],
            self._planned[request_slots],
            self._next_id[request_slots],
        )
        prefix_pages = pages_for(prefix)
        slots = prefix_pages * PAGE_SIZE + planned

        # Neighbours whose prefixes end in the same page have the same prefix, whichever calls they came from.
        last_page = np.where(prefix > 0, self._page_table[request_slots, prefix_pages - 1], -1 - request_slots)
        edges = np.flatnonzero(np.concatenate([[True], last_page[1:] != last_page[:-1], [True]])).astype(np.int32)
        sizes = edges[1:] - edges[:-1]
        first = edges[:-1][sizes > 1]
        shared = Spans(
            first, sizes[sizes > 1], request_slots[first], np.zeros_like(first), prefix[first], prefix[first]
        )
        start = prefix_pages * PAGE_SIZE * np.repeat(sizes > 1, sizes)
        spans = Spans(
            np.arange(len(request_slots), dtype=np.int32),
            np.ones_like(request_slots),
            request_slots,
            start,
            slots + 1,
            prefix,
        )

        temperature, top_p, min_p = self._floats[:, request_slots]
        top_k, min_tokens, ban_start, stop_start, stop_end = self._ints[:, request_slots]
        ban_end = np.where(planned < min_tokens, stop_end, stop_start)
        draws = uniform_pairs(self._keys[request_slots], planned)
        sampling = Sampling(temperature, top_p, min_p, *draws, top_k, ban_start, ban_end, stop_start, stop_end)

        self._planned[request_slots] = planned + 1
        self._next_id[request_slots] = PREVIOUS_TOKEN
        self._decoding = request_slots[planned + 1 < self._budget[request_slots]]
        return self._batch(token_ids, prefix + planned, request_slots, slots, spans, shared, sampling)

    def empty_batch(self, vote: Vote) -> Batch:
        return Batch(
            _NONE, _NONE, _NONE, _NONE, _NO_SPANS, _NO_SPANS, self._page_table, _NONE, self._id_lists, None, vote
        )

    def record(self, batch: Batch, drawn: SamplerOutput | None, version: int) -> tuple[int, list[int]]:
        """Keep the oldest running step's answer. Returns how many tokens it drew, and the request slots that ended."""
        if not len(batch.token_ids):
            return 0, []
        current = self._first_step[batch.request_slots] <= self._recorded_steps
        self._recorded_steps += 1
        rows = np.flatnonzero(current if drawn is None else current & (drawn.token_ids >= 0))
        request_slots, slots = batch.request_slots[rows], batch.cache_slots[rows]
        if batch.routes is not None:
            self._routes.write(slots, batch.routes[rows])
        if drawn is None:
            return 0, []
        tokens = np.empty(len(rows), TOKEN)
        tokens["id"], tokens["logprob"], tokens["sampling_logprob"] = (values[rows] for values in drawn)
        tokens["version"] = version
        self._tokens.write(slots, tokens)
        self._drawn[request_slots] += 1

        ids = tokens["id"]
        may_end = (
            (self._drawn[request_slots] == self._budget[request_slots])
            | np.isin(ids, self._id_lists)
            | self._closers[ids]
        )
        pairs = zip(request_slots[may_end].tolist(), ids[may_end].tolist(), strict=True)
        faulty = current & (drawn.token_ids <= BROKEN)
        broken = batch.request_slots[faulty].tolist()
        for request_slot, code in zip(broken, drawn.token_ids[faulty].tolist(), strict=True):
            self._endings[request_slot] = "broken" if code == BROKEN else "beyond_limit", None
        return len(rows), [request_slot for request_slot, token in pairs if self._ends(request_slot, token)] + broken

    def _ends(self, request_slot: int, token: int) -> bool:
        sequence, count = self.sequences[request_slot], int(self._drawn[request_slot])
        strings = sequence.group.stop_strings
        reason: int | str | None = None
        if token in sequence.group.rules.stopping:
            reason = token
        elif strings and strings.closers[token] and count > sequence.turn_start + sequence.group.params.min_tokens:
            recent = self._tokens_of(request_slot, max(count - strings.window, sequence.turn_start), count)
            reason = strings.completed_by_last(recent["id"].tolist())
        if reason is not None or count == sequence.budget:
            self._endings[request_slot] = "length" if reason is None else "stop", reason
        return request_slot in self._endings

    def _save(self, request_slot: int, count: int, ending: Ending) -> Sequence:
        sequence = self.sequences[request_slot]
        tokens, routes, prefix = self._tokens_of(request_slot, 0, count), sequence.routes, len(sequence.group.prefix)
        if routes is not None:
            positions = np.arange(len(routes), prefix + count)
            slots = positions + (positions >= prefix) * (-prefix % PAGE_SIZE)
            routes = self._routes.after(routes, self._page_table[request_slot], slots)
        sequence.tokens, sequence.routes, (sequence.finish_reason, sequence.stop_reason) = (
            tokens,
            routes,
            ending,
        )  # Ctrl-C cannot part them
        return sequence

    def _tokens_of(self, request_slot: int, first: int, end: int) -> np.ndarray:
        saved, pages = (
            self.sequences[request_slot].tokens,
            self._page_table[request_slot, pages_for(self._prefix[request_slot]) :],
        )
        return self._tokens.after(saved[first:], pages, np.arange(max(first, len(saved)), end))

    def _follow_rules(self, request_slot: int, group: SequenceGroup) -> None:
        rules, strings = group.rules, group.stop_strings
        if rules not in self._rule_starts:
            self._rule_starts[rules] = len(self._id_lists)
            self._id_lists = np.concatenate([self._id_lists, np.array(rules.suppressed + rules.stopping, np.int32)])
        stop_start = self._rule_starts[rules] + len(rules.suppressed)
        self._ints[2:, request_slot] = self._rule_starts[rules], stop_start, stop_start + len(rules.stopping)
        if strings and strings.strings not in self._watched:
            self._watched.add(strings.strings)
            self._closers |= strings.closers

    def _batch(
        self,
        ids: Ints,
        positions: Ints,
        request_slots: Ints,
        slots: Ints,
        own: Spans,
        shared: Spans,
        sampling: Sampling | None,
    ) -> Batch:
        cache_slots = self._page_table[request_slots, slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
        changed = np.unique(np.concatenate(self._changed)) if self._changed else _NONE
        self._changed = []
        self._planned_steps += 1
        routes = multimodal = None
        if self._encoder_cache:
            multimodal = self._encoder_cache.plan(
                request_slots, positions, lambda request_slot: self.sequences[request_slot].group.images
            )
            positions = positions + self._encoder_cache.offsets[request_slots]
        if self._routing and self._routed[request_slots].any():
            routes = np.empty((len(ids), self._routing.layers, self._routing.top_k), np.int16)
        tables = self._page_table, changed, self._id_lists
        return Batch(
            ids,
            positions,
            request_slots,
            cache_slots,
            own,
            shared,
            *tables,
            sampling,
            routes=routes,
            multimodal=multimodal,
        )
