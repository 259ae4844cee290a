"""Ctrl-C at any point leaves an engine that sleeps, updates and generates again."""

import contextlib
import functools
import sys

import numpy as np
import pytest
import torch
from checks import assert_on_policy, random_prompts, tokens
from interrupts import HOOKS, interrupt, points
from tiny import tiny_model

from rollout import RolloutEngine, SamplingParams, WeightsError

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
PROMPTS, PARAMS = random_prompts([18, 2]), SamplingParams(n=2, max_tokens=[1, 2], ignore_eos=True, seed=0)
DRIVER_FILES = r"cuda/(backend|runner|runtime/driver|runtime/memory)\.py"


class Trial:
    """An engine that goes from version 1 to version 2."""

    def __init__(self, place, trainers_device="cpu"):
        self.models = {version: tiny_model("llama", version).to(trainers_device) for version in (1, 2)}
        self.engine, self.expected = RolloutEngine(self.models[1], **place), {}
        for version in (2, 1):
            self.expected[version] = self.generate_under(version)

    def generate_under(self, version):
        self.engine.update_weights(self.models[version], version=version)
        return self.engine.generate(PROMPTS, PARAMS)

    def phase(self):
        self.generate_under(2)
        self.engine.sleep()

    def assert_right(self, samples):
        expected = self.expected[self.engine.version]
        assert tokens(samples) == tokens(expected)
        for sample, other in zip(samples, expected, strict=True):
            np.testing.assert_allclose(sample.logprobs, other.logprobs, atol=1e-4)

    def survive(self, hook, chosen, check_asleep):
        hits = 0
        for index, point in enumerate(chosen):
            print(point)
            self.assert_right(self.generate_under(1))
            hits += interrupt(hook, self.phase, point)
            if index % 3 == 0:
                with contextlib.suppress(WeightsError):
                    self.assert_right(self.engine.generate(PROMPTS, PARAMS))
            if index % 3 != 1:
                self.engine.sleep()
                assert self.engine.memory().total == 0
                check_asleep()
        self.assert_right(self.generate_under(1))
        assert hits > 0.8 * len(chosen)


@pytest.fixture
def fake(monkeypatch):
    import fake_driver

    return fake_driver.install(monkeypatch)


@HOOKS
def test_a_phase_can_be_interrupted_anywhere(native, hook):
    trial = Trial(native)
    for version, samples in trial.expected.items():
        assert_on_policy(trial.models[version], samples)
    trial.survive(hook, points(hook, trial.phase, 80), lambda: None)


def test_an_interrupt_leaves_nothing_with_the_driver(fake):
    def check_asleep():
        assert not fake.mapped and not fake.capturing
        assert "memory" not in fake.live.values()

    trial = Trial({"device": "gpu:0"})
    before = len(fake.live)
    trial.survive(sys.setprofile, points(sys.setprofile, trial.phase, 200, DRIVER_FILES), check_asleep)
    assert len(fake.live) == before
    trial.engine.close()
    assert not fake.live


def capture_anew(trial):
    """The driver is first used, and graphs are captured, in an engine's first phase only."""
    runner = trial.engine._backend._runner
    with runner.runtime.active():
        runner.runtime.capture([runner._scatter(1)])


def assert_captures_survive(trial):
    action = functools.partial(capture_anew, trial)
    for point in points(sys.setprofile, action, 100, "driver"):
        interrupt(sys.setprofile, action, point)
        trial.assert_right(trial.generate_under(1))


def test_an_interrupted_capture_is_ended(fake):
    assert_captures_survive(Trial({"device": "gpu:0"}))


def test_a_first_phase_can_be_interrupted_anywhere(fake):
    model = tiny_model("llama", num_hidden_layers=1)

    def phase(engine):
        with engine.generating(model):
            return engine.generate(PROMPTS, PARAMS)

    new = functools.partial(RolloutEngine, model, device="gpu:0")
    for point in points(sys.setprofile, functools.partial(phase, new()), 20, DRIVER_FILES):
        interrupt(sys.setprofile, functools.partial(phase, engine := new()), point)
        assert tokens(phase(engine)) == [[0], [0, 0]] * 2
        assert not fake.mapped


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_an_interrupt_leaves_nothing_with_the_real_driver():
    from cuda.bindings import driver as cu

    def check_asleep():
        assert torch.cuda.mem_get_info()[0] >= free - (8 << 20)
        assert int(cu.cuCtxGetCurrent()[1]) == context

    trial = Trial({"device": "gpu:0"}, "cuda")
    for version, samples in trial.expected.items():
        assert_on_policy(trial.models[version], samples)
    assert_captures_survive(trial)
    trial.engine.sleep()
    free, context = torch.cuda.mem_get_info()[0], int(cu.cuCtxGetCurrent()[1])
    trial.generate_under(1)
    trial.survive(sys.setprofile, points(sys.setprofile, trial.phase, 250, DRIVER_FILES), check_asleep)
