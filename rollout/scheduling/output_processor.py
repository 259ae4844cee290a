"""Keeps what the steps answer, and finds the sequences that have ended."""

import numpy as np

from rollout.scheduling.request_slots import RequestSlots
from rollout.scheduling.sequence import TOKEN, Sequence
from rollout_kernels.interface.batch import Batch, SamplerOutput
from rollout_kernels.interface.sequence_table import BROKEN, PAGE_SIZE, Ints, cache_slots_of, slots_of

Ending = tuple[str | None, int | str | None]  # the finish reason and the stop reason


class Records:
    """Values by cache slot, and so paged, and shared, like the KV cache itself."""

    def __init__(self) -> None:
        self._values: np.ndarray | None = None

    def write(self, cache_slots: Ints, values: np.ndarray) -> None:
        if self._values is None:
            self._values = values[:0]
        if cache_slots.max(initial=-1) >= len(self._values):
            more = np.empty_like(values, shape=(cache_slots.max() + 1, *values.shape[1:]))
            self._values = np.concatenate([self._values, more])
        self._values[cache_slots] = values

    def after(self, known: np.ndarray, cache_slots: Ints) -> np.ndarray:
        """`known`, followed by the values of these slots."""
        if self._values is None or not len(cache_slots):
            return known
        values = self._values[cache_slots]  # joined as bytes: NumPy copies records field by field, 20 times slower
        parts = [np.ascontiguousarray(known, values.dtype).view(np.uint8), values.view(np.uint8)]
        return np.concatenate(parts).view(values.dtype) if len(known) else values


class OutputProcessor:
    def __init__(self, slots: RequestSlots) -> None:
        self._slots = slots
        self._counts = np.zeros_like(slots.computed)  # of each response's tokens, less those of running steps
        self._tokens, self._routes = Records(), Records()  # a token is kept in the slot of the one before it
        self._endings: dict[int, Ending] = {}  # by request slot, until its sequence is saved

    def admit(self, slot: int, sequence: Sequence) -> None:
        self._counts[slot] = len(sequence.tokens)

    def note_routes(self, pages: Ints, routes: np.ndarray) -> None:
        """Those of the first slots of these pages, which no step here computed."""
        self._routes.write((pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: len(routes)], routes)

    def record(self, batch: Batch, current: np.ndarray, output: SamplerOutput, version: int) -> tuple[int, list[int]]:
        """Keep the oldest running step's answer, for the rows whose sequences are still `current` in their slots.

        Returns how many tokens it drew, and the request slots whose sequences it ended.
        """
        if batch.routes is not None:
            kept = np.repeat(current, batch.query_lens)
            self._routes.write(
                self._cache_slots(batch.token_slots[kept], batch.token_indices[kept]), batch.routes[kept]
            )
        sampled, current = batch.request_slots[batch.samples], current[batch.samples]
        rows = np.flatnonzero(current & (output.token_ids >= 0))
        slots, tokens = sampled[rows], np.empty(len(rows), TOKEN)
        tokens["id"], tokens["logprob"], tokens["sampling_logprob"] = (values[rows] for values in output)
        tokens["version"] = version
        indices = self._slots.prefix_lens[slots] + self._counts[slots]
        self._tokens.write(self._cache_slots(slots, indices), tokens)
        self._counts[slots] += 1

        ids = tokens["id"]
        may_end = (indices + 1 == self._slots.most_computed[slots]) | self._slots.may_stop[ids]
        pairs = zip(slots[may_end].tolist(), ids[may_end].tolist(), strict=True)
        ended = [slot for slot, token in pairs if self._ends(slot, token)]
        for row in np.flatnonzero(current & (output.token_ids <= BROKEN)):
            ended.append(slot := int(sampled[row]))
            self._endings[slot] = "broken" if output.token_ids[row] == BROKEN else "beyond_limit", None
        return len(rows), ended

    def save(self, slot: int) -> None:
        """Bring a sequence up to date. Its prefill must have been recorded."""
        self._save(slot, int(self._counts[slot]), self._endings.pop(slot, (None, None)))

    def save_drawn(self, but_last: bool) -> None:
        """For all that have new tokens. After an exception the last one may have ended a sequence unnoticed."""
        for slot, sequence in self._slots.sequences.items():
            if (count := int(self._counts[slot]) - but_last) > len(sequence.tokens):
                self._save(slot, count, (None, None))

    def _ends(self, slot: int, token: int) -> bool:
        sequence, count = self._slots.sequences[slot], int(self._counts[slot])
        group, strings = sequence.group, sequence.group.stop_strings
        reason: int | str | None = None
        if token in group.rules.stopping:
            reason = token
        elif strings and strings.closers[token] and count > sequence.turn_start + group.params.min_tokens:
            recent = self._tokens_of(slot, max(count - strings.window, sequence.turn_start), count)
            reason = strings.completed_by_last(recent["id"].tolist())
        if reason is not None or count == sequence.budget:
            self._endings[slot] = "length" if reason is None else "stop", reason
        return slot in self._endings

    def _save(self, slot: int, count: int, ending: Ending) -> None:
        sequence = self._slots.sequences[slot]
        tokens, routes = self._tokens_of(slot, 0, count), sequence.routes
        if routes is not None:
            indices = np.arange(len(routes), len(sequence.group.prefix) + count)
            routes = self._routes.after(routes, self._cache_slots(slot, indices))
        # In one statement, so that Ctrl-C cannot part them.
        sequence.tokens, sequence.routes, (sequence.finish_reason, sequence.stop_reason) = tokens, routes, ending

    def _tokens_of(self, slot: int, first: int, end: int) -> np.ndarray:
        saved = self._slots.sequences[slot].tokens
        indices = self._slots.prefix_lens[slot] + np.arange(max(first, len(saved)), end)
        return self._tokens.after(saved[first:], self._cache_slots(slot, indices))

    def _cache_slots(self, slots: Ints | int, indices: np.ndarray) -> Ints:
        return cache_slots_of(self._slots.page_table, slots, slots_of(indices, self._slots.prefix_lens[slots]))
