"""Random use of an engine, against a simple model of it. Each token shows the context and weights that it came from."""

import sys
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hashing_backend import CONFIG, VOCABULARY, HashingBackend, assert_right, weights
from interrupts import HOOKS, interrupt, points

from rollout import DeviceMemoryError, RolloutEngine, SamplingParams, WeightsError, send_weights
from rollout.placement import Placement

ACTIONS = {"poll": 150, "submit": 16, "resume": 16, "abort": 6, "update": 3, "sleep": 3, "fail": 2, "squeeze": 2}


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


def engine_on(backend, monkeypatch, **options):
    monkeypatch.setattr(Placement, "open", lambda *_: backend)
    return RolloutEngine(CONFIG, device="cpu", timeout=30, **options)


class User:
    """Makes calls, and knows what each must do."""

    def __init__(self, engine, session, backend, prefill, seed):
        self.engine, self.session, self.backend, self.prefill = engine, session, backend, prefill
        self.rng = np.random.default_rng(seed)
        self.opening = self.rng.integers(3, VOCABULARY, 70).tolist()
        self.version, self.has_weights = 0, False
        self.owed, self.delivered = Counter(), []  # by tag

    def take(self, samples):
        for sample in samples:
            assert_right(sample)
            self.owed[sample.tag] -= 1
            self.delivered.append(sample)

    def submit(self):
        rng = self.rng
        stops = rng.integers(VOCABULARY, size=rng.integers(2)).tolist()
        params = SamplingParams(n=int(rng.integers(1, 5)), max_tokens=int(rng.integers(1, 50)), stop_token_ids=stops)
        prompt = self.opening[: rng.choice([0, 16, 32, 33, 69])] + rng.integers(3, 5, rng.integers(1, 3)).tolist()
        self.session.submit([prompt], params, tags=[tag := rng.integers(3)])
        self.owed[tag] += params.n

    def resume(self):
        if self.delivered and len((sample := self.delivered[-1]).token_ids) < 70:
            self.session.submit(sample.extend(self.opening[: self.rng.integers(20)]) if sample.finished else sample)
            self.owed[sample.tag] += 1

    def abort(self):
        self.take(self.session.abort([tag := self.rng.integers(3)]))
        assert not self.owed[tag]

    def poll(self):
        try:
            self.take(self.session.poll())
        except WeightsError:
            assert not self.has_weights
            self.update()
        except DeviceMemoryError:
            assert self.backend.room < 14 and self.engine.memory().kv == 0
            self.backend.room = self.backend.most_pages

    def update(self):
        if not self.backend.room:
            with pytest.raises(DeviceMemoryError):
                self.engine.update_weights(weights(-1), layout="torch")
            self.backend.room = self.backend.most_pages
            return
        self.version, self.has_weights = self.version + 1, True
        self.engine.update_weights(weights(self.version), layout="torch")
        for address in self.prefill:
            send_weights(weights(self.version), address, timeout=30)

    def fail(self):
        """A wrong name leaves the old weights, and NaN leaves none."""
        late = self.backend.room and self.rng.integers(2)
        with pytest.raises(WeightsError):
            self.engine.update_weights(weights(np.nan) if late else weights(-1) | {"odd": np.ones(1)}, layout="torch")
        self.has_weights &= not late

    def sleep(self):
        self.engine.sleep(keep_weights := bool(self.rng.integers(2)))
        self.has_weights &= keep_weights
        assert self.engine.memory().kv == 0

    def squeeze(self):
        """The trainer takes memory, or gives it back."""
        self.backend.room = int(self.rng.choice([0, 3, 9, self.backend.most_pages]))
        self.sleep()

    def check(self):
        assert self.session.pending == self.owed.total()
        assert (self.engine.version, self.engine.memory().weights) == (self.version, self.has_weights)


