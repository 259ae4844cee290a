"""The cuda backend beside a PyTorch trainer on a real GPU: what the driver sees, and stream order."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from checks import assert_on_policy, logprob_errors, random_prompts
from tiny import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import DeviceMemoryError, RolloutEngine, SamplingParams

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu, pytest.mark.xdist_group("memory")]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
MIB = 1 << 20
SETTINGS = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]


def free_bytes(collect=True):
    if collect:
        gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


def take_all_but(size):
    torch.cuda.empty_cache()
    return torch.empty(free_bytes() - size, dtype=torch.uint8, device="cuda")


@pytest.fixture
def model():
    yield tiny_model("llama").cuda()
    torch.cuda.empty_cache()


def test_the_trainers_cached_blocks_are_taken_back(model):
    engine = RolloutEngine(model)
    with engine.generating(model):
        engine.generate([[5, 6]], GREEDY)
    take_all_but(32 * MIB)
    assert free_bytes() < 64 * MIB
    with engine.generating(model):
        assert_on_policy(model, engine.generate([[5, 6]], GREEDY))


@pytest.mark.parametrize("keep_weights", [False, True])
def test_a_wake_without_memory_takes_nothing(model, keep_weights):
    engine = RolloutEngine(model)
    engine.update_weights(model)
    (expected,) = engine.generate([[5, 6]], GREEDY)
    engine.sleep(keep_weights)

    def wake():
        if not keep_weights:
            engine.update_weights(model)
        return engine.generate([[5, 6]], GREEDY)[0]

    blocker, held = take_all_but(32 * MIB), engine.memory()
    free = free_bytes()
    with pytest.raises(DeviceMemoryError, match="has room for only"):
        wake()
    assert (engine.memory(), free_bytes()) == (held, free)
    del blocker
    assert wake().token_ids == expected.token_ids


def test_an_update_waits_for_the_trainers_stream(model):
    engine = RolloutEngine(model)
    engine.update_weights(model)
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        model.lm_head.weight.mul_(1)  # loads the kernel, which would otherwise wait for the GPU
        torch.cuda._sleep(10**9)
        model.lm_head.weight.mul_(2)
        engine.update_weights(model)
    torch.cuda.synchronize()
    assert_on_policy(model, engine.generate([[5, 6]], GREEDY))


def test_a_dropped_engine_frees_its_memory(model):
    engine = RolloutEngine(model)
    engine.update_weights(model)
    engine.generate([[5, 6]], GREEDY)
    held, before = engine.memory().total, free_bytes()
    del engine
    assert free_bytes(collect=False) - before >= held


def test_sleep_frees_the_cache_and_leaves_the_allocators_setting(model):
    settings, engine = [os.environ.get(name) for name in SETTINGS], RolloutEngine(model)
    with engine.generating(model):
        samples = engine.generate([[5, 6]], GREEDY)
        held, before = engine.memory(), free_bytes()
    assert free_bytes() - before >= held.total > held.kv > 0
    assert_on_policy(model, samples)
    assert [os.environ.get(name) for name in SETTINGS] == settings
    block = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    segments = torch.cuda.memory_snapshot()
    (segment,) = [each for each in segments if 0 <= block.data_ptr() - each["address"] < each["total_size"]]
    assert segment["is_expandable"] == ("expandable_segments:True" in settings)


@pytest.mark.parametrize("setting", SETTINGS)
def test_expandable_segments_change_nothing(setting):
    selection = "cached_blocks or without_memory or dropped_engine or allocators_setting"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", selection]
    subprocess.run(command, env=os.environ | {setting: "expandable_segments:True"}, check=True)


def test_a_full_size_model_is_accurate_and_holds_little_asleep():
    from rollout_examples.workloads import SHAPES

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["qwen3-1.7b"]), dtype=torch.bfloat16)
    before, engine = free_bytes(), RolloutEngine(model, seed=0)
    with engine.generating(model):
        samples = engine.generate(
            random_prompts([160] * 4, 150000), SamplingParams(n=4, max_tokens=64, ignore_eos=True)
        )
    assert before - free_bytes() <= 128 * MIB
    assert logprob_errors(model, samples).mean() < 0.03  # most of which is transformers' own rounding
    assert logprob_errors(model.float(), samples).mean() < 0.02
