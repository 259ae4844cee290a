"""Attention, cut into work items that fill the GPU, and the launches that run them.

With split-KV each token has a *last item*: the end of its context, up to its own slot, which only the device knows.
All before that is in items that make partial results, and that tokens share where they can: a cascade's prefix, and the
context of a row of several tokens. Without split-KV, an item is a tile of tokens with their whole causal context.
"""

from typing import Any

import numpy as np
from triton import cdiv, next_power_of_2

from rollout_kernels.cuda.kernels import attention, hopper_mla
from rollout_kernels.cuda.runtime import Launch, Pointer, launch
from rollout_kernels.cuda.tuning import AttentionTile, StepShape, Tuning
from rollout_kernels.interface.attention import Spans, cascade_spans, causal_spans
from rollout_kernels.interface.batch import Batch, places_in_runs
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints

FIRST_TOKEN, TOKEN_COUNT, _, START, END, _, PART = range(len(Spans._fields) + 1)  # the columns of an item
SHORTEST_PART = 256  # slots: a program's start and its merge cost about as much as reading these
_SLACK = np.array([1, 1.15, 1.3, 1.5, 1.75, 2])


class AttentionPlan:
    """For the steps of one shape."""

    def __init__(self, tuning: Tuning, shape: StepShape) -> None:
        self._tuning, self._shape, tokens = tuning, shape, shape.tokens
        self._tile = tile = tuning.partial_attention(tokens) if shape.split_kv else tuning.prefill_attention()
        self._last_tile = last_tile = tuning.last_attention(tokens)
        self._tile_tokens = tile.rows // tuning.ratio
        sharing = tokens * min(self._tile_tokens, 2)  # a token is in a cascade's tile, and in one of its own row
        self.most_items = sharing + tile.items + last_tile.items
        self.most_parts = sharing + tile.items * self._tile_tokens + last_tile.items

    def work_items(self, batch: Batch) -> tuple[Ints, Ints, Ints]:
        """The items, the last items, and where each token's partial results start."""
        parts = np.zeros(len(batch.token_ids), np.int32)
        if not (self._shape.split_kv and len(parts)):
            items = _longest_first(_token_tiles(_items(causal_spans(batch)), self._tile_tokens, causal=True))
            return items, items[:0], parts
        spans, prefixes = map(_items, cascade_spans(batch))
        tiles = [_token_tiles(prefixes, self._tile_tokens, causal=False)]
        if len(spans) < len(parts):
            spans, contexts = self._part_rows(spans)
            tiles.append(contexts)
        shared, counts = _cut(np.concatenate(tiles), self._tile)
        first_parts = []
        for kind in tiles:
            first_parts.append(parts[kind[:, FIRST_TOKEN]])
            tokens = np.repeat(kind[:, FIRST_TOKEN], kind[:, TOKEN_COUNT]) + places_in_runs(kind[:, TOKEN_COUNT])
            parts[tokens] += np.repeat(counts[: len(kind)], kind[:, TOKEN_COUNT])
            first_parts[-1], counts = np.repeat(first_parts[-1], counts[: len(kind)]), counts[len(kind) :]
        shared[:, PART] += np.concatenate(first_parts)
        own, counts = _cut(spans, self._last_tile)
        own[:, PART] += np.repeat(parts, counts)
        is_last = np.zeros(len(own), bool)
        is_last[counts.cumsum() - 1] = True
        parts = own[is_last, PART]  # a last item's number counts the parts before it
        items = _longest_first(np.concatenate([shared, own[~is_last]]))
        return items, _longest_first(own[is_last]), parts.cumsum(dtype=np.int32) - parts

    def launches(
        self,
        out: Pointer,
        parts: tuple[Pointer, Pointer, Pointer],
        items: Pointer,
        last_items: Pointer | None,
        inputs: tuple[Pointer, Pointer, Pointer],
    ) -> list[Launch]:
        """`parts` are the partial results, their LSEs and the first parts; `inputs` are queries, cache and pages."""
        if last_items is None:  # a program takes several items if the rows are too short to fill their tiles
            programs = 2 * cdiv(self._shape.tokens, self._tile_tokens)
            return [self._launch("attend", programs, self._tile, out, None, None, items, *inputs)]
        ratio_block = next_power_of_2(self._tuning.ratio)
        merging = {"RATIO_BLOCK": ratio_block, "PART_BLOCK": max(self._last_tile.merged_rows // ratio_block, 1)}
        arguments = out, *parts, last_items, *inputs
        return [
            self._launch("attend", self._tile.items, self._tile, *parts, items, *inputs),
            self._launch("attend_and_merge", self._shape.tokens, self._last_tile, *arguments, **merging),
        ]

    def _part_rows(self, spans: Ints) -> tuple[Ints, Ints]:
        """A span for each token, and for each tile of several tokens the pages before it, which all of them see."""
        tiles = _token_tiles(spans, self._tile_tokens, causal=True)
        counts, starts = tiles[:, TOKEN_COUNT], tiles[:, START]
        borders = np.where(counts > 1, (tiles[:, END] - counts) // PAGE_SIZE * PAGE_SIZE, starts)
        singles = _token_tiles(tiles, 1, causal=True)
        singles[:, START], tiles[:, END] = np.repeat(borders, counts), borders
        return singles, tiles[borders > starts]

    def _launch(self, name: str, programs: int, tile: AttentionTile, *args: Pointer | None, **tiling: Any) -> Launch:
        tuning, spec = self._tuning, self._tuning.spec
        tiling |= {"DIM_BLOCK": tuning.dim_block, "BLOCK_M": tile.rows, "BLOCK_N": tile.slots}
        return launch(
            getattr(hopper_mla if tuning.hopper_mla else attention, name),
            (tuning.groups, programs),
            *(*args, spec.max_pages),
            HEADS=spec.attention.heads,
            GROUPS=tuning.groups,
            DIM=spec.attention.value_width,
            ROTATED=spec.attention.key_width - spec.attention.value_width,
            **({} if tuning.hopper_mla else tiling),
            warps=tile.warps,
            stages=tile.stages,
        )


def _items(spans: Spans) -> Ints:
    return np.array([*spans, np.zeros_like(spans.end)]).T


def _token_tiles(items: Ints, tokens: int, causal: bool) -> Ints:
    """Divided so that none has more than that many tokens."""
    counts = -(-items[:, TOKEN_COUNT] // tokens)
    tiles, skipped = np.repeat(items, counts, 0), places_in_runs(counts) * tokens
    later = np.maximum(tiles[:, TOKEN_COUNT] - skipped - tokens, 0)
    tiles[:, FIRST_TOKEN] += skipped
    tiles[:, TOKEN_COUNT] -= skipped + later
    if causal:
        tiles[:, END] -= later
    return tiles


def _longest_first(items: Ints) -> Ints:
    """So that the GPU empties evenly."""
    return items[np.argsort(items[:, START] - items[:, END], kind="stable")]


def _cut(items: Ints, tile: AttentionTile) -> tuple[Ints, Ints]:
    """Cut items along their slots into even parts. Returns those, and how many each item became."""
    lengths = items[:, END] - items[:, START]
    limits = np.maximum(lengths.sum() / tile.items * _SLACK, SHORTEST_PART)
    options = np.ceil(lengths / limits[:, None]).astype(np.int32)
    counts = options[np.argmax(options.sum(1) <= tile.items)]  # the finest that runs as one wave, if any does
    sizes = -(-lengths // (counts * tile.slots)) * tile.slots
    counts = -(-lengths // sizes)
    items, sizes = np.repeat(items, counts, 0), np.repeat(sizes, counts)
    items[:, PART] = places_in_runs(counts)
    items[:, START] += items[:, PART] * sizes
    items[:, END] = np.minimum(items[:, START] + sizes, items[:, END])
    return items, counts
