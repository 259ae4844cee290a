"""Random use of an engine whose backend draws each token from a hash of what its pages really hold."""

import threading
import zlib

import numpy as np
import pytest
from tiny import FAMILIES

from rollout import RolloutEngine, SamplingParams, send_weights
from rollout.placement import Placement
from rollout.scheduling.streams import uniform_pairs
from rollout_examples.benchmark import random_weights
from rollout_kernels.backend import Limits, Memory
from rollout_kernels.batch import FINISHED, PAGE_SIZE, PREVIOUS_TOKEN, Drawn, pages_for

CONFIG, VOCABULARY, END = FAMILIES["llama"], 40, 2
WEIGHTS = random_weights(CONFIG, "cpu", "float32")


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
        self.limits = Limits(seats=12, prefill_tokens=40, lag=lag, page_bytes=2**28)
        self.most_pages, self.version = pages, 0
        self.release(False)

    def release(self, keep_weights):
        self.cache, self.pages = np.full((self.most_pages * PAGE_SIZE, 3), -1), 0  # token, position, version
        self.table, self.last = {}, {}

    def write_weights(self, tensors, copies):
        return []

    def acquire_weights(self):
        self.version += 1

    def fingerprint(self):
        return str(self.version)

    def transport(self):
        return lambda peer, sending: PageCopier(self, peer)

    def grow_cache(self, pages):
        self.pages = max(self.pages, min(pages, self.most_pages))
        return self.pages

    def read(self, spans, index, width, end):
        slots = np.arange(spans.start[index], end)
        slots = slots[(slots < spans.gap[index]) | (slots >= pages_for(spans.gap[index]) * PAGE_SIZE)]
        pages = np.array([self.table[spans.seat[index] * width + page] for page in slots // PAGE_SIZE])
        return self.cache[pages * PAGE_SIZE + slots % PAGE_SIZE]

    def run(self, batch):
        self.table.update(zip(batch.changed_pages.tolist(), batch.page_table.flat[batch.changed_pages], strict=True))
        rows = zip(batch.token_ids, batch.seats, strict=True)
        ids = np.array([self.last[seat] if token == PREVIOUS_TOKEN else token for token, seat in rows])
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
                self.last[batch.seats[row]] = FINISHED if drawn[row] == END else drawn[row]
        return lambda: batch.sampling and Drawn(drawn, *np.zeros((2, len(ids)), np.float32))

    memory = Memory
    acquire_workspace = connect = close = lambda self: None


def assert_right(sample):
    positions = np.arange(len(sample.token_ids), dtype=np.int32)
    draws, _ = uniform_pairs(np.full(len(positions), sample.stream, np.uint64), positions)
    for index in np.flatnonzero(sample.response_mask):
        context = sample.prompt_ids + sample.token_ids[:index]
        assert sample.token_ids[index] == next_token(context, sample.versions[index], draws[index])
    turn, budget = sample.token_ids[sample.turn_start :], sample.params.max_tokens
    assert END not in turn[:-1]
    assert sample.finish_reason == ("stop" if END in turn else "length" if len(turn) == budget else "abort")


@pytest.fixture(params=[0, 2], ids=["alone", "split"])
def prefill(request, tmp_path_factory, monkeypatch):
    """The addresses of that many prefill engines."""
    folder, servers = tmp_path_factory.mktemp("prefill"), {}
    for index in range(request.param):
        monkeypatch.setattr(Placement, "open", lambda *_, pages=(6, 40)[index]: HashingBackend(pages, lag=0))
        server = RolloutEngine(CONFIG, device="cpu")
        servers[address := f"ipc://{folder}/{index}"] = server
        threading.Thread(target=server.serve_prefill, args=[address], kwargs={"layout": "torch"}).start()
    yield list(servers)
    for server in servers.values():
        server.close()


@pytest.mark.parametrize("seed", range(12))
def test_every_sample_sees_its_own_context_and_no_page_is_lost(seed, prefill, monkeypatch):
    def update():
        for address in prefill:
            send_weights(WEIGHTS, address, timeout=30)
        engine.update_weights(WEIGHTS, layout="torch")

    rng = np.random.default_rng(seed)
    backend = HashingBackend(pages=[14, 30, 400][seed % 3], lag=seed % 2 * 2)
    monkeypatch.setattr(Placement, "open", lambda *_: backend)
    engine = RolloutEngine(CONFIG, device="cpu", seed=seed, prefill=prefill or None, timeout=30)
    opening = rng.integers(3, VOCABULARY, 70).tolist()
    update()
    delivered, submitted = [], 0
    with engine.session() as session:
        for action in rng.choice(
            ["poll", "submit", "resume", "abort", "update", "sleep"], 300, p=np.array([78, 8, 9, 3, 1, 1]) / 100
        ):
            if action == "submit":
                params = SamplingParams(n=int(rng.integers(1, 5)), max_tokens=int(rng.integers(1, 50)))
                prompt = opening[: rng.choice([0, 16, 32, 33, 69])] + rng.integers(3, 5, rng.integers(1, 3)).tolist()
                session.submit([prompt], params, tags=[rng.integers(3)])
                submitted += params.n
            elif action == "resume" and delivered and len((sample := delivered[-1]).token_ids) < 70:
                session.submit(sample.extend(opening[: rng.integers(20)]) if sample.finished else sample)
                submitted += 1
            elif action == "abort":
                delivered += session.abort([rng.integers(3)])
            elif action == "update":
                update()
            elif action == "sleep":
                engine.sleep(keep_weights=True)
            else:
                delivered += session.poll()
        delivered += session
    assert len(delivered) == submitted
    for sample in delivered:
        assert_right(sample)
    assert engine._scheduler._pool.available == backend.pages
    engine.close()
