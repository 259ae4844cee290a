"""Which slots each token of a batch attends to."""

from typing import NamedTuple

import numpy as np

from rollout_kernels.interface.batch import Batch
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints, pages_for, slots_of


class Spans(NamedTuple):
    """Runs of adjacent tokens in a batch. Each attends to slots `start` to `end` of one request slot, less the gap."""

    first_token: Ints
    token_count: Ints
    request_slot: Ints
    start: Ints  # a multiple of PAGE_SIZE
    end: Ints
    gap: Ints  # the gap runs from this slot to the next multiple of PAGE_SIZE, and is empty if it is one


def causal_spans(batch: Batch) -> Spans:
    """In order, with every token in one. A span's last token is in slot `end - 1`, so a row is cut at its gap."""
    request_slots, counts, ends = batch.request_slots, batch.query_lens, batch.cached_lens + batch.query_lens
    prefix_lens = batch.tables.sequences["prefix_len"][request_slots]
    if (across := (batch.cached_lens < prefix_lens) & (prefix_lens < ends)).any():
        rows = np.repeat(np.arange(len(counts)), 1 + across)
        request_slots, starts, ends, prefix_lens = (
            column[rows] for column in (request_slots, batch.cached_lens, ends, prefix_lens)
        )
        before = np.flatnonzero(rows[:-1] == rows[1:])
        ends[before] = starts[before + 1] = prefix_lens[before]
        counts = ends - starts
    firsts = counts.cumsum(dtype=np.int32) - counts
    return Spans(firsts, counts, request_slots, np.zeros_like(counts), slots_of(ends - 1, prefix_lens) + 1, prefix_lens)


def cascade_spans(batch: Batch) -> tuple[Spans, Spans]:
    """Cascade attention: a prefix that adjacent rows share is read once for them all.

    Returns the causal spans less those prefixes, and the prefixes, which their tokens attend to in full.
    """
    spans = causal_spans(batch)
    pages, after_prefix = pages_for(spans.gap), (spans.end > spans.gap) & (spans.gap > 0)
    # Prefixes that end in the same page are the same, whichever calls they came from.
    last_pages = np.where(after_prefix, batch.tables.pages[spans.request_slot, pages - 1], -1 - spans.first_token)
    edges = np.flatnonzero(np.concatenate([[True], last_pages[1:] != last_pages[:-1], [True]]))
    sizes = edges[1:] - edges[:-1]
    first, last = edges[:-1][sizes > 1], edges[1:][sizes > 1] - 1
    first_token, prefix_lens = spans.first_token[first], spans.gap[first]
    counts = spans.first_token[last] + spans.token_count[last] - first_token
    prefixes = Spans(first_token, counts, spans.request_slot[first], np.zeros_like(counts), prefix_lens, prefix_lens)
    return spans._replace(start=pages * PAGE_SIZE * np.repeat(sizes > 1, sizes)[: len(pages)]), prefixes
