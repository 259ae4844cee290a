"""Runs a prefill engine's steps, and sends each layer's pages as soon as they are written."""

import dataclasses
import time
from collections import deque
from functools import partial

import numpy as np

from rollout.disaggregation.protocol import Prompt
from rollout.sampling import SamplingParams
from rollout.scheduling.jobs import Group, IdRules, Job
from rollout.scheduling.pages import PagePool
from rollout.scheduling.scheduler import too_large
from rollout.scheduling.seats import Run, Seats, in_steps
from rollout.stats import Stats
from rollout_kernels.backend import Backend, Channel, Peer
from rollout_kernels.batch import PAGE_SIZE, Ints, pages_for
from rollout_kernels.model import ModelSpec


class Prefiller:
    """Remembers prefixes for all its callers. It must be replaced after an error, an update or a sleep."""

    def __init__(self, backend: Backend, spec: ModelSpec, stats: Stats) -> None:
        self._backend, self._spec, self._stats = backend, spec, stats
        self._pool = PagePool(backend.grow_cache, backend.limits.page_bytes)
        self._seats = Seats(backend.limits, spec)

    def send(self, prompts: list[Prompt], peer: Peer, channel: Channel) -> list[np.ndarray]:
        """Returns the routes of those that asked for them."""
        start, routes = time.perf_counter(), []
        waiting = deque(prompts)
        while waiting:
            seated: list[tuple[Prompt, Run]] = []
            while waiting and self._seats.vacant and (run := self._seat(waiting[0])):
                seated.append((waiting.popleft(), run))
            self._compute_and_send(seated, peer, channel)
            channel.finish()  # before the pages can be used again
            for (prompt, _), (job, _) in zip(seated, self._seats.leave([run.seat for _, run in seated]), strict=True):
                self._pool.let_go(job.group.pages)
                if job.routes is not None:
                    routes.append(job.routes[prompt.held_pages * PAGE_SIZE :])
        self._stats.prefill_seconds += time.perf_counter() - start
        return routes

    def _seat(self, prompt: Prompt) -> Run | None:
        group = Group(prompt.ids, 0, None, SamplingParams(), IdRules((), ()), None, deque(), images=prompt.images)
        prefix, keys, routing = group.prefix, group.cache_keys[:-1], self._spec.routing
        routes = np.empty((0, routing.layers, routing.top_k), np.int16) if routing and prompt.routed else None
        job = Job(group, 0, 0, 0, routes)
        group.pages = self._pool.hold_cached(job.root, keys)
        cached = min(len(group.pages) * PAGE_SIZE, len(prefix))
        if not self._pool.reserve(pages_for(len(prefix)) - len(group.pages)):
            self._pool.let_go(group.pages)
            if not self._seats.jobs:
                raise too_large("a prompt", job, pages_for(len(prefix)), self._pool)
            return None
        self._pool.hold_rest(job.root, keys, group.pages)
        self._stats.prefix_hit_tokens += cached
        return Run(self._seats.sit(job, []), prefix[cached:], cached, cached)

    def _compute_and_send(self, seated: list[tuple[Prompt, Run]], peer: Peer, channel: Channel) -> None:
        """A page goes with the step that completes it, or with the first after its turn if it was cached."""
        wanted, complete_after, tokens = [], [], 0
        for prompt, run in seated:
            wanted += self._seats.jobs[run.seat].group.pages[prompt.held_pages :]
            ends = PAGE_SIZE * (1 + np.arange(prompt.held_pages, pages_for(len(prompt.ids) - 1)))
            complete_after += (tokens + np.clip(ends - run.position, 0, len(run.token_ids))).tolist()
            tokens += len(run.token_ids)
        pages, sent, computed = np.array(wanted, np.int32), 0, 0
        for step in in_steps((run for _, run in seated), self._backend.limits.prefill_tokens):
            batch = self._seats.prefill_batch(step)
            computed += len(batch.token_ids)
            if (ready := int(np.searchsorted(complete_after, computed, "right"))) > sent:
                batch = dataclasses.replace(batch, on_cached=partial(_send_layer, peer, channel, pages[sent:ready]))
            self._seats.record(batch, self._backend.run(batch)(), 0)
            self._stats.prefill_tokens += len(batch.token_ids)
            sent = ready
        if not tokens:
            for layer in range(self._spec.layers):
                _send_layer(peer, channel, pages, layer)


def _send_layer(peer: Peer, channel: Channel, pages: Ints, layer: int) -> None:
    if layer == 0:
        peer.tell(len(pages))
    channel.follow()
    channel.send(layer, pages)
