"""A backend that draws each token from a hash of what its pages really hold, and the check of its samples."""

import zlib
from collections import Counter

import numpy as np
from tiny import FAMILIES

from rollout import RolloutEngine
from rollout.placement import Placement
from rollout.scheduling.rng import uniform_pairs
from rollout_examples.benchmark import random_weights
from rollout_kernels.interface.backend import Limits, Memory
from rollout_kernels.interface.batch import FINISHED, PAGE_SIZE, PREVIOUS_TOKEN, SamplerOutput, pages_for

CONFIG, VOCABULARY, END = FAMILIES["llama"], 40, 2
_WEIGHTS = random_weights(CONFIG, "cpu", "float32")
_MARKED = "norm.weight"


def weights(version):
    """The backend reads the version from them. NaN fails once it is written."""
    return _WEIGHTS | {_MARKED: np.full_like(_WEIGHTS[_MARKED], version)}


def next_token(context, version, draw):
    return zlib.crc32(np.array([*context, version, draw * 2**24], np.int64).tobytes()) % VOCABULARY


class PageCopier:
    """A `Channel` that writes at once, from whichever thread. Each layer carries the same values."""

    def __init__(self, backend, peer):
        self.backend, self.peer = backend, peer

    def send(self, layer, pages):
        self.peer.send_array(self.backend.cache.reshape(-1, PAGE_SIZE, 3)[pages])

    def receive(self, layer, pages):
        self.peer.fill(values := np.empty((len(pages), PAGE_SIZE, 3), int))
        self.backend.cache.reshape(-1, PAGE_SIZE, 3)[pages] = values

    follow = finish = store = close = lambda self: None


class HashingBackend:
    exchange = None

    def __init__(self, pages, lag):
        self.limits = Limits(request_slots=12, prefill_tokens=40, lag=lag, page_bytes=2**28)
        self.most_pages = self.room = pages  # the trainer may leave less room
        self.longest_lists = 0
        self.release(False)

    def release(self, keep_weights):
        self.pages, self.table, self.last = 0, {}, {}
        self.cache = np.full((self.most_pages * PAGE_SIZE, 3), -1)  # token, position, version
        self.version = self.version if keep_weights else None

    def write_weights(self, tensors, copies):
        for copy in copies:
            if copy.target.name == _MARKED:
                if np.isnan(version := tensors[copy.source][0]):
                    return [copy]
                self.version = int(version)
        return []

    def acquire_weights(self):
        if not self.room:
            raise MemoryError("no room")

    def fingerprint(self):
        return str(self.version)

    def transport(self):
        return lambda peer, sending: PageCopier(self, peer)

    def grow_cache(self, pages):
        self.pages = max(self.pages, min(pages, self.room))
        return self.pages

    def read(self, spans, index, width, end):
        slots = np.arange(spans.start[index], end)
        slots = slots[(slots < spans.gap[index]) | (slots >= pages_for(spans.gap[index]) * PAGE_SIZE)]
        pages = np.array([self.table[spans.request_slot[index] * width + page] for page in slots // PAGE_SIZE])
        return self.cache[pages * PAGE_SIZE + slots % PAGE_SIZE]

    def run(self, batch):
        self.table.update(zip(batch.changed_pages.tolist(), batch.page_table.flat[batch.changed_pages], strict=True))
        self.longest_lists = max(self.longest_lists, len(batch.id_lists))
        rows = zip(batch.token_ids, batch.request_slots, strict=True)
        ids = np.array([self.last[request_slot] if token == PREVIOUS_TOKEN else token for token, request_slot in rows])
        assert batch.cache_slots.max() < self.pages * PAGE_SIZE
        self.cache[batch.cache_slots[ids >= 0]] = np.c_[ids, batch.positions, ids * 0 + self.version][ids >= 0]
        for layer in range(CONFIG["num_hidden_layers"] if batch.on_cached else 0):
            batch.on_cached(layer)
        drawn, width, shared = np.full(len(ids), FINISHED, np.int32), batch.page_table.shape[1], batch.shared
        for index, row in enumerate(batch.spans.first_token + batch.spans.token_count - 1):
            if ids[row] < 0:
                continue
            sharing = np.flatnonzero((shared.first_token <= row) & (row < shared.first_token + shared.token_count))
            parts = [self.read(shared, span, width, shared.end[span]) for span in sharing]
            context = np.concatenate([*parts, self.read(batch.spans, index, width, batch.spans.end[index])])
            assert context[:, 1:].tolist() == [[position, self.version] for position in range(batch.positions[row] + 1)]
            if batch.sampling is not None:
                drawn[row] = next_token(context[:, 0], self.version, batch.sampling.block_draw[row])
                stops = batch.id_lists[batch.sampling.stop_start[row] : batch.sampling.stop_end[row]]
                self.last[batch.request_slots[row]] = FINISHED if drawn[row] in stops else drawn[row]
        return lambda: batch.sampling and SamplerOutput(drawn, *np.zeros((2, len(ids)), np.float32))

    def memory(self):
        return Memory(weights=int(self.version is not None), kv=self.pages)

    acquire_workspace = connect = close = lambda self: None


def assert_right(sample, end=END, start=0):
    """Its last turn, as each has random numbers of its own."""
    positions = np.arange(len(sample.token_ids), dtype=np.int32)
    draws, _ = uniform_pairs(np.full(len(positions), sample.stream, np.uint64), positions)
    for index in positions[max(start, sample.turn_start) :]:
        context = sample.prompt_ids + sample.token_ids[:index]
        assert sample.token_ids[index] == next_token(context, sample.versions[index], draws[index])
    turn, budget = sample.token_ids[sample.turn_start :], sample.params.max_tokens
    stops = np.isin(turn, [end, *sample.params.stop_token_ids])
    assert not stops[:-1].any() and len(turn) <= budget
    assert sample.finish_reason == ("stop" if stops.any() else "length" if len(turn) == budget else "abort")


def audit_pages(engine):
    """Every page is free, parked, idle or admitted, and only one of these. Only shared pages have several users."""
    pool, request_slots = engine._scheduler._pool, engine._scheduler._builder
    parked = [page for entry in pool._parked.values() for page in entry.pages]
    prompts = [
        page for group in {sequence.group for sequence in request_slots.sequences.values()} for page in group.pages
    ]
    users = Counter(
        [
            *prompts,
            *(page for request_slot in request_slots.sequences for page in request_slots.own_pages(request_slot)),
        ]
    )
    assert sorted([*pool._free, *parked, *pool._idle, *users]) == list(range(pool.capacity))
    assert all(count == (pool._users[page] if page in pool._keys else 1) for page, count in users.items())
    assert pool._by_key == {key: page for page, key in pool._keys.items()}
    assert all(parent in pool._keys for parent, _ in pool._by_key if isinstance(parent, int) and parent >= 0)
    assert all(page in pool._keys for entry in pool._parked.values() for page in entry.shared)
    assert pool.available == pool.capacity - len(users)


def engine_on(backend, monkeypatch, **options):
    monkeypatch.setattr(Placement, "open", lambda *_: backend)
    return RolloutEngine(CONFIG, **{"device": "cpu", "timeout": 30} | options)


def ready(monkeypatch, pages=400, lag=2, **options):
    """No sample of this engine draws an end token."""
    engine = engine_on(HashingBackend(pages, lag), monkeypatch, **{"seed": 0, "eos_token_ids": [100]} | options)
    engine.update_weights(weights(1), layout="torch")
    return engine
