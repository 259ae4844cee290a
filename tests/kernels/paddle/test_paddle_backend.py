"""What only the paddle backend has. The suites that run on every backend check its results."""

import os
from pathlib import Path

import numpy as np
import pytest
from tiny import FAMILIES, reference_logprobs, tiny_model

from rollout import DeviceMemoryError, RolloutEngine, RolloutError, SamplingParams, WeightsError

paddle = pytest.importorskip("paddle")

from rollout_kernels.paddle.runtime import place  # noqa: E402

PROMPTS = [list(range(3, 3 + length)) for length in (1, 5, 17, 18, 70, 150)]
PARAMS = SamplingParams(n=3, max_tokens=[2, 20, 36], top_k=90, top_p=0.95, ignore_eos=True, seed=0)
TOLERANCES = [("float32", 1e-5), ("bfloat16", 0.03), ("float16", 0.004)]


def errors(model, samples):
    return np.concatenate(
        [
            reference_logprobs(model, s.prompt_ids, s.token_ids)[range(len(s.token_ids)), s.token_ids] - s.logprobs
            for s in samples
        ]
    )


def generate(model, source=None, **options):
    engine = RolloutEngine(model, **options)
    with engine.generating(source or model):
        return engine.generate(PROMPTS, PARAMS)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("family", ["qwen3", "ernie4_5"])
def test_an_accelerator_matches_transformers(accelerator, family, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(place.Place, "tile_bytes", 1 << 16)
    model = tiny_model(family)
    assert np.abs(errors(model, generate(model, dtype=dtype, **accelerator))).mean() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_an_accelerators_experts_match_transformers(accelerator, dtype, tolerance):
    """The median, because rounding can tip a token to another expert."""
    model = tiny_model("ernie4_5_moe")
    assert np.median(np.abs(errors(model, generate(model, dtype=dtype, **accelerator)))) < tolerance


def test_an_accelerators_copies_transpose_cast_and_check(accelerator):
    model = tiny_model("llama3")
    model.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()})
    state = {name: paddle.to_tensor(value.numpy()).astype("bfloat16") for name, value in model.state_dict().items()}
    state = {name: value.T.contiguous() if "proj" in name else value for name, value in state.items()}
    assert np.abs(errors(model, generate(model, state, dtype="float32", **accelerator))).max() < 1e-4
    for name, value in [("lm_head.weight", 1), ("model.norm.weight", np.inf)]:  # the head is tied
        with pytest.raises(WeightsError, match=name):
            generate(model, state | {name: paddle.full_like(state[name], value)}, **accelerator)


def test_a_trainers_autocast_neither_matters_nor_changes(accelerator):
    model = tiny_model("llama")
    expected = generate(model, **accelerator)
    amp = paddle.base.core._get_amp_attrs()  # `auto_cast` itself declines to do this on some devices
    before = amp._amp_level, amp._amp_dtype
    amp._amp_level, amp._amp_dtype = paddle.base.core.AmpLevel.O2, "bfloat16"
    try:
        samples = generate(model, **accelerator)
        assert amp._amp_level == paddle.base.core.AmpLevel.O2
    finally:
        amp._amp_level, amp._amp_dtype = before
    assert [sample.logprobs.tolist() for sample in samples] == [sample.logprobs.tolist() for sample in expected]


def test_a_trainers_default_dtype_does_not_matter():
    model = tiny_model("llama")
    paddle.set_default_dtype("float16")
    try:
        samples = generate(model)
    finally:
        paddle.set_default_dtype("float32")
    assert np.abs(errors(model, samples)).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "cpu", "dtype": "bfloat16"}, "no bfloat16"), ({"device": "gpu:1"}, "current device, which is cpu")],
)
def test_what_paddle_cannot_run_is_refused(options, message):
    with pytest.raises(RolloutError, match=message):
        RolloutEngine(FAMILIES["llama"], backend="paddle", **options)


def test_sleep_returns_the_memory_to_the_system():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model = tiny_model("llama", intermediate_size=20_000)
    engine = RolloutEngine(model)
    for _ in range(2):  # malloc keeps blocks of a size that it has seen freed
        engine.update_weights(model)
        held, awake = engine.memory().total, resident()
        engine.sleep()
        assert awake - resident() > 0.95 * held > 30e6


def test_the_cache_stays_within_the_hosts_free_memory(monkeypatch):
    model = tiny_model("llama")
    engine = RolloutEngine(model)
    monkeypatch.setattr(place, "free_host_bytes", lambda: place.HEADROOM_BYTES + budget - engine.memory().total)
    budget = 1000
    with pytest.raises(DeviceMemoryError, match="more than cpu has free"):
        engine.update_weights(model)
    budget = 600_000
    engine.update_weights(model)
    samples = engine.generate(PROMPTS, PARAMS)
    assert engine.memory().total <= budget and np.abs(errors(model, samples)).max() < 1e-4


def test_free_memory_respects_a_containers_limit(tmp_path):
    for name, text in {
        "proc/meminfo": "MemFree: 1 kB\nMemAvailable: 8 kB\n",
        "sys/fs/cgroup/memory.max": "max\n",
        "sys/fs/cgroup/memory.stat": "anon 1000\nfile 3000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert place.free_host_bytes(tmp_path) == 8192
    (tmp_path / "sys/fs/cgroup/memory.max").write_text("5000\n")
    assert place.free_host_bytes(tmp_path) == 4000
