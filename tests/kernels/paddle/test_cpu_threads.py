"""How the CPU's GEMMs are shared among threads. benchmarks/cpu_contention.py times it."""

import threading
import weakref
from contextlib import closing

import numpy as np
import pytest
from checks import assert_on_policy, in_a_fork, random_prompts
from interrupts import HOOKS, interrupt, points
from tiny import tiny_model

from rollout import RolloutEngine, SamplingParams
from rollout_kernels.paddle import gemm as gemms
from rollout_kernels.paddle.runtime import threads
from rollout_kernels.paddle.runtime.threads import OPENBLAS, Threads

pytest.importorskip("paddle")

MODEL = tiny_model("llama")
PROMPTS, PARAMS = random_prompts([5, 70]), SamplingParams(n=2, max_tokens=3, ignore_eos=True, seed=0)


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(gemms, "HANDOFF", 1)  # so that a tiny model's GEMMs are shared
    before = OPENBLAS.get_threads()
    OPENBLAS.set_threads(3)
    yield
    OPENBLAS.set_threads(before)


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "rollout-products"]


def ready(model=MODEL):
    engine = RolloutEngine(model, device="cpu")
    engine.update_weights(model)
    return engine


def logprobs(engine):
    return [sample.logprobs.tolist() for sample in engine.generate(PROMPTS, PARAMS)]


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("width", [1, 50, 64, 4100])
def test_products_are_right_however_they_are_cut(count, width):
    rng, coordinator = np.random.default_rng(0), Threads()
    coordinator.count = count
    for shape in [(0,), (1,), (2,), (5,), (6,), (32,), (33,), (97,), (3, 4), (2, 5, 1)]:
        first = rng.standard_normal((*shape, 24), np.float32)
        second = rng.standard_normal((*shape[:-1], width, 24), np.float32).swapaxes(-1, -2)
        np.testing.assert_allclose(gemms.multiply(coordinator, first, second), first @ second, atol=1e-4)
    counts = np.array([1, 0, 70, 3, 0])
    rows, matrices = rng.standard_normal((74, 24), np.float32), rng.standard_normal((5, width, 24), np.float32)
    expected = np.einsum("ri,roi->ro", rows, matrices.repeat(counts, 0))
    np.testing.assert_allclose(gemms.multiply_groups(coordinator, rows, matrices, counts), expected, atol=1e-4)
    coordinator.stop()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_helpers_that_get_no_core_neither_delay_a_step_nor_change_it(family, monkeypatch):
    model, awake, help_out = tiny_model(family), threading.Event(), threads._help
    with closing(ready(model)) as engine:
        assert_on_policy(model, samples := engine.generate(PROMPTS, PARAMS))
    monkeypatch.setattr(threads, "_help", lambda jobs: (awake.wait(30), help_out(jobs)))
    with closing(ready(model)) as engine:
        assert logprobs(engine) == [sample.logprobs.tolist() for sample in samples]
        assert len(helpers()) == 2
        awake.set()


def test_a_piece_that_a_helper_has_begun_is_waited_for_and_its_error_raised():
    both, coordinator = threading.Barrier(2, timeout=30), Threads()

    def multiply(*_):
        both.wait()
        if threading.current_thread() in helpers():
            raise MemoryError

    with pytest.raises(MemoryError):
        coordinator.share(multiply, [(), ()], 2)
    coordinator.stop()


def test_a_helper_keeps_nothing_of_a_finished_product():
    """Or it would free Paddle's tensors as the interpreter exits, which aborts the process."""
    both, team, operand = threading.Barrier(2, timeout=30), Threads(), np.ones(1)
    team.share(lambda _: both.wait(), [(operand,), (operand,)], 2)
    operand = weakref.ref(operand)
    assert operand() is None
    team.stop()


def test_openblas_has_one_thread_in_a_step_and_its_own_number_otherwise(monkeypatch):
    seen, gemm = set(), gemms._gemm
    monkeypatch.setattr(gemms, "_gemm", lambda *operands: (seen.add(OPENBLAS.get_threads()), gemm(*operands)))
    with closing(ready()) as engine:
        logprobs(engine)
        assert (seen, OPENBLAS.get_threads()) == ({1}, 3)
        OPENBLAS.set_threads(1)
        engine.sleep()
        engine.update_weights(MODEL)
        logprobs(engine)
        assert not helpers() and OPENBLAS.get_threads() == 1


def test_steps_may_overlap_and_a_fork_in_one_gets_openblas_back():
    def restored():
        assert OPENBLAS.get_threads() == 3

    assert OPENBLAS.hold("first") == OPENBLAS.hold("second") == 3
    in_a_fork(restored)
    OPENBLAS.release("first")
    assert OPENBLAS.get_threads() == 1
    OPENBLAS.release("second")
    restored()


def test_a_fork_can_close_the_engine_and_run_another():
    def worker():
        engine.close()
        assert logprobs(ready()) == expected

    with closing(ready()) as engine:
        expected = logprobs(engine)
        in_a_fork(worker)
        assert_on_policy(MODEL, engine.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("end", ["sleep", "close", "drop"])
def test_no_thread_outlives_a_phase(end):
    engine = ready()
    logprobs(engine)
    started = helpers()
    assert len(started) == 2
    if end == "drop":
        del engine
        for helper in started:
            helper.join(30)
    else:
        getattr(engine, end)()
    assert not helpers()


@HOOKS
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_openblas_as_it_was(hook):
    def phase():
        with engine.generating(MODEL):
            engine.generate([[5, 6]], SamplingParams(max_tokens=1))

    with closing(ready()) as engine:
        for point in points(hook, phase, 100, "paddle/threads.py"):
            interrupt(hook, phase, point)
            engine.sleep()
            assert OPENBLAS.get_threads() == 3, point
        phase()
    for helper in helpers():
        helper.join(30)
    assert not helpers()
