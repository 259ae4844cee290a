"""A backend that draws each token from a hash of what its pages really hold, and the check of its samples."""

import copy
import zlib
from collections import Counter

import numpy as np
from tiny import FAMILIES

from rollout import RolloutEngine
from rollout.placement import Placement
from rollout_examples.benchmark import random_weights
from rollout_kernels.interface.attention import cascade_spans
from rollout_kernels.interface.backend import Limits, Memory
from rollout_kernels.interface.batch import PREVIOUS_TOKEN, SamplerOutput
from rollout_kernels.interface.sequence_table import FINISHED, PAGE_SIZE, SEQUENCE, pages_for

CONFIG, VOCABULARY, END = FAMILIES["llama"], 40, 2
_WEIGHTS = random_weights(CONFIG, "cpu", "float32")
_MARKED = "norm.weight"


def weights(version):
    """The backend reads the version from them. NaN fails once it is written."""
    return _WEIGHTS | {_MARKED: np.full_like(_WEIGHTS[_MARKED], version)}


def next_token(context, version, key):
    return zlib.crc32(np.array([*context, version, key], np.uint64).tobytes()) % VOCABULARY


class PageCopier:
    """A `Channel` that writes at once, from whichever thread. Each layer carries the same values."""

    def __init__(self, backend, peer):
        self.backend, self.peer = backend, peer

    def send(self, layer, pages):
        self.peer.send_array(self.backend.cache.reshape(-1, PAGE_SIZE, 3)[pages])

    def receive(self, layer, pages):
        self.peer.receive_into(values := np.empty((len(pages), PAGE_SIZE, 3), int))
        self.backend.cache.reshape(-1, PAGE_SIZE, 3)[pages] = values

    follow = finish = store = close = lambda self: None


class HashingBackend:
    exchange = None

    def __init__(self, pages, lag):
        self.limits = Limits(request_slots=12, prefill_tokens=40, token_budget=8, lag=lag, page_bytes=2**28)
        self.most_pages = self.room = pages  # the trainer may leave less room
        self.longest_lists, self.batches = 0, []
        self.release(False)

    def release(self, keep_weights):
        self.pages, self.table, self.sequences = 0, {}, np.zeros(self.limits.request_slots, SEQUENCE)
        self.cache = np.full((self.most_pages * PAGE_SIZE, 3), -1)  # token, position, version
        self.version = self.version if keep_weights else None

    def write_weights(self, tensors, copies):
        for each in copies:
            if each.target.name == _MARKED:
                if np.isnan(version := tensors[each.source][0]):
                    return [each]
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

    def read(self, request_slot, start, end, gap):
        slots = np.arange(start, end)
        slots = slots[(slots < gap) | (slots >= pages_for(gap) * PAGE_SIZE)]
        pages = np.array([self.table[request_slot, page] for page in slots // PAGE_SIZE], int)
        return self.cache[pages * PAGE_SIZE + slots % PAGE_SIZE]

    def run(self, batch):
        """It knows the tables only through their changes, and counts each sequence's length by itself."""
        tables, self.batches = batch.tables, [*self.batches[-99:], batch]
        for index in tables.changed_pages.tolist():
            self.table[divmod(index, tables.pages.shape[1])] = tables.pages.flat[index]
        self.sequences.view(np.int32)[tables.changed_words] = tables.sequences.view(np.int32)[tables.changed_words]
        self.longest_lists = max(self.longest_lists, len(tables.id_lists))
        assert len(set(batch.request_slots)) == len(batch.request_slots) and batch.query_lens.min(initial=1) > 0
        assert batch.cached_lens.tolist() == self.sequences["length"][batch.request_slots].tolist()
        assert len(batch.token_ids) <= max(self.limits.prefill_tokens, batch.output_count)
        ids = [self.write(slot, token) for slot, token in zip(batch.token_slots, batch.token_ids, strict=True)]
        for layer in range(CONFIG["num_hidden_layers"] if batch.on_cached else 0):
            batch.on_cached(layer)
        contexts = [[] for _ in ids]
        spans, prefixes = cascade_spans(batch)
        for first, count, slot, start, end, gap in zip(*prefixes, strict=True):
            contexts[first : first + count] = [[self.read(slot, start, end, gap)]] * count
        for first, count, slot, start, end, gap in zip(*spans, strict=True):
            last = first + count - 1
            contexts[last] = np.concatenate([*contexts[last], self.read(slot, start, end, gap)])
            expected = [[position, self.version] for position in range(batch.token_indices[last] + 1)]
            assert ids[last] == FINISHED or contexts[last][:, 1:].tolist() == expected
        drawn = []
        for slot, last in zip(
            batch.request_slots[batch.samples], batch.query_lens.cumsum()[batch.samples] - 1, strict=True
        ):
            sequence = self.sequences[slot]
            drawn.append(FINISHED if ids[last] < 0 else next_token(contexts[last][:, 0], self.version, sequence["key"]))
            stops = tables.id_lists[sequence["stop_start"] : sequence["stop_end"]]
            sequence["last_token"] = FINISHED if drawn[-1] in stops else drawn[-1]
        return lambda: SamplerOutput(np.array(drawn, np.int32), *np.zeros((2, len(drawn)), np.float32))

    def write(self, request_slot, token):
        sequence = self.sequences[request_slot]
        token, index = sequence["last_token"] if token == PREVIOUS_TOKEN else token, sequence["length"]
        slot = index if index < sequence["prefix_len"] else index + -sequence["prefix_len"] % PAGE_SIZE
        page = self.table[request_slot, slot // PAGE_SIZE]
        assert page < self.pages
        if token != FINISHED:
            self.cache[page * PAGE_SIZE + slot % PAGE_SIZE] = token, index, self.version
        sequence["length"] += 1
        return token

    def memory(self):
        return Memory(weights=int(self.version is not None), kv=self.pages)

    acquire_workspace = connect = close = lambda self: None


def assert_right(sample, end=END, start=0):
    """Its last turn, as each has random numbers of its own."""
    for index in range(max(start, sample.turn_start), len(sample.token_ids)):
        context = sample.prompt_ids + sample.token_ids[:index]
        assert sample.token_ids[index] == next_token(context, sample.versions[index], sample.stream)
    turn, budget = sample.token_ids[sample.turn_start :], sample.params.max_tokens
    stops = np.isin(turn, [end, *sample.params.stop_token_ids])
    assert not stops[:-1].any() and len(turn) <= budget
    assert sample.finish_reason == ("stop" if stops.any() else "length" if len(turn) == budget else "abort")


def audit_pages(engine):
    """Every page is free, parked, idle or admitted, and only one of these. Only shared pages have several users."""
    pool, slots = copy.copy(engine._scheduler._kv_cache), engine._scheduler._slots
    pool._released, pool._users, pool._idle = pool._released.copy(), pool._users.copy(), pool._idle.copy()
    pool._settle_released()  # on a copy, so that samples can still take the runs over
    parked = [page for entry in pool._parked.values() for page in entry.pages]
    prompts = [page for group in {sequence.group for sequence in slots.sequences.values()} for page in group.pages]
    users = Counter([*prompts, *(page for slot in slots.sequences for page in slots.own_pages(slot))])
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
