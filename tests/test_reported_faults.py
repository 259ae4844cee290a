"""Faults that users of other engines have met, as far as no other file's tests cover them whole."""

import numpy as np
import pytest
import torch
from checks import assert_on_policy, random_prompts, tokens
from tiny import tiny_model
from tokenizers import Tokenizer, models

from rollout import DeviceMemoryError, RolloutEngine, SamplingParams, WeightsError

GREEDY = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
MODEL, OTHER = (tiny_model("llama", seed, num_hidden_layers=1) for seed in range(2))


@pytest.fixture(params=["float32", "float16", "bfloat16", "fp8"])
def stored(request, cuda, monkeypatch):
    """Options for each way to store the trainer's float32 weights, and the cache. New memory is all NaN."""
    from rollout_kernels.cuda.runtime import driver

    if driver.DriverRuntime.__name__ == "HostRuntime":
        import host_runtime

        monkeypatch.setattr(host_runtime, "PROPERTIES", host_runtime.PROPERTIES._replace(capability=89))
        if request.param == "bfloat16":
            pytest.skip("Triton's interpreter cannot multiply bfloat16")
    else:
        from cuda.bindings import driver as cu

        def map_and_spoil(runtime, address, size, map_memory=driver.DriverRuntime.map):
            if mapped := map_memory(runtime, address, size):
                driver.check(cu.cuMemsetD8Async(address, 0xFF, size, runtime.stream))
            return mapped

        monkeypatch.setattr(driver.DriverRuntime, "map", map_and_spoil)
    return cuda | ({"dtype": "float16", "quantization": "fp8"} if request.param == "fp8" else {"dtype": request.param})


def answer(engine, model):
    engine.update_weights(model)
    (sample,) = engine.generate([[5, 6]], GREEDY)
    return sample.token_ids, sample.logprobs.tolist()


def test_sleep_loses_nothing_that_an_update_does_not_bring_back(stored):
    engine = RolloutEngine(MODEL, **stored)
    before = answer(engine, MODEL)
    for _ in range(3):
        engine.sleep()
        assert answer(engine, MODEL) == before


def test_graphs_from_before_an_update_agree_with_eager_steps_of_a_new_engine(stored, monkeypatch):
    from rollout_kernels.cuda.runtime import driver

    def counting(runtime, program, capture=driver.DriverRuntime.capture):
        replay = capture(runtime, program)
        return lambda: replays.append(replay())

    def refuse(*_):
        raise AssertionError("only the graphs from before the update may run")

    replays, engine = [], RolloutEngine(MODEL, **stored)
    monkeypatch.setattr(driver.DriverRuntime, "capture", counting)
    old = answer(engine, MODEL)
    engine._backend._runner.trace, count = refuse, len(replays)
    replayed = answer(engine, OTHER)
    assert len(replays) == 2 * count == 4 * GREEDY.max_tokens  # a forward pass and a sampler for each token
    monkeypatch.setattr(driver.DriverRuntime, "capture", lambda runtime, program: lambda: runtime.run(program))
    assert old != replayed == answer(RolloutEngine(OTHER, **stored), OTHER)


@pytest.mark.parametrize("fitting", [0, 1])
def test_a_wake_that_fails_midway_keeps_nothing_of_what_it_took(cuda, monkeypatch, fitting):
    """The device runs out at the workspace, or at the cache, once the workspace is taken."""
    from rollout_kernels.cuda.runtime import driver

    def map_some(runtime, address, size, map_memory=driver.DriverRuntime.map):
        if len(taken) == fitting:
            return False
        taken.append(address)
        return map_memory(runtime, address, size)

    def unmap(runtime, address, size, unmap_memory=driver.DriverRuntime.unmap):
        returned.append(address)
        unmap_memory(runtime, address, size)

    engine, taken, returned = RolloutEngine(MODEL, **cuda), [], []
    expected = answer(engine, MODEL)
    engine.sleep(keep_weights=True)
    asleep = engine.memory()
    with monkeypatch.context() as short, pytest.raises(DeviceMemoryError):
        short.setattr(driver.DriverRuntime, "map", map_some)
        short.setattr(driver.DriverRuntime, "unmap", unmap)
        engine.generate([[5, 6]], GREEDY)
    assert (len(taken), returned, engine.memory()) == (fitting, taken, asleep)
    (sample,) = engine.generate([[5, 6]], GREEDY)
    assert (sample.token_ids, sample.logprobs.tolist()) == expected


def test_an_adapter_on_k_proj_alone_changes_only_that_and_needs_the_other_weights(native):
    from rollout_kernels.interface.copies import Adapted

    name, changed = "model.layers.0.self_attn.k_proj.weight", tiny_model("llama", num_hidden_layers=1)
    base, rng = MODEL.state_dict()[name].numpy(), np.random.default_rng(0)
    left, right = rng.standard_normal((len(base), 4), "f4"), rng.standard_normal((4, base.shape[1]), "f4")
    changed.state_dict()[name].add_(torch.from_numpy(0.1 * left @ right))
    engine, adapter = RolloutEngine(MODEL, **native), {name: Adapted(base, left, right, 0.1)}
    with engine.generating(MODEL):
        engine.update_weights(adapter, partial=True, layout="torch")
        assert_on_policy(changed, engine.generate(random_prompts([20]), GREEDY))
    with pytest.raises(WeightsError, match="needs the other weights"):
        engine.update_weights(adapter, partial=True, layout="torch")
    with pytest.raises(WeightsError, match="lacks"):
        engine.update_weights(adapter, layout="torch")


def test_a_turn_that_would_be_tokenised_otherwise_keeps_its_ids(native):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "ab": 3}, [("a", "b")]))
    engine = RolloutEngine(MODEL, tokenizer=tokenizer, seed=0, **native)
    engine.update_weights(MODEL)
    samples = engine.generate(["cab"], SamplingParams(n=8, max_tokens=12, suppress_token_ids=[2, 3], ignore_eos=True))
    first = next(sample for sample in samples if 3 in tokenizer.encode(sample.text.replace(" ", "")).ids)
    (second,) = engine.generate([first.extend([2, 3])])
    assert second.token_ids[:14] == [*first.token_ids, 2, 3]
    assert second.response_mask.tolist() == [1] * 12 + [0] * 2 + [1] * 12
    assert second.logprobs[:12].tolist() == first.logprobs.tolist()
    assert_on_policy(MODEL, [second])


def test_greedy_samples_that_were_preempted_aborted_and_resumed_equal_uninterrupted_ones(native):
    prompts, params = random_prompts([20, 9, 33, 5]), SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    engine = RolloutEngine(MODEL, **native)
    with engine.generating(MODEL):
        expected = engine.generate(prompts, params)
    engine._backend.grow_cache = lambda pages, grow=engine._backend.grow_cache: min(grow(pages), 11)
    with engine.generating(MODEL), engine.session() as session:
        session.submit(prompts, params)
        for _ in range(25):
            assert not session.poll()
        assert engine.stats()["preemptions"]
        partial = session.abort()
        assert all(16 <= len(sample.token_ids) < 40 for sample in partial)
        resumed = engine.generate(partial)
    assert tokens(resumed) == tokens(expected)
    assert_on_policy(MODEL, resumed)
