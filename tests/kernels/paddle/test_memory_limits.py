"""An engine on the CPU in a process whose own memory is limited, though the machine has plenty."""

import re
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from checks import assert_on_policy
from tiny import tiny_model

from rollout import DeviceMemoryError, RolloutEngine, SamplingParams

pytest.importorskip("paddle")

from rollout_kernels.paddle.runtime import place

LIMITS = pytest.mark.parametrize("kind", [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")], ids=["-v", "-d"])


@contextmanager
def ulimit(kind, room):
    limit, before = getattr(resource, kind[0]), resource.getrlimit(getattr(resource, kind[0]))
    used = 1024 * int(re.search(rf"{kind[1]}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    try:
        resource.setrlimit(limit, (used + room, before[1]))
        yield
    finally:
        resource.setrlimit(limit, before)


@LIMITS
def test_weights_beyond_the_limit_are_refused_and_fit_once_it_is_lifted(kind):
    model = tiny_model("llama", intermediate_size=20_000)
    engine = RolloutEngine(model, device="cpu")
    with ulimit(kind, 20 << 20), pytest.raises(DeviceMemoryError, match="the weights need"):
        engine.update_weights(model)
    assert engine.memory().total == 0
    engine.update_weights(model)
    assert_on_policy(model, engine.generate([[5, 6]], SamplingParams(max_tokens=2)))


def test_the_first_step_of_a_process_finds_room_for_its_libraries():
    code = "import test_memory_limits as t; t.test_samples_wait_for_a_cache_that_cannot_grow(('RLIMIT_AS', 'VmSize'))"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


@LIMITS
def test_samples_wait_for_a_cache_that_cannot_grow(kind):
    model = tiny_model("llama", num_hidden_layers=8, num_attention_heads=4, num_key_value_heads=4, head_dim=256)
    engine = RolloutEngine(model, device="cpu")
    engine.update_weights(model)
    with ulimit(kind, room := 200 << 20):
        samples = engine.generate([[5, 6]], SamplingParams(n=256, max_tokens=2, ignore_eos=True))
    assert engine.memory().kv < room < 256 * engine._backend.limits.page_bytes
    assert [len(sample.token_ids) for sample in samples] == [2] * 256
    assert_on_policy(model, samples[::50])


def test_a_limit_that_is_reached_while_the_cache_is_copied_loses_nothing(monkeypatch):
    def map_memory(size):
        sizes.append(size)
        if engine._backend._pages >= 8 and sizes[-2] == size and not refused:  # after a layer has been copied
            refused.append(size)
            with ulimit(("RLIMIT_AS", "VmSize"), -(1 << 20)):
                return real(size)
        return real(size)

    model, sizes, refused, real = tiny_model("llama"), [], [], place.map_memory
    engine = RolloutEngine(model, device="cpu")
    engine.update_weights(model)
    monkeypatch.setattr(place, "map_memory", map_memory)
    samples = engine.generate([[5, 6]], SamplingParams(n=8, max_tokens=70, ignore_eos=True))
    assert refused and [len(sample.token_ids) for sample in samples] == [70] * 8
    assert_on_policy(model, samples)
