"""The host's side of the sequence table and the page table: who runs in each request slot, and in which pages."""

import numpy as np

from rollout.scheduling.sequence import IdRules, Sequence, SequenceGroup
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import (
    PAGE_SIZE,
    SAMPLING_PARAMS,
    SEQUENCE,
    SEQUENCE_WORDS,
    Ints,
    Tables,
    pages_for,
    slots_of,
    word_of,
)

NO_INTS = np.empty(0, np.int32)
_RULE_FIELDS = ["ban_start", "stop_start", "stop_end"]
_ALL_WORDS, _RULE_WORDS = np.arange(SEQUENCE_WORDS), np.array([word_of(name) for name in _RULE_FIELDS])


class RequestSlots:
    """A step costs a fixed number of NumPy calls; Python visits a sequence only when it is admitted or leaves."""

    def __init__(self, count: int, spec: ModelSpec) -> None:
        self.sequences: dict[int, Sequence] = {}  # in order of arrival
        self.vacant = list(range(count - 1, -1, -1))
        self.page_table = np.zeros((count, spec.max_pages), np.int32)
        self.records = np.zeros(count, SEQUENCE)
        self.prefix_lens = self.records["prefix_len"]
        # `computed` counts the tokens in the KV cache, those of queued steps included. It goes up to `most_computed`.
        self.computed, self.most_computed, self._page_counts = np.zeros((3, count), np.int32)
        self.generations = np.zeros(count, np.int64)  # tells a slot's sequence from those that it had before
        self.may_stop = np.zeros(spec.vocab_size, bool)  # by token id: it may end some sequence
        self._changed_pages: list[Ints] = []
        self._changed_words: list[np.ndarray] = []
        self._rule_starts: dict[IdRules, int] = {}
        self._id_lists = NO_INTS
        self._watched: set[tuple[str, ...]] = set()  # stop strings

    def admit(self, sequence: Sequence, pages: list[int], computed: int) -> int:
        if len(self._rule_starts) + len(self._watched) > 4 * len(self.sequences):  # most are from earlier sequences
            self._rule_starts, self._id_lists, self._watched, self.may_stop[:] = {}, NO_INTS, set(), False
            for slot, running in self.sequences.items():
                self._follow_rules(slot, running.group)
                self._changed_words.append(slot * SEQUENCE_WORDS + _RULE_WORDS)
        slot, group = self.vacant.pop(), sequence.group
        prefix_len, params = len(group.prefix), vars(group.params) | {"top_k": min(group.params.top_k, 2**31 - 1)}
        fields = {
            "key": sequence.key,
            "prefix_len": prefix_len,
            "position_offset": group.images.offset if group.images else 0,
            "min_length": prefix_len + 1 + min(sequence.turn_start + params["min_tokens"], sequence.budget),
        } | {name: params[name] for name in SAMPLING_PARAMS}
        self.records[slot] = tuple(fields.get(name, 0) for name in SEQUENCE.names or ())
        self._follow_rules(slot, group)
        self.page_table[slot, : len(pages)], self._page_counts[slot] = pages, len(pages)
        self._changed_pages.append(np.arange(len(pages), dtype=np.int32) + slot * self.page_table.shape[1])
        self.computed[slot], self.most_computed[slot] = computed, prefix_len + sequence.budget
        self.sequences[slot] = sequence
        return slot

    def start(self, slot: int) -> None:
        """Steps may run it from now on, and the device counts its length."""
        self.records["length"][slot] = self.computed[slot]
        self._changed_words.append(slot * SEQUENCE_WORDS + _ALL_WORDS)

    def leave(self, slot: int) -> tuple[Sequence, list[int]]:
        """The sequence, and its own pages."""
        self.generations[slot] += 1
        self.vacant.append(slot)
        return self.sequences.pop(slot), self.own_pages(slot)

    def own_pages(self, slot: int) -> list[int]:
        return self.page_table[slot, pages_for(self.prefix_lens[slot]) : self._page_counts[slot]].tolist()

    def short_of_a_page(self, slots: Ints) -> Ints:
        """Those of them that have no page for their next token."""
        return slots[slots_of(self.computed[slots], self.prefix_lens[slots]) >= self._page_counts[slots] * PAGE_SIZE]

    def add_pages(self, slots: Ints, pages: list[int]) -> None:
        columns = self._page_counts[slots]
        self.page_table[slots, columns], self._page_counts[slots] = pages, columns + 1
        self._changed_pages.append(slots * self.page_table.shape[1] + columns)

    def pages_wanted(self, horizon: int) -> int:
        """How many more pages the sequences can need in that many steps."""
        slots = np.fromiter(self.sequences, np.int32)
        ends = slots_of(np.minimum(self.computed[slots] + horizon, self.most_computed[slots]), self.prefix_lens[slots])
        return int(np.maximum(pages_for(ends) - self._page_counts[slots], 0).sum())

    def tables(self) -> Tables:
        """For the next step, which must run."""
        changed = self._changed_words, self._changed_pages
        words, pages = (np.unique(np.concatenate(parts)) if parts else NO_INTS for parts in changed)
        self._changed_words, self._changed_pages = [], []
        return Tables(self.records, words, self.page_table, pages, self._id_lists)

    def _follow_rules(self, slot: int, group: SequenceGroup) -> None:
        rules, strings = group.rules, group.stop_strings
        if rules not in self._rule_starts:
            self._rule_starts[rules], self.may_stop[list(rules.stopping)] = len(self._id_lists), True
            self._id_lists = np.concatenate([self._id_lists, np.array(rules.suppressed + rules.stopping, np.int32)])
        start, banned = self._rule_starts[rules], len(rules.suppressed)
        for name, end in zip(_RULE_FIELDS, (0, banned, banned + len(rules.stopping)), strict=True):
            self.records[name][slot] = start + end
        if strings and strings.strings not in self._watched:
            self._watched.add(strings.strings)
            self.may_stop |= strings.closers
