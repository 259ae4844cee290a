"""A batch as one upload: its per-row fields, and attention cut into work items that fill the GPU."""

from typing import NamedTuple

import numpy as np

from rollout_kernels.cuda.kernels.attention import ITEM_WIDTH
from rollout_kernels.cuda.runtime import Pointer
from rollout_kernels.cuda.runtime.memory import round_up
from rollout_kernels.cuda.tuning import AttentionTile, Tuning
from rollout_kernels.interface.batch import Batch, Ints, Spans, places_in_runs

PADDING = -2  # as a token id, it is treated like a finished request slot's
SHORTEST_PART = 256  # slots: a program's start and its merge cost about as much as reading these
_SLACK = np.array([1, 1.15, 1.3, 1.5, 1.75, 2])


class TokenFields(NamedTuple):
    """One word for each row. Prefill uploads only the first four."""

    token_ids: Pointer
    positions: Pointer
    request_slots: Pointer
    cache_slots: Pointer
    first_parts: Pointer  # where the row's partial attention results start
    result_rows: Pointer
    temperature: Pointer
    top_p: Pointer
    min_p: Pointer
    block_draw: Pointer
    token_draw: Pointer
    top_k: Pointer
    ban_start: Pointer
    ban_end: Pointer
    stop_start: Pointer
    stop_end: Pointer


_FLOAT_FIELDS = ("temperature", "top_p", "min_p", "block_draw", "token_draw")


class StepInputs:
    """The layout for one number of rows. It never changes, so a graph can keep its addresses."""

    def __init__(self, base: Pointer, tuning: Tuning, rows: int, decoding: bool) -> None:
        self.rows, self.decoding = rows, decoding
        self.tile = tuning.partial_attention(rows) if decoding else tuning.prefill_attention()
        self.last_tile = tuning.last_attention(rows)
        self._tokens = self.tile.rows // tuning.ratio
        self._shape = len(TokenFields._fields) if decoding else 4, round_up(rows, 4)
        self.fields = TokenFields._make(
            base.plus(index * self._shape[1]).cast("float32" if name in _FLOAT_FIELDS else "int32")
            for index, name in enumerate(TokenFields._fields)
        )
        self._last_at = self._shape[0] * self._shape[1]
        self._items_at = self._last_at + (1 + rows) * ITEM_WIDTH.value * decoding
        self.last_items, self.items = base.plus(self._last_at), base.plus(self._items_at)
        self.most_words = self._items_at + (1 + rows + self.tile.items + self.last_tile.items) * ITEM_WIDTH.value
        self.most_parts = rows + self.last_tile.items + self.tile.items * self._tokens
        self.item_count = rows  # as last packed

    def pack(self, batch: Batch, cache_slots: Ints, first_result: int) -> Ints:
        count = len(batch.token_ids)
        words = np.zeros(self.most_words, np.int32)
        fields = words[: self._last_at].reshape(self._shape)
        fields[:4, :count] = batch.token_ids, batch.positions, batch.request_slots, cache_slots
        fields[0, count:] = PADDING
        if not count:
            items = np.zeros((0, 7), np.int32)
        elif batch.sampling is None:
            items = _causal_items(batch.spans, self._tokens)
        else:
            items, last = self._decode_items(batch)
            _write_items(words, self._last_at, _longest_first(last))
            fields[4, :count] = last[:, 6].cumsum() - last[:, 6]
            fields[6:, :count] = [values.view(np.int32) for values in batch.sampling]
        fields[5:6] = np.arange(first_result, first_result + self._shape[1])
        self.item_count = len(items)
        return words[: _write_items(words, self._items_at, _longest_first(items))]

    def _decode_items(self, batch: Batch) -> tuple[Ints, Ints]:
        """The items that make partial results, and each row's last item, whose part number counts those."""
        items, parts = _cut(np.array(batch.spans), self.last_tile)
        shared = items[:0]
        if len(batch.shared.request_slot):
            tiles = _token_tiles(np.array(batch.shared), self._tokens)
            shared, counts = _cut(tiles, self.tile)
            shared_parts = np.zeros_like(parts)
            shared_parts[np.repeat(tiles[0], tiles[1]) + places_in_runs(tiles[1])] = np.repeat(counts, tiles[1])
            items[:, 6] += np.repeat(shared_parts, parts)
        is_last = np.zeros(len(items), bool)
        is_last[parts.cumsum() - 1] = True
        return np.concatenate([shared, items[~is_last]]), items[is_last]


def _token_tiles(spans: Ints, tokens: int) -> Ints:
    """Spans, as [field, span], divided so that none has more than that many tokens."""
    counts = -(-spans[1] // tokens)
    tiles, skipped = np.repeat(spans, counts, 1), places_in_runs(counts) * tokens
    tiles[0] += skipped
    tiles[1] = np.minimum(tiles[1] - skipped, tokens)
    return tiles


def _causal_items(spans: Spans, tokens: int) -> Ints:
    offsets = spans.end - spans.first_token - spans.token_count  # from a token's row to its slot
    tiles = _token_tiles(np.array([*spans, offsets]), tokens)
    tiles[4] = tiles[0] + tiles[1] + tiles[6]
    return tiles.T


def _longest_first(items: Ints) -> Ints:
    """So that the GPU empties evenly."""
    return items[np.argsort(items[:, 3] - items[:, 4], kind="stable")]


def _cut(spans: Ints, tile: AttentionTile) -> tuple[Ints, Ints]:
    """Cut spans along their slots into even parts. Returns the items, and how many each span became."""
    lengths = spans[4] - spans[3]
    limits = np.maximum(lengths.sum() / tile.items * _SLACK, SHORTEST_PART)
    options = np.ceil(lengths / limits[:, None]).astype(np.int32)
    counts = options[np.argmax(options.sum(1) <= tile.items)]  # the finest that runs as one wave, if any does
    sizes = -(-lengths // (counts * tile.slots)) * tile.slots
    counts = -(-lengths // sizes)
    items = np.empty((counts.sum(), 7), np.int32)
    items[:, :6], items[:, 6] = np.repeat(spans.T, counts, 0), places_in_runs(counts)
    sizes = np.repeat(sizes, counts)
    items[:, 3] += items[:, 6] * sizes
    items[:, 4] = np.minimum(items[:, 3] + sizes, items[:, 4])
    return items, counts


def _write_items(words: Ints, at: int, items: Ints) -> int:
    end = at + (1 + len(items)) * ITEM_WIDTH.value
    words[at] = len(items)
    words[at:end].reshape(-1, ITEM_WIDTH.value)[1:, :7] = items
    return end
