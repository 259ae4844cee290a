"""Attention over paged spans, as a few padded batches of matrix products."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.interface.attention import Spans, cascade_spans
from rollout_kernels.interface.batch import Batch, places_in_runs
from rollout_kernels.interface.layers import AttentionSpec
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints, cache_slots_of, pages_for
from rollout_kernels.paddle.runtime.place import Place

RUN_TOKENS = 64  # longer spans are cut, which bounds their scores and skips most of what a causal mask hides
SHORT_CONTEXT = 32  # up to here, padding costs less than another size class
MASKED = np.float32(-1e30)


class Runs(NamedTuple):
    """Pieces of spans. A run's keys are numbered from 0 to `keys`, stepping over the gap."""

    first_token: np.ndarray
    tokens: np.ndarray
    keys: np.ndarray
    request_slot: np.ndarray
    start: np.ndarray
    keys_before_gap: np.ndarray
    gap_width: np.ndarray


class Tile(NamedTuple):
    """Runs of about one size, padded to the largest. Padding repeats a run's last token and last key, so no
    unwritten slot is read."""

    query_rows: Tensor  # [kv_heads * runs * tokens], into queries as [all tokens * kv_heads, group * head_dim]
    cache_slots: Tensor  # [runs * keys]
    mask: Tensor  # [runs, tokens * group, keys]


class Attention:
    """Planned on the host once a step, then applied to every layer."""

    def __init__(self, spec: AttentionSpec, place: Place, batch: Batch) -> None:
        self._spec, self._place = spec, place
        self._tiles: list[Tile] = []
        self._result_rows = 0
        own = np.empty((len(batch.token_ids), spec.kv_heads), np.int64)
        spans, prefixes = cascade_spans(batch)
        self._plan(spans, batch.tables.pages, own, causal=True)
        shared = own.copy()  # a token without a shared span merges its own result with itself
        self._plan(prefixes, batch.tables.pages, shared, causal=False)
        self._own = place.upload(own.ravel())
        self._shared = place.upload(shared.ravel()) if (shared != own).any() else None

    def __call__(self, queries: Tensor, cache: Tensor) -> Tensor:
        """A row of `queries` is a token's heads, already scaled. A row of `cache` is a slot's keys, then any values."""
        grouped = queries.reshape([queries.shape[0] * self._spec.kv_heads, -1])
        parts = zip(*(self._attend(tile, grouped, cache) for tile in self._tiles), strict=True)
        outputs, log_sums = (paddle.concat(part) for part in parts)
        result = outputs.gather(self._own)
        if self._shared is not None:
            share = (log_sums.gather(self._shared) - log_sums.gather(self._own)).sigmoid()
            result = result + (outputs.gather(self._shared) - result) * share
        return result.reshape([queries.shape[0], -1])

    def _attend(self, tile: Tile, queries: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
        """For each query: the weighted mean of the values, and the log-sum-exp of the scores."""
        place, spec, kv_heads = self._place, self._spec, self._spec.kv_heads
        runs, rows, keys = tile.mask.shape
        queries = queries.gather(tile.query_rows).reshape([kv_heads, runs, rows, spec.key_width])
        heads = place.cast(cache.gather(tile.cache_slots), "float32").reshape([runs, keys, -1, spec.key_width])
        heads = heads.transpose([2, 0, 1, 3])
        scores = place.matmul(queries, heads[:kv_heads], transpose=True) + tile.mask
        weights = paddle.nn.functional.softmax(scores)  # on the CPU it gives no denormals, which make products crawl
        log_sums = scores.max(-1) - weights.max(-1).log()  # several times quicker than `logsumexp`
        means = place.matmul(weights, heads[..., : spec.value_width] if spec.mla else heads[kv_heads:])
        group = spec.heads // kv_heads
        return means.reshape([-1, group, spec.value_width]), log_sums.reshape([-1, group, 1])

    def _plan(self, spans: Spans, page_table: Ints, result_rows: np.ndarray, causal: bool) -> None:
        """Add tiles for the spans, and note in `result_rows` where each of their tokens and heads comes out."""
        kv_heads, upload = self._spec.kv_heads, self._place.upload
        for runs in self._split_into_tiles(_cut(spans, causal)):
            token = np.minimum(np.arange(runs.tokens.max()), runs.tokens - 1)
            key = np.arange(runs.keys.max())
            slot = np.minimum(key, runs.keys - 1)
            slot = runs.start + slot + (slot >= runs.keys_before_gap) * runs.gap_width
            cache_slots = cache_slots_of(page_table, runs.request_slot, slot)
            visible = runs.keys - (runs.tokens - 1 - token) * causal
            mask = (key >= visible.repeat(self._spec.heads // kv_heads, axis=1)[..., None]) * MASKED
            query_rows = (runs.first_token + token) * kv_heads + np.arange(kv_heads)[:, None, None]
            result_rows.flat[query_rows.ravel()] = self._result_rows + np.arange(query_rows.size)
            self._result_rows += query_rows.size
            self._tiles.append(Tile(upload(query_rows.ravel()), upload(cache_slots.ravel()), upload(mask)))

    def _split_into_tiles(self, runs: Runs) -> Iterator[Runs]:
        """Group runs whose sizes are within a factor of two, as many as fit a tile. Fields come out as columns."""
        spec = self._spec
        token_class, key_class = np.ceil(np.log2([runs.tokens, np.maximum(runs.keys, SHORT_CONTEXT)]))
        size_class = token_class * 64 + key_class
        for size in np.unique(size_class):
            members = np.flatnonzero(size_class == size)
            members = members[np.argsort(runs.keys[members], kind="stable")]
            floats_per_key = spec.slot_width + spec.heads * runs.tokens[members].max()
            count = max(1, self._place.tile_bytes // (4 * floats_per_key * runs.keys[members[-1]]))
            for first in range(0, len(members), count):
                yield Runs(*(field[members[first : first + count], None] for field in runs))


def _cut(spans: Spans, causal: bool) -> Runs:
    gap_start = np.clip(spans.gap, spans.start, spans.end)
    gap_width = np.clip(pages_for(spans.gap) * PAGE_SIZE, spans.start, spans.end) - gap_start
    keys = spans.end - spans.start - gap_width
    pieces = -(-spans.token_count // RUN_TOKENS) * (keys > 0)
    span = np.repeat(np.arange(len(pieces)), pieces)
    before = places_in_runs(pieces) * RUN_TOKENS
    tokens = np.minimum(spans.token_count[span] - before, RUN_TOKENS)
    after = spans.token_count[span] - before - tokens
    return Runs(
        first_token=spans.first_token[span] + before,
        tokens=tokens,
        keys=keys[span] - after * causal,
        request_slot=spans.request_slot[span],
        start=spans.start[span],
        keys_before_gap=(gap_start - spans.start)[span],
        gap_width=gap_width[span],
    )