@pytest.mark.parametrize("seed", range(12))
def test_every_sample_sees_its_own_context_and_no_page_is_lost(seed, prefill, monkeypatch):
    backend = HashingBackend(pages=[14, 30, 400][seed % 3], lag=seed % 2 * 2)
    engine = engine_on(backend, monkeypatch, seed=seed, prefill=prefill or None)
    with engine.session() as session:
        user, odds = User(engine, session, backend, prefill, seed), np.array([*ACTIONS.values()])
        for action in user.rng.choice([*ACTIONS], 300, p=odds / odds.sum()):
            getattr(user, action)()
            user.check()
        while session.pending:
            user.poll()
    assert not any(user.owed.values())
    assert engine._scheduler._pool.available == backend.pages
    engine.close()


@HOOKS
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_session_goes_on_and_loses_no_sample(hook, monkeypatch):
    """Memory is short, so that samples are preempted too."""

    def start():
        engine.update_weights(weights(1), version=1, layout="torch")
        session, params = engine.session(), SamplingParams(n=2, max_tokens=19, seed=2)
        session.submit([[5] * 18, [5] * 17, [6]], params, tags=["a", "b", "c"])
        return session, []

    def work():
        for step in range(20):
            delivered.extend(session.poll())
            if step == 1:
                delivered.extend(session.abort(["c"]))
                engine.update_weights(weights(2), version=2, layout="torch")
                session.submit([[7, 8]], SamplingParams(max_tokens=2, seed=1), tags=["d"])
        engine.sleep(keep_weights=True)

    engine = engine_on(backend := HashingBackend(pages=24, lag=2), monkeypatch)
    session, delivered = start()
    backend.room = 7
    chosen = points(hook, work, 100, "scheduling|session|engine")
    assert engine.stats()["preemptions"]
    for point in chosen:
        print(point)
        session.abort()
        session, delivered = start()
        interrupt(hook, work, point)
        engine.update_weights(weights(3), version=3, layout="torch")
        for _ in range(100):
            delivered += session.poll()
        assert not session.pending
        for sample in delivered:
            assert_right(sample)
        names = Counter((sample.tag, sample.sample_index) for sample in delivered)
        assert max(names.values()) == 1
        # But for those on their way back to the caller.
        assert len(names.keys() - {("d", 0)}) == 6 or point[0][0].endswith("session.py")
        assert engine._scheduler._pool.available == backend.pages


@pytest.mark.parametrize("prefill", [2], indirect=True)
def test_an_interrupt_with_pages_on_their_way_spoils_no_later_sample(prefill, monkeypatch):
    def phase(prompts=([5] * 40, [6] * 30, [7] * 20)):
        samples = engine.generate(prompts, SamplingParams(max_tokens=2, seed=0))
        engine.sleep(keep_weights=True)
        return samples

    engine = engine_on(HashingBackend(pages=30, lag=2), monkeypatch, prefill=prefill)
    for address in prefill:
        send_weights(weights(1), address, timeout=30)
    engine.update_weights(weights(1), layout="torch")
    phase()
    for point in points(sys.setprofile, phase, 40, "disaggregation"):
        print(point)
        interrupt(sys.setprofile, phase, point)
        for sample in phase([[8] * 50, [9] * 40]):
            assert_right(sample)
    engine.close()


def test_samples_aborted_after_an_interrupt_keep_their_tokens(monkeypatch):
    def press_ctrl_c(batch):
        raise KeyboardInterrupt

    engine = engine_on(backend := HashingBackend(pages=30, lag=0), monkeypatch, eos_token_ids=[100])
    engine.update_weights(weights(1), layout="torch")
    with engine.session() as session:
        session.submit([[5, 6]], SamplingParams(n=2))
        for _ in range(20):
            session.poll()
        backend.run = press_ctrl_c
        with suppress(KeyboardInterrupt):
            session.poll()
        assert [len(sample.token_ids) for sample in session.abort()] == [19, 19]


def test_a_session_that_never_empties_keeps_nothing_of_earlier_requests(monkeypatch):
    engine = engine_on(backend := HashingBackend(pages=400, lag=2), monkeypatch, eos_token_ids=[100])
    engine.update_weights(weights(1), layout="torch")
    with engine.session() as session:
        session.submit([[5]], SamplingParams(max_tokens=500))
        for index in range(100):
            session.submit([[6]], SamplingParams(max_tokens=1, stop_token_ids=[101 + index]))
            session.poll()
        assert session.pending
    assert backend.longest_lists < 50
