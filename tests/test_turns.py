"""Samples that come back: resuming, several turns, stop strings and routing."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from checks import assert_on_policy, random_prompts, tokens
from tiny import MOE_FAMILIES, reference_logprobs, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollout import RequestError, RolloutEngine, Rollouts, Sample, SamplingParams
from rollout.inputs.stop_strings import StopCompiler
from rollout_examples import multi_turn

LONG = SamplingParams(n=3, max_tokens=[30, 5, 40], ignore_eos=True)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def loaded(model, options, **more):
    engine = RolloutEngine(model, **{"seed": 0} | options | more)
    engine.update_weights(model)
    return engine


def aborted_after(engine, steps, prompts, params):
    with engine.session() as session:
        session.submit(prompts, params, tags=range(len(prompts)))
        finished = [sample for _ in range(steps) for sample in session.poll()]
        return sorted([*finished, *session.abort()], key=lambda sample: (sample.prompt_index, sample.sample_index))


def saved_and_loaded(samples):
    return [Sample.from_dict(saved) for saved in json.loads(json.dumps([sample.to_dict() for sample in samples]))]


@pytest.mark.parametrize("steps", [0, 12, 16])
def test_a_restarted_run_goes_on_as_it_would_have(model, native, steps):
    prompts = random_prompts([20, 1])
    whole, interrupted, restarted = loaded(model, native), loaded(model, native), loaded(model, native, seed=5)
    expected = [whole.generate(prompts, LONG) for _ in range(2)]
    partial = aborted_after(interrupted, steps, prompts, LONG)
    assert {sample.finish_reason for sample in partial} == ({"abort", "length"} if steps else {"abort"})
    restarted.load_state_dict(interrupted.state_dict())
    for engine, samples in ((restarted, saved_and_loaded(partial)), (interrupted, partial)):
        with pytest.warns(UserWarning, match="under its own max_tokens, ignore_eos, not the call's"):
            resumed = engine.generate(samples, SamplingParams(n=7, max_tokens=2))
        assert tokens(resumed) == tokens(expected[0])
        assert [(s.prompt_index, s.sample_index, s.tag) for s in resumed] == [(i, i % 3, i // 3) for i in range(6)]
        assert_on_policy(model, resumed)
        assert tokens(engine.generate(prompts, LONG)) == tokens(expected[1])


def test_a_preempted_and_aborted_sample_keeps_its_tokens_and_their_versions(model, native):
    newer, engine, prompts = tiny_model("llama", seed=1), loaded(model, native), random_prompts([20, 9, 33])
    engine._backend.grow_cache = lambda pages, grow=engine._backend.grow_cache: min(grow(pages), 17)
    partial = aborted_after(engine, 25, prompts, replace(LONG, max_tokens=40))
    assert engine.stats()["preemptions"]
    engine.update_weights(newer)
    resumed = engine.generate(partial)
    for before, after in zip(partial, resumed, strict=True):
        count = len(before.token_ids)
        assert after.token_ids[:count] == before.token_ids
        assert after.logprobs[:count].tolist() == before.logprobs.tolist()
        assert after.versions.tolist() == [1] * count + [2] * (40 - count)
    assert_on_policy({1: model, 2: newer}, resumed)


def test_five_turns_prefill_each_token_once(model, native):
    engine, tools = loaded(model, native, eos_token_ids=range(0, 211, 12)), random_prompts([7, 16, 1, 0], seed=1)
    samples = engine.generate(random_prompts([21, 5]), SamplingParams(n=4, max_tokens=14))
    for tool in tools:
        extended = [sample.extend(tool) for sample in samples]
        samples = engine.generate(extended)
        for before, after in zip(extended, samples, strict=True):
            start = len(before.token_ids)
            assert after.token_ids[:start] == before.token_ids
            assert 1 <= len(after.token_ids) - start <= 14
            assert after.response_mask[start - len(tool) :].tolist() == [0] * len(tool) + [1] * (
                len(after.token_ids) - start
            )
    assert engine.stats()["prefill_tokens"] == 20 + 4 + 8 * sum(map(len, tools))
    assert_on_policy(model, samples)
    batch = samples.padded(0)
    assert not batch["logprobs"][batch["response_mask"] == 0].any()
    assert ((batch["versions"] == 1) == batch["response_mask"]).all()


def test_two_continuations_of_one_sample_do_not_share_what_differs(model, anywhere):
    engine = loaded(model, anywhere)
    (sample,) = engine.generate([[5, 6]], SamplingParams(max_tokens=2, ignore_eos=True))
    first = engine.generate([sample.extend([7, 8]), sample.extend([9])])
    assert_on_policy(model, [*first, *engine.generate(sample.extend([10, 8, 3, 4, 5]))])


def test_a_wrong_sample_is_named(model, native):
    engine = loaded(model, native, max_model_len=16)
    (sample,) = engine.generate([[5, 6]], SamplingParams(max_tokens=4, ignore_eos=True))
    wrong = {
        "prompt 1 has 16 tokens": sample.extend([3] * 10),
        "prompt 1 has token id 999": sample.extend([999]),
        "prompt 1 is a sample whose arrays": replace(sample, token_ids=[*sample.token_ids, 3]),
    }
    for message, prompt in wrong.items():
        with pytest.raises(RequestError, match=message):
            engine.generate([[5], prompt])
    with pytest.raises(RequestError, match="flat list of integers"):
        sample.extend("a tool's text")
    for saved in (sample.to_dict() | {"format": 3}, sample.to_dict() | {"logprobs": [0.0]}):
        with pytest.raises(RequestError, match=r"format 1|damaged"):
            Sample.from_dict(saved)
    for params, message in ((SamplingParams(stop="x"), "tokenizer"), (SamplingParams(return_routing=True), "experts")):
        with pytest.raises(RequestError, match=message):
            engine.generate([[5]], params)


def test_a_sample_of_format_1_still_opens():
    saved = """{"prompt_index": 0, "sample_index": 1, "tag": "a", "params": {"n": 2, "max_tokens": [4, 6],
    "temperature": 0.5, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "min_tokens": 0, "stop_token_ids": [], "stop": ["x"],
    "suppress_token_ids": null, "ignore_eos": false, "seed": null, "return_routing": true}, "prompt_ids": [5],
    "token_ids": [6], "text": null, "logprobs": [-1.5], "sampling_logprobs": [-1.0], "versions": [3],
    "response_mask": [1], "finish_reason": "abort", "stop_reason": null, "routed_experts": [[[2, 0]]], "turn_start": 0,
    "stream": 18446744073709551615, "format": 1, "routing_shape": [1, 1, 2]}"""
    assert Sample.from_dict(json.loads(saved)).prompt_inputs == {}
    assert json.loads(json.dumps(Sample.from_dict(json.loads(saved)).to_dict())) == json.loads(saved)


@pytest.mark.parametrize(
    "change",
    [
        {"sample_index": 1},
        {"turn_start": 3},
        {"turn_start": -1},
        {"stream": 1.8e19},
        {"stream": 2**64},
        {"token_ids": [6.5, 7]},
        {"prompt_ids": "text"},
        {"versions": [1.5, 1]},
        {"versions": [2**63, 1]},
        {"logprobs": [None, -1]},
        {"logprobs": ["a", -1]},
        {"text": 5},
        {"finish_reason": "Stop"},
        {"stop_reason": []},
        {"prompt_inputs": {"input_ids": {"dtype": "int8", "shape": [0], "base64": ""}}, "format": 2},
    ],
    ids=str,
)
def test_a_damaged_saved_sample_names_its_field(model, change):
    with RolloutEngine(model, device="cpu").session() as session:
        session.submit([[5]])
        saved = session.abort()[0].extend([6, 7]).to_dict()
    Sample.from_dict(saved)
    field = next(iter(change))
    with pytest.raises(RequestError, match=f"damaged: .*{field}"):
        Sample.from_dict(saved | change)
    with pytest.raises(RequestError, match=f"missing required field `{field}`"):
        Sample.from_dict({name: value for name, value in (saved | change).items() if name != field})


def byte_tokenizer():
    """Its tokens are the pieces of a few characters, some of them only half of one."""
    pieces = ["a", "b", "ab", "Ġ", "Ġb", "Ã", "©", "©a"]  # Ã and © are the two bytes of é
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return tokenizer


@pytest.mark.parametrize("lag", [0, 2])
def test_a_stop_string_ends_a_turn_at_the_token_that_completes_it(model, native, lag):
    tokenizer, stop = byte_tokenizer(), ("bb", "é", "a b ")
    engine = loaded(model, native, tokenizer=tokenizer)
    engine._backend.limits = engine._backend.limits._replace(
        lag=lag, request_slots=16
    )  # so that request slots are soon reused
    engine._scheduler.forget_cache()
    free = SamplingParams(n=80, max_tokens=12, temperature=3, seed=0, ignore_eos=True, min_tokens=2)
    samples = engine.generate([[0, 1]], replace(free, stop=stop))
    for sample, unstopped in zip(samples, engine.generate([[0, 1]], free), strict=True):
        texts = [tokenizer.decode(unstopped.token_ids[:count]) for count in range(13)]
        ends = [n for n in range(3, 13) if any(texts[n].rfind(s) > texts[n - 1].rfind(s) for s in stop)]
        length = min(ends, default=12)
        assert (sample.token_ids, sample.text) == (unstopped.token_ids[:length], texts[length])
        assert sample.finish_reason == ("stop" if ends else "length")
    assert {sample.stop_reason for sample in samples} == {*stop, None}
    assert_on_policy(model, engine.generate([sample.extend([1]) for sample in samples[:20]]))


def experts_used(model, sample):
    chosen = []
    routers = [module for name, module in model.named_modules() if name.endswith((".gate", ".router"))]

    def note(module, inputs, outputs):
        chosen.append(next(output for output in outputs if not output.is_floating_point()))

    hooks = [router.register_forward_hook(note) for router in routers]
    model(torch.tensor([sample.prompt_ids + sample.token_ids[:-1]]))
    for hook in hooks:
        hook.remove()
    return np.sort(torch.stack(chosen, 1).numpy())


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_routing_is_the_trainers_for_cached_prefixes_and_tool_tokens_too(family, native):
    model, params = tiny_model(family), SamplingParams(n=2, max_tokens=[3, 18], ignore_eos=True, return_routing=True)
    engine, prompts = loaded(model, native), random_prompts([35, 1])
    assert engine.generate(prompts, replace(params, return_routing=False))[0].routed_experts is None
    first, cached = engine.generate(prompts, params), engine.generate(prompts, params)
    second = engine.generate(saved_and_loaded(sample.extend([4, 5, 6]) for sample in cached))
    for sample in (*first, *cached, *second):
        np.testing.assert_array_equal(np.sort(sample.routed_experts), experts_used(model, sample))
    batch = Rollouts(second).padded(0)
    np.testing.assert_array_equal(batch["routed_experts"][2, 34:43], second[2].routed_experts)
    assert (batch["routed_experts"][2, 43:] == -1).all()


def test_routing_stays_as_first_recorded_under_new_weights(anywhere):
    model = tiny_model("qwen3_moe", num_hidden_layers=1)
    engine = loaded(model, anywhere)
    (first,) = engine.generate([[5, 6, 7]], SamplingParams(max_tokens=2, ignore_eos=True, return_routing=True))
    newer = tiny_model("qwen3_moe", seed=1, num_hidden_layers=1)
    engine.update_weights(newer)
    (second,) = engine.generate(first.extend([8]))
    np.testing.assert_array_equal(np.sort(second.routed_experts[:4]), experts_used(model, first))
    np.testing.assert_array_equal(np.sort(second.routed_experts[4:]), experts_used(newer, second)[4:])


def test_the_multi_turn_example_runs_whole_episodes_on_policy(model, tmp_path):
    model.save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(211)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    episodes = multi_turn.main(["--model", str(tmp_path), "--phases", "2"])
    assert len(episodes) >= 12
    assert {multi_turn.turns_taken(episode) for episode in episodes} == {3}
    assert_on_policy(model, episodes)


def test_a_turn_follows_its_own_temperature_and_routing():
    pytest.importorskip("paddle")
    model = tiny_model("qwen3_moe")
    engine, plain = loaded(model, {"device": "cpu"}), SamplingParams(max_tokens=20, ignore_eos=True)
    extended = engine.generate([[5, 6]], plain)[0].extend([7] * 15)
    greedy = engine.generate([extended] * 3, replace(plain, temperature=0, return_routing=True))
    for sample in greedy:
        rows = reference_logprobs(model, sample.prompt_ids, sample.token_ids)
        assert sample.token_ids[35:] == rows[35:].argmax(1).tolist()
        np.testing.assert_array_equal(np.sort(sample.routed_experts), experts_used(model, sample))
    assert_on_policy(model, greedy)
    assert engine.generate(greedy[0].extend([8]), plain)[0].routed_experts is None


def byte_fallback_tokenizer():
    """As Llama 2's: a newline, and any character without a token, is spelt in bytes."""
    pieces = ["yes", "▁more", *(f"<0x{value:02X}>" for value in sorted({*"\n猫é😀".encode()}))]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


@pytest.mark.parametrize("stop", ["\n", "\n\n", "猫", "é\n", "\n😀", "\n more", "s猫\n"])
def test_a_stop_string_is_found_among_byte_tokens(stop):
    tokenizer, rng = byte_fallback_tokenizer(), np.random.default_rng(0)
    strings = StopCompiler(tokenizer, tokenizer.get_vocab_size()).compile((stop,))
    words, stray = {b"yes": 0, b" more": 1}, b"\xe7"
    units = [*words, stray, *(character.encode() for character in "\n\n猫é😀")]
    parts = [units[index] for index in rng.integers(len(units), size=2000)]
    pieces = [piece for part in parts for piece in ([part] if part in words else [bytes([value]) for value in part])]
    ids = [words[piece] if piece in words else tokenizer.token_to_id(f"<0x{piece[0]:02X}>") for piece in pieces]
    expected = [end for end in range(20, len(ids)) if b"".join(pieces[end - 20 : end]).endswith(stop.encode())]
    closing = (end for end in range(20, len(ids)) if strings.closers[ids[end - 1]])
    assert [end for end in closing if strings.completed_by_last(ids[end - strings.window : end])] == expected != []
