"""Random use of an engine, against a simple model of it. Each token shows the context and weights that it came from."""

import sys
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hashing_backend import CONFIG, VOCABULARY, HashingBackend, assert_right, audit_pages, engine_on, ready, weights
from interrupts import HOOKS, interrupt, points

from rollout import DeviceMemoryError, RolloutEngine, SamplingParams, WeightsError, send_weights
from rollout.placement import Placement
from rollout_kernels.interface.attention import cascade_spans

ACTIONS = {"poll": 150, "submit": 12, "resume": 18, "go_on_from": 10, "abort": 6}
ACTIONS |= {"update": 2, "sleep": 2, "fail": 1, "squeeze": 2}


@pytest.fixture(params=[0, 2], ids=["alone", "split"])
def prefill(request, tmp_path_factory, monkeypatch):
    """The addresses of that many prefill engines."""
    folder, servers = tmp_path_factory.mktemp("prefill"), {}
    for index in range(request.param):
        monkeypatch.setattr(Placement, "open", lambda *_, pages=(8, 40)[index]: HashingBackend(pages, lag=0))
        server = RolloutEngine(CONFIG, device="cpu")
        servers[address := f"ipc://{folder}/{index}"] = server
        threading.Thread(target=server.serve_prefill, args=[address], kwargs={"layout": "torch"}).start()
    yield list(servers)
    for server in servers.values():
        server.close()


class User:
    """Makes calls, and knows what each must do."""

    def __init__(self, engine, session, backend, prefill, seed):
        self.engine, self.session, self.backend, self.prefill = engine, session, backend, prefill
        self.rng = np.random.default_rng(seed)
        self.opening = self.rng.integers(3, VOCABULARY, 70).tolist()
        self.version, self.has_weights = 0, False
        self.owed, self.delivered = Counter(), []  # by tag
        self.histories = set()  # the tokens that turns began with
        self.starts = Counter()  # by stream: where a copy of an aborted sample got numbers of its own

    def take(self, samples):
        for sample in samples:
            assert_right(sample, start=self.starts[sample.stream])
            self.owed[sample.tag] -= 1
            self.delivered.append(sample)
            assert not sample.turn_start or tuple(sample.token_ids[: sample.turn_start]) in self.histories

    def params(self, n):
        """Seeds repeat, so that different samples have the same random numbers, and equal ones the same tokens."""
        rng = self.rng
        stops, seed = rng.integers(VOCABULARY, size=rng.integers(2)).tolist(), [None, 0, 0, 1][rng.integers(4)]
        return SamplingParams(n=n, max_tokens=rng.choice([1, 2, 15, 16, 17, 33, 49]), stop_token_ids=stops, seed=seed)

    def earlier(self):
        """One of the last few samples, if it has room to grow."""
        recent = [sample for sample in self.delivered[-4:] if len(sample.prompt_ids + sample.token_ids) < 120]
        return recent[self.rng.integers(len(recent))] if recent else None

    def submit(self, prompt=None):
        rng, params = self.rng, self.params(int(self.rng.integers(1, 5)))
        opening = self.opening[: rng.choice([0, 16, 32, 33, 69])] + rng.integers(3, 5, rng.integers(1, 3)).tolist()
        self.session.submit([prompt or opening], params, tags=[tag := rng.integers(3)])
        self.owed[tag] += params.n

    def go_on_from(self):
        """A new prompt that repeats or extends an earlier sample's tokens."""
        if sample := self.earlier():
            more = self.rng.choice([-len(sample.token_ids), 0, 0, 3])
            self.submit((sample.prompt_ids + sample.token_ids + [3, 4, 5])[: more - 3 or None])

    def resume(self):
        if not (sample := self.earlier()):
            return
        params, copies = None, self.rng.choice([1, 1, 3])
        if sample.finished:
            sample = sample.extend(self.opening[: self.rng.choice([0, 1, 3, 19])])
            params = self.params(1) if self.rng.integers(2) else None
            self.histories.add(tuple(sample.token_ids))
        self.session.submit([sample] * copies, params)
        for sequence in list(self.session._pending)[-copies:][1:]:
            self.starts[sequence.key] = max(self.starts[sequence.key], len(sample.token_ids))
        self.owed[sample.tag] += copies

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
            assert self.backend.room < 16 and self.engine.memory().kv == 0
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
        audit_pages(self.engine)


@pytest.mark.parametrize("seed", range(12))
def test_every_sample_sees_its_own_context_and_no_page_is_lost(seed, prefill, monkeypatch):
    backend = HashingBackend(pages=[16, 30, 400][seed % 3], lag=seed % 2 * 2)
    engine = engine_on(backend, monkeypatch, seed=seed, prefill=prefill or None)
    with engine.session() as session:
        user, odds = User(engine, session, backend, prefill, seed), np.array([*ACTIONS.values()])
        for action in user.rng.choice([*ACTIONS], 300, p=odds / odds.sum()):
            getattr(user, action)()
            user.check()
        while session.pending:
            user.poll()
    assert not any(user.owed.values())
    assert engine._scheduler._kv_cache.available == backend.pages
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
        assert engine._scheduler._kv_cache.available == backend.pages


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


@pytest.mark.parametrize("asked_again", [False, True])
def test_a_prompt_that_extends_a_sample_does_not_take_its_pages(asked_again, monkeypatch):
    engine, params, question = ready(monkeypatch), SamplingParams(max_tokens=5, seed=0), [5, 6, 7]
    (first,) = engine.generate([question], params)
    (second,) = engine.generate([question + first.token_ids + [8, 9, 10]], params)
    if asked_again:
        engine.generate([question], params)
    assert_right(engine.generate([second.extend([11])])[0], end=100)
    audit_pages(engine)


