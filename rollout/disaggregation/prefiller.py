"""Runs a prefill engine's steps, and sends each layer's pages as soon as they are written."""

import dataclasses
import time
from collections import deque
from functools import partial

import numpy as np

from rollout.disaggregation.protocol import PrefillRequest
from rollout.sampling import SamplingParams
from rollout.scheduling.batch_builder import BatchBuilder, Run, in_steps
from rollout.scheduling.kv_cache import KVCacheManager
from rollout.scheduling.scheduler import too_large
from rollout.scheduling.sequence import IdRules, Sequence, SequenceGroup
from rollout.stats import Stats
from rollout_kernels.interface.backend import Backend, Channel, Peer
from rollout_kernels.interface.batch import PAGE_SIZE, Ints, pages_for
from rollout_kernels.interface.model import ModelSpec


class Prefiller:
    """Remembers prefixes for all its callers. It must be replaced after an error, an update or a sleep."""

    def __init__(self, backend: Backend, spec: ModelSpec, stats: Stats) -> None:
        self._backend, self._spec, self._stats = backend, spec, stats
        self._pool = KVCacheManager(backend.grow_cache, backend.limits.page_bytes)
        self._builder = BatchBuilder(backend.limits, spec)

    def send(self, prompts: list[PrefillRequest], peer: Peer, channel: Channel) -> list[np.ndarray]:
        """Returns the routes of those that asked for them."""
        start, routes = time.perf_counter(), []
        waiting = deque(prompts)
        while waiting:
            admitted: list[tuple[PrefillRequest, Run]] = []
            while waiting and self._builder.vacant and (run := self._allocate(waiting[0])):
                admitted.append((waiting.popleft(), run))
            self._compute_and_send(admitted, peer, channel)
            channel.finish()  # before the pages can be used again
            for (prompt, _), (sequence, _) in zip(
                admitted, self._builder.leave([run.request_slot for _, run in admitted]), strict=True
            ):
                self._pool.let_go(sequence.group.pages)
                if sequence.routes is not None:
                    routes.append(sequence.routes[prompt.held_pages * PAGE_SIZE :])
        self._stats.prefill_seconds += time.perf_counter() - start
        return routes

    def _allocate(self, prompt: PrefillRequest) -> Run | None:
        group = SequenceGroup(
            prompt.ids, 0, None, SamplingParams(), IdRules((), ()), None, deque(), images=prompt.images
        )
        prefix, keys, routing = group.prefix, group.cache_keys[:-1], self._spec.routing
        routes = np.empty((0, routing.layers, routing.top_k), np.int16) if routing and prompt.routed else None
        sequence = Sequence(group, 0, 0, 0, routes)
        group.pages = self._pool.hold_cached(sequence.root, keys)
        cached = min(len(group.pages) * PAGE_SIZE, len(prefix))
        if not self._pool.reserve(pages_for(len(prefix)) - len(group.pages)):
            self._pool.let_go(group.pages)
            if not self._builder.sequences:
                raise too_large("a prompt", sequence, pages_for(len(prefix)), self._pool)
            return None
        self._pool.hold_rest(sequence.root, keys, group.pages)
        self._stats.prefix_hit_tokens += cached
        return Run(self._builder.admit(sequence, []), prefix[cached:], cached, cached)

    def _compute_and_send(self, admitted: list[tuple[PrefillRequest, Run]], peer: Peer, channel: Channel) -> None:
        """A page goes with the step that completes it, or with the first after its turn if it was cached."""
        wanted, complete_after, tokens = [], [], 0
        for prompt, run in admitted:
            wanted += self._builder.sequences[run.request_slot].group.pages[prompt.held_pages :]
            ends = PAGE_SIZE * (1 + np.arange(prompt.held_pages, pages_for(len(prompt.ids) - 1)))
            complete_after += (tokens + np.clip(ends - run.position, 0, len(run.token_ids))).tolist()
            tokens += len(run.token_ids)
        pages, sent, computed = np.array(wanted, np.int32), 0, 0
        for step in in_steps((run for _, run in admitted), self._backend.limits.prefill_tokens):
            batch = self._builder.prefill_batch(step)
            computed += len(batch.token_ids)
            if (ready := int(np.searchsorted(complete_after, computed, "right"))) > sent:
                batch = dataclasses.replace(batch, on_cached=partial(_send_layer, peer, channel, pages[sent:ready]))
            self._builder.record(batch, self._backend.run(batch)(), 0)
            self._stats.prefill_tokens += len(batch.token_ids)
            sent = ready
        if not tokens:
            for layer in range(self._spec.layers):
                _send_layer(peer, channel, pages, layer)


def _send_layer(peer: Peer, channel: Channel, pages: Ints, layer: int) -> None:
    if layer == 0:
        peer.send(len(pages))
    channel.follow()
    channel.send(layer, pages)
