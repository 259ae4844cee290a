"""A prefill engine's side: sequences with no output, whose pages are sent layer by layer as they are written."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from rollout.disaggregation.protocol import PrefillRequest
from rollout.parallel.coordinator import Coordinator
from rollout.sampling import SamplingParams
from rollout.scheduling.kv_connector import KVConnector
from rollout.scheduling.scheduler import Scheduler
from rollout.scheduling.sequence import IdRules, Sequence, SequenceGroup, no_routes
from rollout.stats import Stats
from rollout_kernels.interface.backend import Backend, Channel, Peer
from rollout_kernels.interface.batch import Batch
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints, pages_for


class KVProducer(KVConnector):
    """A page goes with the step that completes it, or with the first after its turn if it was cached."""

    peer: Peer
    channel: Channel

    def __init__(self) -> None:
        self._unsent: deque[tuple[int, int]] = deque()  # request slots, with the first page that the caller lacks

    def load(self, admitted: Iterable[int], decoding: bool) -> Iterator[int]:
        for slot in admitted:
            self._unsent.append((slot, self._slots.sequences[slot].group.tag.held_pages))
            yield slot

    def save(self, batch: Batch) -> None:
        if len(pages := self._take_complete()):
            batch.on_cached = partial(self._send_layer, pages)

    def finish(self, layers: int) -> None:
        """Afterwards the pages can be used again."""
        if len(pages := self._take_complete()):
            for layer in range(layers):
                self._send_layer(pages, layer)
        self.channel.finish()

    def _take_complete(self) -> Ints:
        pages: list[int] = []
        while self._unsent:
            slot, first = self._unsent.popleft()
            group, computed = self._slots.sequences[slot].group, int(self._slots.computed[slot])
            end = pages_for(computed) if computed == len(group.prefix) else computed // PAGE_SIZE
            pages += group.pages[first:end]
            if end < len(group.pages):
                self._unsent.appendleft((slot, max(first, end)))
                break
        return np.array(pages, np.int32)

    def _send_layer(self, pages: Ints, layer: int) -> None:
        if layer == 0:
            self.peer.send(len(pages))
        self.channel.follow()
        self.channel.send(layer, pages)


class Prefiller:
    """Remembers prefixes for all its callers. It must be replaced after an error, an update or a sleep."""

    def __init__(self, backend: Backend, spec: ModelSpec, stats: Stats) -> None:
        self._spec, self._producer = spec, KVProducer()
        self._scheduler = Scheduler(backend, spec, stats, Coordinator(), self._producer)

    def send(self, prompts: list[PrefillRequest], peer: Peer, channel: Channel) -> list[np.ndarray]:
        """Returns the routes of those that asked for them."""
        self._producer.peer, self._producer.channel = peer, channel
        done: deque[Sequence] = deque()
        self._scheduler.add([self._sequence(index, prompt, done) for index, prompt in enumerate(prompts)])
        while len(done) < len(prompts):
            self._scheduler.step()
            self._producer.finish(len(self._spec.layers))
            self._scheduler.abort(self._scheduler.running)
        return [each.routes[each.group.tag.held_pages * PAGE_SIZE :] for each in done if each.routes is not None]

    def _sequence(self, index: int, prompt: PrefillRequest, outbox: deque[Sequence]) -> Sequence:
        group = SequenceGroup(prompt.ids, index, prompt, SamplingParams(), IdRules((), ()), None, outbox)
        group.images, moe = prompt.images, self._spec.moe
        return Sequence(group, 0, budget=0, key=0, routes=no_routes(moe) if moe and prompt.routed else None)