def test_branches_and_retries_of_a_turn_compute_only_its_last_page_again(monkeypatch):
    def prefilled(samples):
        before = engine.stats()["prefill_tokens"]
        for each in engine.generate(samples):
            assert_right(each, end=100)
        audit_pages(engine)
        return engine.stats()["prefill_tokens"] - before

    engine = ready(monkeypatch)
    (sample,) = engine.generate([[5] * 20], SamplingParams(max_tokens=70))
    assert prefilled([sample.extend([6] * 13)] * 8) == 13 + 7 * (83 % 16)
    assert prefilled([sample.extend([6] * 13)]) == 83 % 16
    assert prefilled([sample.extend([7] * 13)]) == 70 % 16 + 13


def test_a_turn_runs_as_many_lines_after_a_long_episode_as_after_a_short_one(monkeypatch):
    def lines_of_last_turn(pages):
        lines = Counter()

        def trace(frame, *_):
            if frame.f_globals["__name__"].startswith("rollout."):
                lines[frame.f_code.co_name] += 1
            return trace

        engine = ready(monkeypatch)
        (sample,) = engine.generate([[5] * 16 * pages], SamplingParams(max_tokens=3))
        with engine.session() as session:
            for added, tracer in (16 * pages, None), (9, None), (9, trace):
                sys.settrace(tracer)
                session.submit(sample.extend([6] * added))
                (sample,) = session
        sys.settrace(None)
        assert_right(sample, end=100)
        del lines["<lambda>"]  # a bisection's key
        return lines

    assert lines_of_last_turn(2) == lines_of_last_turn(12)


def test_the_work_of_a_dropped_session_ends_with_it(monkeypatch):
    engine = ready(monkeypatch)
    session = engine.session()
    session.submit([[5]] * 20, SamplingParams(max_tokens=100))
    session.poll()
    del session
    engine.update_weights(weights(2), layout="torch")
    engine.generate([[6]], SamplingParams(max_tokens=3))
    assert engine.stats()["generated_tokens"] == 3
    assert engine._scheduler._kv_cache.available == engine.memory().kv


@pytest.mark.parametrize("ending", ["leave", "drop", "update", "sleep"])
def test_unused_cache_is_capped_again_after_the_session_or_phase_that_took_turns(ending, monkeypatch):
    def pages_after(prompts):
        for prompt in prompts:
            engine.generate([prompt], SamplingParams(max_tokens=1))
        return engine.memory().kv

    engine = ready(monkeypatch)
    session = engine.session()
    session.submit(engine.generate([[5]], SamplingParams(max_tokens=1))[0].extend([6]))
    list(session)
    held = pages_after([token] * 17 for token in range(3, 20))
    assert held > 34
    if ending == "leave":
        session.__exit__(None, None, None)
    elif ending == "drop":
        del session
    elif ending == "update":
        engine.update_weights(weights(2), layout="torch")
    else:
        engine.sleep(keep_weights=True)
    assert pages_after([token] * 17 for token in range(20, 40)) <= (8 if ending == "sleep" else held)


def test_a_prompt_and_its_first_tokens_take_one_step(monkeypatch):
    engine = ready(monkeypatch)
    engine.generate([[5] * 16], SamplingParams(n=3, max_tokens=1))
    (batch,) = engine._backend.batches
    assert batch.query_lens.tolist() == [16, 1, 1] and batch.samples.all()


def test_prefill_rides_along_with_decode_under_the_token_budget(monkeypatch):
    engine = ready(monkeypatch)
    with engine.session() as session:
        session.submit([[5]], SamplingParams(n=2, max_tokens=20))
        session.poll()
        session.poll()
        session.submit([[6] * 18], SamplingParams(max_tokens=2))
        for sample in session:
            assert_right(sample, end=100)
    batches = engine._backend.batches
    assert len(batches) == 20 and max(len(batch.token_ids) for batch in batches) <= 8
    assert engine.stats()["prefill_tokens"] == 17


def test_samples_that_arrive_apart_prefill_and_read_their_prompt_once(monkeypatch):
    engine, prompts = ready(monkeypatch), [[5] * 20, [6] * 20]
    with engine.session() as session:
        for index in range(12):
            session.submit([prompts[index % 2]], SamplingParams(max_tokens=30))
            session.poll()
        for sample in session:
            assert_right(sample, end=100)
    batches = engine._backend.batches
    assert engine.stats()["prefill_tokens"] == 2 * 19
    assert cascade_spans(max(batches, key=lambda batch: batch.output_count))[1].token_count.tolist() == [6, 6]
    assert len(batches) < 30 + 11, "a step for each poll would start the last sample that late"


def test_a_sequence_keeps_its_length_when_the_stop_ids_are_listed_anew(monkeypatch):
    engine = ready(monkeypatch)
    with engine.session() as session:
        session.submit([[5]], SamplingParams(max_tokens=60, stop_token_ids=[101]), tags=["long"])
        samples = session.poll()
        for index in range(20):
            session.submit([[6]], SamplingParams(max_tokens=1, stop_token_ids=[index]))
            samples += session.poll() + session.poll()
        for sample in [*samples, *session]:
            assert_right(sample, end=100)
