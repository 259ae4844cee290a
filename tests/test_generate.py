"""What `generate` and a session return, and what they refuse."""

import io
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from checks import assert_on_policy, random_prompts, tokens
from tiny import reference_logprobs, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from rollout import RequestError, RolloutEngine, RolloutError, Rollouts, SamplingParams

FIXED = SamplingParams(max_tokens=8, ignore_eos=True, seed=1)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture
def build(model, native):
    def build(source=model, **options):
        engine = RolloutEngine(source, **{"seed": 0} | native | options)
        engine.update_weights(source)
        return engine

    return build


@pytest.fixture
def engine(build):
    return build()


def word_tokenizer(size):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size - 1)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="w1 $A", special_tokens=[("w1", 1)])
    tokenizer.add_special_tokens(["<tool>"])
    return tokenizer


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_logprobs_are_taken_after_temperature(engine, model, temperature):
    samples = engine.generate(random_prompts([9]), replace(FIXED, n=4, temperature=temperature))
    assert_on_policy(model, samples, tolerance=1e-4)
    for sample in samples:
        np.testing.assert_allclose(sample.sampling_logprobs, sample.logprobs, atol=1e-5)


@pytest.mark.parametrize("setting", [{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.2}])
def test_filters_change_only_the_sampling_logprobs(engine, model, setting):
    samples = engine.generate(random_prompts([9]), replace(FIXED, n=4, **setting))
    assert_on_policy(model, samples, tolerance=1e-4)
    for sample in samples:
        rows = np.exp(reference_logprobs(model, sample.prompt_ids, sample.token_ids))
        for row, token, found in zip(rows, sample.token_ids, sample.sampling_logprobs, strict=True):
            kept = np.sort(row)[::-1][: setting.get("top_k")]
            kept = kept[(kept.cumsum() - kept < setting.get("top_p", 2)) & (kept >= setting.get("min_p", 0) * kept[0])]
            assert row[token] >= kept[-1]
            assert found == pytest.approx(np.log(row[token] / kept.sum()), abs=1e-4)


def test_a_generation_config_does_not_change_the_distribution(model, native, tmp_path):
    model.save_pretrained(tmp_path)
    shipped = {"do_sample": True, "top_k": 2, "temperature": 0.3, "repetition_penalty": 5.0, "eos_token_id": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(shipped))
    engine, count = RolloutEngine.from_pretrained(tmp_path, seed=0, **native), 20000
    samples = engine.generate([[5, 6, 7]], SamplingParams(n=count, max_tokens=1))
    expected = count * np.exp(reference_logprobs(model, [5, 6, 7], [0])[0])
    seen = np.bincount([sample.token_ids[0] for sample in samples], minlength=len(expected))
    assert ((seen - expected) ** 2 / expected).sum() < 300  # chi-squared, 210 degrees of freedom


def test_every_sample_has_a_stream_of_its_own(build, monkeypatch):
    params = SamplingParams(n=8, max_tokens=8, ignore_eos=True)
    engine = build()
    first, later = (tokens(engine.generate([[5], [5]], params)) for _ in range(2))
    assert tokens(build().generate([[5], [5]], params)) == first
    others = tokens(build(seed=None).generate([[5]], params)) + tokens(build(seed=None).generate([[5]], params))
    for variable, rank in (("RANK", "1"), ("PADDLE_TRAINER_ID", "2")):
        monkeypatch.setenv(variable, rank)
        others += tokens(build().generate([[5]], params))
    assert len({tuple(ids) for ids in first + later + others}) == 64


def test_a_seeded_evaluation_repeats_and_does_not_disturb_training(build):
    plain, evaluated, unseeded = build(), build(), replace(FIXED, seed=None)
    evaluation = tokens(evaluated.generate([[5]], FIXED))
    assert tokens(evaluated.generate([[5]], unseeded)) == tokens(plain.generate([[5]], unseeded))
    assert tokens(evaluated.generate([[5]], FIXED)) == evaluation


def test_padding_rows_are_never_sampled_but_count_in_logprobs(build):
    model = tiny_model("llama")
    with torch.no_grad():
        model.lm_head.weight[150:] *= 4
    assert reference_logprobs(model, [5], [0]).argmax() >= 150
    for options in ({"vocab_limit": 150}, {"tokenizer": word_tokenizer(150)}):
        samples = build(model, **options).generate([[5], [210]], replace(FIXED, n=200))
        assert max(max(ids) for ids in tokens(samples)) == 149
        assert_on_policy(model, samples[::50])
        assert all((sample.sampling_logprobs > sample.logprobs).all() for sample in samples)


