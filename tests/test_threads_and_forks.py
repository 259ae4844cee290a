"""An engine among threads, signal handlers and forked workers, and one that is dropped."""

import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from checks import assert_on_policy, in_a_fork, random_prompts, tokens
from ranks_launch import free_port
from tiny import tiny_model

from rollout import RolloutEngine, RolloutError, SamplingParams

MODEL, OTHER = tiny_model("llama"), tiny_model("llama", seed=1)
PARAMS = SamplingParams(n=2, max_tokens=12, ignore_eos=True)


def ready(place, **options):
    engine = RolloutEngine(MODEL, seed=0, **place, **options)
    engine.update_weights(MODEL)
    return engine


def test_threads_that_generate_and_update_at_once_get_their_own_right_samples(native):
    engine, batches = ready(native), [random_prompts([5 + seed, 30], seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(engine.generate, prompts, PARAMS) for prompts in batches]
        calls[0].result()
        pool.submit(engine.update_weights, OTHER).result()
    for prompts, call in zip(batches, calls, strict=True):
        assert [sample.prompt_ids for sample in call.result()[::2]] == prompts
        assert_on_policy({1: MODEL, 2: OTHER}, call.result())
    assert len({sample.stream for call in calls for sample in call.result()}) == 24


def test_another_thread_can_abort_a_session_that_is_being_iterated(native):
    with ready(native).session() as session, ThreadPoolExecutor(1) as pool:
        session.submit([[5], [6]], [SamplingParams(max_tokens=most, ignore_eos=True) for most in (1, 500)])
        samples = iter(session)
        next(samples)
        rest = pool.submit(list, samples)
        while not rest.running():
            pass
        aborted = session.abort()
    assert ([sample.finish_reason for sample in aborted], rest.result()) == (["abort"], [])
    assert_on_policy(MODEL, aborted)


def test_a_call_from_within_a_call_is_refused(native):
    def weights():
        signal.raise_signal(signal.SIGUSR1)
        yield from MODEL.state_dict().items()

    engine, before = ready(native), signal.signal(signal.SIGUSR1, lambda *_: engine.sleep())
    try:
        with pytest.raises(RolloutError, match=r"sleep\(\) cannot run during update_weights\(\)"):
            engine.update_weights(weights())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_on_policy(MODEL, engine.generate([[5, 6]], PARAMS))


def test_a_serving_engine_takes_no_call_but_close(native):
    server, address = ready(native), f"tcp://127.0.0.1:{free_port()}"
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(server.serve_prefill, address)
        while not (server._server or serving.done()):
            pass
        try:
            with pytest.raises(RolloutError, match="cannot run during serve_prefill"):
                server.sleep()
        finally:
            server.close()
    serving.result()
    assert server.memory().total == 0


@pytest.mark.parametrize("closes", [False, True])
def test_a_forked_worker_is_refused_and_harms_nothing(native, closes, capfd):
    def worker():
        for call in (lambda: held[0].generate([[5]], PARAMS), lambda: held[0].update_weights(OTHER)):
            with pytest.raises(RolloutError, match="after a fork"):
                call()
        if closes:
            held[0].close()
        held.clear()
        gc.collect()

    held, params = [ready(native)], SamplingParams(max_tokens=3, seed=0)
    before = held[0].generate(prompts := random_prompts([40]), params)
    in_a_fork(worker)
    assert tokens(held[0].generate(prompts, params)) == tokens(before)
    assert "Exception ignored" not in capfd.readouterr().err


def test_a_fork_that_drops_an_engine_leaves_the_driver_alone(monkeypatch):
    import fake_driver

    def worker():
        runner = weakref.ref(held.pop()._backend._runner)
        assert runner() is None and fake.mapped

    fake = fake_driver.install(monkeypatch)
    held = [ready({"device": "gpu:0"})]
    in_a_fork(worker)
    held[0].generate([[5, 6]], PARAMS)
    held.clear()
    assert not fake.mapped and not fake.live


@pytest.mark.parametrize("prefill", [None, "ipc:///nowhere"])
def test_dropping_an_engine_needs_no_garbage_collection(native, prefill):
    engine = ready(native, prefill=prefill)
    if not prefill:
        engine.generate([[5, 6]], PARAMS)
    gc.disable()
    try:
        backend = weakref.ref(engine._backend)
        del engine
        assert backend() is None
    finally:
        gc.enable()
