"""Updates, sleep and the engine's state across phases."""

import gc
import importlib
import json
import random
import weakref

import numpy as np
import pytest
import torch
from checks import assert_on_policy, random_prompts, tokens
from tiny import FAMILIES, tiny_model

from rollout import DeviceMemoryError, RolloutEngine, RolloutError, SamplingParams, WeightsError

GREEDY = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
RANDOM = SamplingParams(n=2, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def other():
    return tiny_model("llama", seed=1)


def test_memory_is_held_only_while_awake(model, anywhere):
    engine = RolloutEngine(model, **anywhere)
    assert engine.memory().total == 0
    with engine.generating(model):
        assert engine.memory().weights >= 4 * model.num_parameters()
        assert engine.memory().kv == 0
        engine.generate([[5, 6]], GREEDY)
        awake = engine.memory()
        assert awake.kv > 0
        engine.sleep(keep_weights=True)
        assert engine.memory().total == awake.weights
    assert engine.memory().total == 0
    assert engine.stats()["peak_memory_bytes"] == awake.total


def test_dropped_weights_must_be_sent_again_in_full(model, anywhere):
    engine = RolloutEngine(model, **anywhere)
    with pytest.raises(WeightsError, match="no weights"):
        engine.generate([[5]], GREEDY)
    with engine.generating(model):
        (before,) = engine.generate([[5, 6, 7]], GREEDY)
    with pytest.raises(WeightsError, match=r"sleep\(\) dropped them"):
        engine.generate([[5]], GREEDY)
    with pytest.raises(WeightsError, match="partial update needs the other weights"):
        engine.update_weights({"model.norm.weight": model.model.norm.weight}, partial=True)
    for _ in range(3):  # the stand-in's new memory is all NaN, so anything lost in sleep shows
        with engine.generating(model):
            (after,) = engine.generate([[5, 6, 7]], GREEDY)
        assert after.token_ids == before.token_ids
        assert after.logprobs.tolist() == before.logprobs.tolist()


def test_an_update_drops_cached_prefixes_and_reaches_the_graphs(model, other, native):
    engine, fresh = RolloutEngine(model, **native), RolloutEngine(model, **native)
    prompts = random_prompts([70])
    engine.update_weights(model)
    engine.generate(prompts, GREEDY)
    engine.generate(prompts, GREEDY)
    assert engine.stats()["prefill_tokens"] == engine.stats()["prefix_hit_tokens"] == 69
    for each in (engine, fresh):
        each.update_weights(other)
    (updated,), (expected,) = engine.generate(prompts, GREEDY), fresh.generate(prompts, GREEDY)
    assert engine.stats()["prefix_hit_tokens"] == 0
    assert updated.logprobs.tolist() == expected.logprobs.tolist()
    assert_on_policy(other, [updated])


def test_a_group_and_a_common_opening_are_prefilled_once(model, native):
    engine = RolloutEngine(model, **native)
    opening, first, second = random_prompts([48, 10, 20])
    with engine.generating(model):
        samples = engine.generate([opening + first, opening + second, opening + second], RANDOM)
    assert engine.stats()["prefill_tokens"] == 48 + 9 + 19
    assert_on_policy(model, samples)


@pytest.mark.parametrize("sleeps", [True, False])
def test_live_samples_go_on_under_the_next_weights(model, other, native, sleeps):
    engine = RolloutEngine(model, seed=0, **native)
    engine.update_weights(model, version=7)
    with engine.session() as session:
        session.submit(random_prompts([20, 3]), RANDOM)
        for _ in range(5):
            assert session.poll() == []
        if sleeps:
            engine.sleep()
            assert engine.memory().total == 0
            with pytest.raises(WeightsError):
                session.poll()
        assert engine.update_weights(other) == 8
        samples = list(session)
    assert len(samples) == 4
    for sample in samples:
        assert sample.versions.tolist() == [7] * 5 + [8] * 7
    assert_on_policy({7: model, 8: other}, samples)


def test_generating_sleeps_after_an_exception(model, native):
    engine = RolloutEngine(model, **native)
    with pytest.raises(KeyError), engine.generating(model):
        engine.generate([[5]], GREEDY)
        raise KeyError
    assert engine.memory().total == 0


def test_preemption_changes_no_sample(model, native):
    prompts, params = random_prompts([40, 90, 17, 60]), SamplingParams(n=4, max_tokens=150, ignore_eos=True)
    roomy = RolloutEngine(model, seed=0, **native)
    with roomy.generating(model):
        expected = roomy.generate(prompts, params)
        fixed = roomy.memory().total - roomy.memory().kv
    # A GPU maps 2 MiB at a time, which holds some 5,000 of this model's tokens.
    kv, repeats = (400_000, 1) if roomy.backend == "paddle" else (4 << 20, 8)
    tight = RolloutEngine(model, seed=0, max_memory=fixed + kv, **native)
    with tight.generating(model):
        samples = tight.generate(prompts * repeats, params)
    assert tight.stats()["preemptions"] > 0
    assert tight.stats()["peak_memory_bytes"] <= fixed + kv
    assert_on_policy(model, samples)
    same = [a == b for a, b in zip(tokens(samples[:16]), tokens(expected), strict=True)]
    assert sum(same) >= 15  # rounding differs with the batch, and can tip a draw


def test_too_little_memory_is_a_clear_error(model, anywhere):
    starved = RolloutEngine(model, max_memory=1000, **anywhere)
    with pytest.raises(DeviceMemoryError, match=r"weights need .*max_memory"):
        starved.update_weights(model)
    assert starved.memory().total == 0


def test_a_prompt_too_large_for_the_cache_is_named(native):
    model = tiny_model("llama", max_position_embeddings=32768)
    roomy = RolloutEngine(model, **native)
    with roomy.generating(model):
        roomy.generate([[5]], GREEDY)
        limit = roomy.memory().total - roomy.memory().kv + (4 << 20)
    engine = RolloutEngine(model, max_memory=limit, **native)
    engine.update_weights(model)
    with pytest.raises(DeviceMemoryError, match="prompt 1 needs cache for 30000 tokens"):
        engine.generate([[5, 6], [7] * 30000], GREEDY)
    assert_on_policy(model, engine.generate([[5, 6]], GREEDY))


def test_overflowing_activations_never_give_a_normal_sample(model, anywhere):
    engine = RolloutEngine(model, **anywhere)
    engine.update_weights(model.state_dict() | {"model.norm.weight": torch.full((72,), 3e38)})
    with pytest.raises(RolloutError, match="token 0 of prompt 0, sample 0 are not finite"):
        engine.generate([[5, 6]], GREEDY)
    engine.update_weights(model)
    assert_on_policy(model, engine.generate([[5, 6]], GREEDY))


def test_a_restarted_run_goes_on_with_the_same_draws(model, native):
    engine, restarted = RolloutEngine(model, **native), RolloutEngine(model, **native)
    with engine.generating(model):
        first = engine.generate([[5]], RANDOM)
    restarted.load_state_dict(json.loads(json.dumps(engine.state_dict())))
    runs = []
    for each in (engine, restarted):
        with each.generating(model):
            runs.append(tokens(each.generate([[5]], RANDOM)))
    assert runs[0] == runs[1] != tokens(first)
    assert restarted.version == 2
    with pytest.raises(RolloutError, match="calls must be an integer"):
        restarted.load_state_dict({"format": 1, "seed": 3})
    assert restarted.seed == engine.seed


def test_no_global_generator_is_touched(model, native):
    """The generators are moved on first, so that seeding them as an earlier engine did would show."""

    def states():
        found = [random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()]
        if paddle:
            found.append([state.current_seed() for state in paddle.get_rng_state()])
        return found + ([torch.cuda.get_rng_state().tolist()] if torch.cuda.is_available() else [])

    paddle = RolloutEngine(model, **native).backend == "paddle" and importlib.import_module("paddle")
    for seed in (None, 0):
        random.random(), np.random.random(), torch.rand(1, device="cuda" if torch.cuda.is_available() else "cpu")
        torch.rand(1)
        if paddle:
            paddle.seed(paddle.get_rng_state()[0].current_seed() % 1000 + 1)
        before = states()
        engine = RolloutEngine(model, seed=seed, **native)
        assert states() == before
        for _ in range(2):
            with engine.generating(model):
                engine.generate([[5]], RANDOM)
        engine.load_state_dict(engine.state_dict())
        engine.close()
        assert states() == before


def test_a_closed_engine_says_so(model, anywhere):
    engine = RolloutEngine(model, **anywhere)
    engine.update_weights(model)
    engine.close()
    engine.close()
    assert engine.memory().total == 0
    with pytest.raises(RolloutError, match="closed"):
        engine.update_weights(model)


def test_the_engine_keeps_no_reference_to_the_trainer(anywhere):
    policy = tiny_model("llama")
    engine, alive = RolloutEngine(policy, **anywhere), weakref.ref(policy.lm_head.weight)
    with engine.generating(policy):
        del policy
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "device must be"),
        ({"backend": "jax"}, "backend must be"),
        ({"device": "cpu", "backend": "cuda"}, "needs a GPU"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"seed": -1}, "seed must be"),
        ({"vocab_limit": 212}, "vocab_limit must be an integer from 1 to 211"),
        ({"max_model_len": 513}, "max_model_len must be an integer from 2 to 512"),
        ({"max_memory": "8GB"}, "max_memory must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(RolloutError, match=message):
        RolloutEngine(FAMILIES["llama"], **options)
