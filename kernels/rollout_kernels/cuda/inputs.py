"""A batch as one upload. Its layout depends on the step's shape alone, so a graph can keep its addresses."""

from typing import NamedTuple

import numpy as np

from rollout_kernels.cuda.attention import AttentionPlan
from rollout_kernels.cuda.kernels.attention import ITEM_WIDTH
from rollout_kernels.cuda.kernels.sequence_table import HEADER_WORDS, ROW_WORDS
from rollout_kernels.cuda.runtime import Pointer
from rollout_kernels.cuda.runtime.memory import round_up
from rollout_kernels.cuda.tuning import StepShape, Tuning
from rollout_kernels.interface.batch import Batch
from rollout_kernels.interface.sequence_table import Ints

PADDING = -2  # as a token id, it is treated like a finished sequence's


class TokenFields(NamedTuple):
    """One word for each token. The last two are for split-KV attention."""

    token_ids: Pointer
    outputs: Pointer  # the token's row among the logits, or -1
    first_parts: Pointer  # where its partial attention results start
    item_indices: Pointer  # which of the last items is its own


class StepInputs:
    def __init__(self, base: Pointer, tuning: Tuning, shape: StepShape) -> None:
        self.tokens, self.attention = shape.tokens, AttentionPlan(tuning, shape)
        self._fields_shape = len(TokenFields._fields), round_up(shape.tokens, 4)
        self._fields_at = HEADER_WORDS.value + shape.tokens * ROW_WORDS.value
        self._last_at = self._fields_at + self._fields_shape[0] * self._fields_shape[1]
        self._items_at = self._last_at + (1 + shape.tokens) * ITEM_WIDTH.value * shape.split_kv
        self.most_words = self._items_at + (1 + self.attention.most_items) * ITEM_WIDTH.value
        self.header, self.rows, self.items = base, base.plus(HEADER_WORDS.value), base.plus(self._items_at)
        self.fields = TokenFields._make(map(base.plus, range(self._fields_at, self._last_at, self._fields_shape[1])))
        self.last_items = base.plus(self._last_at) if shape.split_kv else None

    def pack(self, batch: Batch, first_result: int) -> Ints:
        words, rows, tokens = np.zeros(self.most_words, np.int32), len(batch.query_lens), len(batch.token_ids)
        ends, outputs = batch.query_lens.cumsum(), np.where(batch.samples, batch.samples.cumsum() - 1, -1)
        words[:3] = rows, batch.output_count, first_result
        columns = words[HEADER_WORDS.value : self._fields_at].reshape(-1, ROW_WORDS.value)[:rows].T
        columns[:] = batch.request_slots, ends - batch.query_lens, batch.query_lens, outputs
        token_ids, token_outputs, first_parts, item_indices = words[self._fields_at : self._last_at].reshape(
            self._fields_shape
        )
        token_ids[:tokens], token_ids[tokens:] = batch.token_ids, PADDING
        token_outputs[:], token_outputs[ends - 1] = -1, outputs
        items, last_items, first_parts[:tokens] = self.attention.work_items(batch)
        if self.last_items:
            item_indices[last_items[:, 0]] = np.arange(tokens)
            _write_items(words, self._last_at, last_items)
        return words[: _write_items(words, self._items_at, items)]


def _write_items(words: Ints, at: int, items: Ints) -> int:
    end = at + (1 + len(items)) * ITEM_WIDTH.value
    words[at] = len(items)
    words[at:end].reshape(-1, ITEM_WIDTH.value)[1:, : items.shape[1]] = items
    return end