def test_a_likely_id_beyond_a_guessed_limit_raises(anywhere, tmp_path):
    """As when a token is added within the padding rows: the sizes stay, and only the trainer's tokenizer shows it."""
    model = tiny_model("llama", num_hidden_layers=1)
    likeliest = reference_logprobs(model, [5], [0]).argmax()
    model.save_pretrained(tmp_path)
    word_tokenizer(205).save(str(tmp_path / "tokenizer.json"))
    params = SamplingParams(n=2, max_tokens=1, top_k=3)

    def generate(padding_row, **options):
        with torch.no_grad():
            model.lm_head.weight[205:] = padding_row
        with RolloutEngine(tmp_path, seed=0, **anywhere | options).generating(model) as engine:
            return tokens(engine.generate([[5]], params))

    added = 4 * model.lm_head.weight[likeliest].detach() * (torch.arange(6) == 1)[:, None]
    assert np.max(generate(0)) < 205
    with pytest.raises(RolloutError, match="pass the trainer's tokenizer="):
        generate(added)
    assert generate(added, tokenizer=word_tokenizer(207)) == [[206]] * 2
    assert np.max(generate(added, vocab_limit=205)) < 205


def test_stopping_and_suppression(build, model):
    engine = build(eos_token_ids=range(0, 211, 9), tokenizer=word_tokenizer(211))
    params = SamplingParams(n=60, max_tokens=10, min_tokens=3, stop_token_ids=[4], suppress_token_ids=range(100, 211))
    samples = engine.generate([[5, 6]], params)
    assert {sample.finish_reason for sample in samples} == {"stop", "length"}
    for sample in samples:
        ends = [index for index, token in enumerate(sample.token_ids) if token == 4 or token % 9 == 0]
        spoken = sample.token_ids
        if sample.finish_reason == "stop":
            assert ends == [len(spoken) - 1] and ends[0] >= 3
            assert sample.stop_reason == spoken[-1]
            spoken = spoken[:-1]
        else:
            assert (ends, len(spoken), sample.stop_reason) == ([], 10, None)
        assert max(sample.token_ids) < 100
        assert sample.text == " ".join(f"w{token}" for token in spoken)
    assert_on_policy(model, samples)
    assert engine.stats()["generated_tokens"] == sum(map(len, tokens(samples)))


def test_the_context_limits_the_response_and_never_cuts_the_prompt(build):
    engine = build(max_model_len=64)
    (sample,) = engine.generate(random_prompts([60]), replace(FIXED, max_tokens=32))
    assert (len(sample.prompt_ids), len(sample.token_ids), sample.finish_reason) == (60, 4, "length")
    with pytest.raises(RequestError, match=r"prompt 1 has 64 tokens.*max_model_len=64"):
        engine.generate(random_prompts([3, 64]), FIXED)


