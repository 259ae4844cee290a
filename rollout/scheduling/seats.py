"""The running samples, as arrays by seat, and the batches that are made from them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rollout.scheduling.gallery import Gallery
from rollout.scheduling.jobs import TOKEN, Group, IdRules, Job
from rollout.scheduling.records import Records
from rollout.scheduling.streams import uniform_pairs
from rollout_kernels.backend import Limits
from rollout_kernels.batch import (
    BROKEN,
    PAGE_SIZE,
    PREVIOUS_TOKEN,
    Batch,
    Drawn,
    Ints,
    Sampling,
    Spans,
    Vote,
    pages_for,
    places_in_runs,
)
from rollout_kernels.model import ModelSpec

_NONE = np.empty(0, np.int32)
_NO_SPANS = Spans(*[_NONE] * len(Spans._fields))

Ending = tuple[str | None, int | str | None]  # the finish reason and the stop reason
_GOING_ON = None, None


class Run(NamedTuple):
    """Adjacent tokens of one seat that are to be prefilled."""

    seat: int
    token_ids: Ints
    position: int
    slot: int

    def split(self, count: int) -> tuple["Run", "Run"]:
        rest = Run(self.seat, self.token_ids[count:], self.position + count, self.slot + count)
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


class Seats:
    """A step costs a fixed number of NumPy calls; Python visits a sample only when it sits down or leaves."""

    def __init__(self, limits: Limits, spec: ModelSpec) -> None:
        count = limits.seats
        self._gallery = Gallery(spec.vision, count, limits.prefill_tokens) if spec.vision else None
        self._routing = spec.routing
        self.jobs: dict[int, Job] = {}  # in order of arrival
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
        self._closers = np.zeros(spec.vocab_size, bool)  # tokens that may complete some seat's stop string
        self._watched: set[tuple[str, ...]] = set()
        self._routed = np.zeros(count, bool)
        self._tokens, self._routes = Records(), Records()  # a token is kept in the slot of the one before it
        self._planned_steps = self._recorded_steps = 0
        self._endings: dict[int, Ending] = {}  # by seat, until it is left
        self._first_step = np.zeros(count, np.int64)  # earlier steps' rows for the seat are its last occupant's

    @property
    def decoding(self) -> Ints:
        """The seats in the next decode step."""
        if self._arrivals:
            self._decoding = np.concatenate([self._decoding, np.array(self._arrivals, np.int32)])
            self._arrivals = []
        return self._decoding

    def sit(self, job: Job, own_pages: list[int]) -> int:
        if len(self._rule_starts) + len(self._watched) > 4 * len(self.jobs):  # most are left from earlier jobs
            self._rule_starts, self._id_lists, self._watched, self._closers[:] = {}, _NONE, set(), False
            for seat, seated in self.jobs.items():
                self._follow_rules(seat, seated.group)
        seat = self.vacant.pop()
        group, params = job.group, job.group.params
        pages = group.pages + own_pages
        self._page_table[seat, : len(pages)] = pages
        self._changed.append(np.arange(len(pages), dtype=np.int32) + seat * self._page_table.shape[1])
        self._floats[:, seat] = params.temperature, params.top_p, params.min_p
        self._ints[:2, seat] = min(params.top_k, 2**31 - 1), min(job.turn_start + params.min_tokens, job.budget)
        self._follow_rules(seat, group)
        self._keys[seat], self._prefix[seat], self._budget[seat] = job.key, len(group.prefix), job.budget
        self._planned[seat] = self._drawn[seat] = len(job.tokens)
        self._next_id[seat], self._routed[seat] = job.inputs()[-1], job.routes is not None
        if self._gallery:
            self._gallery.sit(seat, group.images)
        self.jobs[seat] = job
        return seat

    def start(self, seat: int) -> None:
        """It joins the decode steps. Its prefill must be queued before the next."""
        self._arrivals.append(seat)

    def note_routes(self, pages: Ints, routes: np.ndarray) -> None:
        """Those of the first slots of these pages, which no step here computed."""
        slots = np.arange(len(routes), dtype=np.int32)
        self._routes.write(pages[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE, routes)

    def leave(self, seats: list[int]) -> list[tuple[Job, list[int]]]:
        """Each seat's job, with its tokens brought up to date, and its own pages."""
        left = []
        for seat in seats:
            job = self._save(seat, int(self._drawn[seat]), self._endings.pop(seat, _GOING_ON))
            left.append((job, self.own_pages(seat)))
            self._first_step[seat] = self._planned_steps
            self.vacant.append(seat)
            del self.jobs[seat]
        gone = np.zeros(len(self._keys), bool)
        gone[seats] = True
        self._decoding = self.decoding[~gone[self.decoding]]
        return left

    def own_pages(self, seat: int) -> list[int]:
        return self._page_table[seat, pages_for(self._prefix[seat]) :][: pages_for(self._planned[seat])].tolist()

    def salvage(self) -> None:
        """After an exception at any point: save each job's tokens but the last, which may have ended it unnoticed."""
        for seat, job in self.jobs.items():
            if (count := int(self._drawn[seat]) - 1) > len(job.tokens):
                self._save(seat, count, _GOING_ON)

    def short_of_a_page(self) -> Ints:
        return self.decoding[self._planned[self.decoding] % PAGE_SIZE == 0]

    def add_pages(self, seats: Ints, pages: list[int]) -> None:
        columns = pages_for(self._prefix[seats]) + self._planned[seats] // PAGE_SIZE
        self._page_table[seats, columns] = pages
        self._changed.append(seats * self._page_table.shape[1] + columns)

    def pages_wanted(self, horizon: int) -> int:
        """How many more pages the seated samples can need in that many steps."""
        seats = np.fromiter(self.jobs, np.int32)
        planned = self._planned[seats]
        return int((pages_for(np.minimum(planned + horizon, self._budget[seats])) - pages_for(planned)).sum())

    def prefill_batch(self, runs: list[Run]) -> Batch:
        seat, position, slot, count = np.array([(r.seat, r.position, r.slot, len(r.token_ids)) for r in runs], "i4").T
        first = np.cumsum(count, dtype=np.int32) - count
        within = places_in_runs(count)
        spans = Spans(first, count, seat, np.zeros_like(seat), slot + count, self._prefix[seat])
        token_ids = np.concatenate([run.token_ids for run in runs])
        positions, slots = np.repeat(position, count) + within, np.repeat(slot, count) + within
        return self._batch(token_ids, positions, np.repeat(seat, count), slots, spans, _NO_SPANS, None)

    def decode_batch(self) -> Batch:
        seats = self.decoding
        prefix, planned, token_ids = self._prefix[seats], self._planned[seats], self._next_id[seats]
        prefix_pages = pages_for(prefix)
        slots = prefix_pages * PAGE_SIZE + planned

        # Neighbours whose prefixes end in the same page have the same prefix, whichever calls they came from.
        last_page = np.where(prefix > 0, self._page_table[seats, prefix_pages - 1], -1 - seats)
        edges = np.flatnonzero(np.concatenate([[True], last_page[1:] != last_page[:-1], [True]])).astype(np.int32)
        sizes = edges[1:] - edges[:-1]
        first = edges[:-1][sizes > 1]
        shared = Spans(first, sizes[sizes > 1], seats[first], np.zeros_like(first), prefix[first], prefix[first])
        start = prefix_pages * PAGE_SIZE * np.repeat(sizes > 1, sizes)
        spans = Spans(np.arange(len(seats), dtype=np.int32), np.ones_like(seats), seats, start, slots + 1, prefix)

        temperature, top_p, min_p = self._floats[:, seats]
        top_k, min_tokens, ban_start, stop_start, stop_end = self._ints[:, seats]
        ban_end = np.where(planned < min_tokens, stop_end, stop_start)
        draws = uniform_pairs(self._keys[seats], planned)
        sampling = Sampling(temperature, top_p, min_p, *draws, top_k, ban_start, ban_end, stop_start, stop_end)

        self._planned[seats] = planned + 1
        self._next_id[seats] = PREVIOUS_TOKEN
        self._decoding = seats[planned + 1 < self._budget[seats]]
        return self._batch(token_ids, prefix + planned, seats, slots, spans, shared, sampling)

    def empty_batch(self, vote: Vote) -> Batch:
        return Batch(
            _NONE, _NONE, _NONE, _NONE, _NO_SPANS, _NO_SPANS, self._page_table, _NONE, self._id_lists, None, vote
        )

    def record(self, batch: Batch, drawn: Drawn | None, version: int) -> tuple[int, list[int]]:
        """Keep the oldest running step's answer. Returns how many tokens it drew, and the seats whose jobs it ended."""
        if not len(batch.token_ids):
            return 0, []
        current = self._first_step[batch.seats] <= self._recorded_steps
        self._recorded_steps += 1
        rows = np.flatnonzero(current if drawn is None else current & (drawn.token_ids >= 0))
        seats, slots = batch.seats[rows], batch.cache_slots[rows]
        if batch.routes is not None:
            self._routes.write(slots, batch.routes[rows])
        if drawn is None:
            return 0, []
        tokens = np.empty(len(rows), TOKEN)
        tokens["id"], tokens["logprob"], tokens["sampling_logprob"] = (values[rows] for values in drawn)
        tokens["version"] = version
        self._tokens.write(slots, tokens)
        self._drawn[seats] += 1

        ids = tokens["id"]
        may_end = (self._drawn[seats] == self._budget[seats]) | np.isin(ids, self._id_lists) | self._closers[ids]
        pairs = zip(seats[may_end].tolist(), ids[may_end].tolist(), strict=True)
        faulty = current & (drawn.token_ids <= BROKEN)
        broken = batch.seats[faulty].tolist()
        for seat, code in zip(broken, drawn.token_ids[faulty].tolist(), strict=True):
            self._endings[seat] = "broken" if code == BROKEN else "beyond_limit", None
        return len(rows), [seat for seat, token in pairs if self._ends(seat, token)] + broken

    def _ends(self, seat: int, token: int) -> bool:
        job, count = self.jobs[seat], int(self._drawn[seat])
        strings = job.group.stop_strings
        reason: int | str | None = None
        if token in job.group.rules.stopping:
            reason = token
        elif strings and strings.closers[token] and count > job.turn_start + job.group.params.min_tokens:
            recent = self._tokens_of(seat, max(count - strings.window, job.turn_start), count)
            reason = strings.completed_by_last(recent["id"].tolist())
        if reason is not None or count == job.budget:
            self._endings[seat] = "length" if reason is None else "stop", reason
        return seat in self._endings

    def _save(self, seat: int, count: int, ending: Ending) -> Job:
        job = self.jobs[seat]
        tokens, routes, prefix = self._tokens_of(seat, 0, count), job.routes, len(job.group.prefix)
        if routes is not None:
            positions = np.arange(len(routes), prefix + count)
            slots = positions + (positions >= prefix) * (-prefix % PAGE_SIZE)
            routes = self._routes.after(routes, self._page_table[seat], slots)
        job.tokens, job.routes, (job.finish_reason, job.stop_reason) = tokens, routes, ending  # Ctrl-C cannot part them
        return job

    def _tokens_of(self, seat: int, first: int, end: int) -> np.ndarray:
        saved, pages = self.jobs[seat].tokens, self._page_table[seat, pages_for(self._prefix[seat]) :]
        return self._tokens.after(saved[first:], pages, np.arange(max(first, len(saved)), end))

    def _follow_rules(self, seat: int, group: Group) -> None:
        rules, strings = group.rules, group.stop_strings
        if rules not in self._rule_starts:
            self._rule_starts[rules] = len(self._id_lists)
            self._id_lists = np.concatenate([self._id_lists, np.array(rules.suppressed + rules.stopping, np.int32)])
        stop_start = self._rule_starts[rules] + len(rules.suppressed)
        self._ints[2:, seat] = self._rule_starts[rules], stop_start, stop_start + len(rules.stopping)
        if strings and strings.strings not in self._watched:
            self._watched.add(strings.strings)
            self._closers |= strings.closers

    def _batch(
        self, ids: Ints, positions: Ints, seats: Ints, slots: Ints, own: Spans, shared: Spans, sampling: Sampling | None
    ) -> Batch:
        cache_slots = self._page_table[seats, slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
        changed = np.unique(np.concatenate(self._changed)) if self._changed else _NONE
        self._changed = []
        self._planned_steps += 1
        routes = visuals = None
        if self._gallery:
            visuals = self._gallery.plan(seats, positions, lambda seat: self.jobs[seat].group.images)
            positions = positions + self._gallery.offsets[seats]
        if self._routing and self._routed[seats].any():
            routes = np.empty((len(ids), self._routing.layers, self._routing.top_k), np.int16)
        tables = self._page_table, changed, self._id_lists
        return Batch(ids, positions, seats, cache_slots, own, shared, *tables, sampling, routes=routes, visuals=visuals)