def test_prompts_in_every_form_give_the_same_samples(build):
    engine = build(tokenizer=word_tokenizer(211))
    ids, padded, mask = [[5, 6, 7], [8]], np.array([[5, 6, 7], [0, 0, 8]]), np.array([[1, 1, 1], [0, 0, 1]])
    expected = tokens(engine.generate(ids, FIXED))
    forms = [
        (["w5 w6 w7", "w8"], None),
        ((np.array(row, np.uint16) for row in ids), None),
        ([torch.tensor(row) for row in ids], None),
        ([{"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, len(row))} for row in ids], None),
        (padded, mask.astype(bool)),
        (padded.tolist(), mask.tolist()),
        ([[5, 6, 7], [8, 0, 0]], mask[:, ::-1]),
        ({"input_ids": torch.tensor(padded), "attention_mask": torch.tensor(mask)}, None),
    ]
    for prompts, attention_mask in forms:
        samples = engine.generate(prompts, FIXED, attention_mask=attention_mask)
        assert ([sample.prompt_ids for sample in samples], tokens(samples)) == (ids, expected)
    for lone in ("w5 w6 w7", ids[0], np.array(ids[0]), {"input_ids": ids[0], "attention_mask": [1, 1, 1]}):
        assert [sample.prompt_ids for sample in engine.generate(lone, FIXED)] == ids[:1]
    assert len(engine.generate([], FIXED)) == 0


@pytest.mark.parametrize(
    ("prompts", "arguments", "message"),
    [
        ([[5], []], {}, "prompt 1 is empty"),
        ([[5], [6]], {"attention_mask": [[1], [0]]}, "prompt 1 is empty"),
        ([[5], [211]], {}, "prompt 1 has token id 211"),
        ([[-100]], {}, "prompt 0 has token id -100"),
        ([[5.5]], {}, "prompt 0 must be a flat list of integers"),
        ([[5], None], {}, "prompt 1 must be a flat list of integers"),
        ([[[5], [6, 7]]], {}, "prompt 0 must be a flat list of integers"),
        (["hello"], {}, "prompt 0 is text, but the engine has no tokenizer"),
        (None, {}, "prompts must be a list"),
        (np.ones((2, 3), int), {}, "pass attention_mask"),
        ([[5, 6]], {"attention_mask": [[1]]}, "attention_mask of prompt 0 must be 2 zeros and ones"),
        ([[5], [6]], {"attention_mask": [[1]]}, "attention_mask has 1 rows"),
        ([{"input_ids": [5], "pixel_values": [0.5]}], {}, "prompt 0 .*pixel_values"),
        ([[5], [6]], {"params": [FIXED]}, "params has 1 entries"),
        ([[5]], {"params": {"n": 2}}, "params must be a list"),
        ([[5]], {"params": [None]}, r"params\[0\] must be SamplingParams"),
        ([[5], [6]], {"tags": "ab"}, "tags must be a list"),
        ([[5]], {"params": SamplingParams(stop_token_ids=[211])}, "stop_token_ids has 211"),
        ([[5]], {"params": SamplingParams(suppress_token_ids=range(211))}, "no token to sample"),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(engine, prompts, arguments, message):
    before = engine.state_dict()
    with pytest.raises(RequestError, match=message):
        engine.generate(prompts, **arguments)
    assert engine.state_dict() == before
    assert len(engine.generate([[5]], FIXED)[0].token_ids) == 8


def test_a_model_without_an_end_token_needs_another_way_to_stop(build):
    engine = build(eos_token_ids=[])
    with pytest.raises(RequestError, match="no end token"):
        engine.generate([[5]])
    assert len(engine.generate([[5]], SamplingParams(stop_token_ids=[3], max_tokens=2))) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"n": 0},
        {"n": True},
        {"max_tokens": 0},
        {"max_tokens": [4, 4]},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": 1e-30},
        {"top_p": 0},
        {"top_p": 95},
        {"top_k": -2},
        {"min_p": "0.1"},
        {"min_tokens": 257},
        {"stop_token_ids": 2},
        {"suppress_token_ids": ["a"]},
        {"ignore_eos": "false"},
        {"seed": 1.5},
    ],
)
def test_a_bad_sampling_parameter_is_named(setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        SamplingParams(**setting)


def test_padded_lines_up_with_a_trainers_forward_pass(engine, model):
    params = SamplingParams(n=2, max_tokens=[2, 5], ignore_eos=True, top_k=9)
    samples = engine.generate(random_prompts([3, 7]), params, tags=["a", "b"])
    assert [(s.prompt_index, s.sample_index, s.tag) for s in samples] == [
        (0, 0, "a"),
        (0, 1, "a"),
        (1, 0, "b"),
        (1, 1, "b"),
    ]
    batch = {name: torch.tensor(array) for name, array in samples.padded(0, response_length=6).items()}
    assert batch["attention_mask"][0].tolist() == [0] * 4 + [1] * 5 + [0] * 4
    assert batch["versions"][0].tolist() == [-1] * 7 + [1] * 2 + [-1] * 4
    logits = model(**{name: batch[name] for name in ("input_ids", "attention_mask", "position_ids")}).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    torch.testing.assert_close(logprobs * batch["response_mask"][:, 1:], batch["logprobs"][:, 1:], atol=1e-4, rtol=0)
    assert batch["sampling_logprobs"][3, 7:12].tolist() == samples[3].sampling_logprobs.tolist()
    with pytest.raises(RequestError, match="prompt_length=6 is too short for sample 2"):
        samples.padded(0, prompt_length=6)
    assert Rollouts([]).padded(0)["input_ids"].shape == (0, 0)


def test_a_session_takes_work_at_any_time_and_aborts_by_tag(engine, model):
    long = replace(FIXED, max_tokens=30)
    (uninterrupted,) = engine.generate([[5, 6]], long)
    with engine.session() as session:
        session.submit([[5, 6], [7]], [long, replace(FIXED, max_tokens=2)], tags=["long", "short"])
        assert next(iter(session)).tag == "short"
        session.submit([[8]], long, tags=["late"])
        assert_on_policy(model, engine.generate([[9]], FIXED))  # a second session, inside the first
        (aborted,) = session.abort(["long"])
        assert aborted.finish_reason == "abort"
        assert 8 < len(aborted.token_ids) < 30
        assert aborted.token_ids == uninterrupted.token_ids[: len(aborted.token_ids)]
        assert session.pending == 1
        (late,) = session
        assert_on_policy(model, [aborted, late])
        session.submit([[5]], long)
    assert session.pending == 0
    with pytest.raises(RolloutError, match="session has ended"):
        session.submit([[5]])


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_shows_only_on_a_terminal(engine, monkeypatch, terminal):
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    engine.generate([[5], [6]], FIXED)
    assert ("0/2" in screen.getvalue()) == terminal
