"""What a call's arguments mean for samples that come back, and what its errors and `abort` hand over."""

import json
import time
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from checks import tokens
from hashing_backend import assert_right, audit_pages, ready

from rollout import DeviceMemoryError, RequestError, RolloutError, Sample, SamplingParams
from rollout_kernels.interface.sequence_table import BROKEN

TURN = SamplingParams(max_tokens=8)


@pytest.fixture
def engine(monkeypatch):
    return ready(monkeypatch)


def distinct(samples):
    return len({tuple(ids) for ids in tokens(samples)})


def aborted(engine, params=TURN, steps=3):
    with engine.session() as session:
        session.submit([[5, 6]], params, tags=["own"])
        for _ in range(steps):
            session.poll()
        return session.abort()


@pytest.mark.parametrize("seed", [None, 3])
def test_copies_and_separate_extensions_of_a_sample_differ(engine, seed):
    (sample,) = engine.generate([[5]], replace(TURN, seed=seed))
    branches = [*engine.generate([sample.extend([6])] * 8)]
    branches += [engine.generate(sample.extend([6]))[0] for _ in range(8)]
    assert distinct(branches) == 16
    for branch in branches:
        assert_right(branch, end=100)


def test_one_extension_can_be_retried(engine):
    extended = engine.generate([[5]], TURN)[0].extend([6])
    assert distinct(engine.generate(extended)[0] for _ in range(8)) == 8


@pytest.mark.parametrize("again", [None, replace(TURN, n=2, seed=3)], ids=["inherited", "given"])
def test_a_seeded_conversation_repeats_and_does_not_disturb_training(engine, again):
    def converse():
        samples = engine.generate([[5], [5]], replace(TURN, n=2, seed=3))
        return [engine.generate(sample.extend([6]), again)[0] for sample in samples]

    first = converse()
    assert tokens(first) == tokens(converse())
    assert len({sample.stream for sample in first}) == 4
    assert engine.state_dict()["calls"] == 0


def test_a_seed_that_the_call_gives_repeats_a_turn(engine):
    (sample,) = engine.generate([[5]], TURN)
    turns = [engine.generate(sample.extend([6]), replace(TURN, seed=seed))[0] for seed in (1, 1, 2)]
    assert turns[0].token_ids == turns[1].token_ids != turns[2].token_ids


def test_the_first_copy_of_an_aborted_sample_goes_on_as_it_would_have(monkeypatch):
    (expected,), engine = ready(monkeypatch).generate([[5, 6]], TURN), ready(monkeypatch)
    copies = engine.generate([*aborted(engine)] * 8)
    assert copies[0].token_ids == expected.token_ids
    assert distinct(copies) == 8
    assert {len(ids) for ids in tokens(copies)} == {8}


@pytest.mark.parametrize("steps", [0, 3])
def test_a_run_that_is_restarted_between_or_within_turns_goes_on_as_it_would_have(monkeypatch, steps):
    def go_on(engine, waiting, cut):
        samples = [*engine.generate(cut), *engine.generate([waiting.extend([7])] * 2), *engine.generate([[5]], TURN)]
        return tokens(samples)

    engine, restarted = ready(monkeypatch), ready(monkeypatch, seed=9)
    (waiting,) = engine.generate([[5]], TURN)
    with engine.session() as session:
        session.submit(waiting.extend([6]))
        for _ in range(steps):
            session.poll()
        (cut,) = session.abort()
    state, *saved = json.loads(json.dumps([engine.state_dict(), waiting.to_dict(), cut.to_dict()]))
    restarted.load_state_dict(state)
    assert go_on(restarted, *map(Sample.from_dict, saved)) == go_on(engine, waiting, cut)


def test_the_calls_params_govern_a_new_turn_all_but_n(engine):
    samples = engine.generate([[5]], SamplingParams(n=3, max_tokens=[1, 2, 3]))
    extended, asked = [sample.extend([6]) for sample in samples], SamplingParams(n=5, max_tokens=20, temperature=0)
    turns = engine.generate(extended, asked)
    assert [(len(s.token_ids), s.sample_index) for s in turns] == [(22, 0), (23, 1), (24, 2)]
    assert {Sample.from_dict(sample.to_dict()).params for sample in turns} == {replace(asked, n=3)}
    assert [len(ids) for ids in tokens(engine.generate(extended))] == [3, 5, 7]
    each = [None, SamplingParams(max_tokens=[4]), SamplingParams(n=3, max_tokens=[1, 1, 9])]
    assert [len(ids) for ids in tokens(engine.generate(extended, each))] == [3, 7, 13]
    with pytest.raises(RequestError, match="max_tokens has 2 values, but prompt 0 is one of 3"):
        engine.generate(extended, SamplingParams(n=2, max_tokens=[1, 2]))
    with pytest.raises(RequestError, match=r"params\[0\] must be SamplingParams"):
        engine.generate(extended[:1], [{"max_tokens": 3}])


@pytest.mark.filterwarnings("error")
def test_an_aborted_sample_says_which_of_the_calls_params_it_does_not_follow(engine):
    (sample,) = aborted(engine)
    engine.generate([sample], replace(TURN, n=4))
    with pytest.warns(UserWarning, match="its own temperature, not the call's"):
        assert engine.generate([sample], replace(TURN, temperature=0))[0].params == TURN


def test_tags_and_masks_that_come_with_samples_are_obeyed_or_refused(engine):
    (sample,) = aborted(engine)
    assert [each.tag for each in engine.generate([sample] * 2, tags=["new", None])] == ["new", "own"]
    samples = engine.generate([sample, sample, [0, 5]], TURN, attention_mask=[None, [1, 1], [0, 1]])
    assert [each.prompt_ids for each in samples] == [[5, 6], [5, 6], [5]]
    with pytest.raises(RequestError, match="prompt 0 is a sample, which has no padding"):
        engine.generate([sample], attention_mask=[[0, 1]])


def test_a_stop_token_that_is_never_drawn_is_refused(monkeypatch):
    with pytest.raises(RequestError, match=r"stop_token_ids has 150.*vocab_limit=150"):
        ready(monkeypatch, vocab_limit=150).generate([[5]], SamplingParams(stop_token_ids=[150]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "world"}, "group must be a Paddle or PyTorch process group"),
        ({"secret_key": "a" * 40}, "must both be keys"),
        ({"secret_key": "a" * 40, "peer_key": "b" * 40, "expert_parallel": 2}, "secret_key=.*not expert_parallel=2"),
    ],
)
def test_an_option_that_could_have_no_effect_is_refused(options, message, monkeypatch):
    with pytest.raises(RolloutError, match=message):
        ready(monkeypatch, **options)


def test_none_and_minus_one_mean_what_they_do_elsewhere(monkeypatch):
    unset = dict.fromkeys(vars(SamplingParams()))
    assert SamplingParams(**unset | {"max_tokens": 256}) == SamplingParams(top_k=-1, seed=-1) == SamplingParams()
    engine = ready(monkeypatch, max_model_len=300)
    (sample,) = engine.generate([[5, 6]], SamplingParams(max_tokens=None, min_tokens=280))
    assert (len(sample.token_ids), sample.finish_reason) == (298, "length")
    (cut,) = aborted(engine, SamplingParams(max_tokens=None))
    assert len(engine.generate(Sample.from_dict(json.loads(json.dumps(cut.to_dict()))))[0].token_ids) == 298
    first = engine.generate([[5]], replace(TURN, n=2))[1]
    assert len(engine.generate(first.extend([6]), SamplingParams(max_tokens=None))[0].token_ids) == 299


@pytest.mark.parametrize("wrap", [torch.tensor, np.array, lambda value: np.array(value)[()]])
def test_numbers_may_be_scalars_of_numpy_or_a_framework(wrap, monkeypatch):
    plain = {"n": 2, "max_tokens": 3, "temperature": 0.5, "top_k": 4, "ignore_eos": True, "seed": 7}
    params = SamplingParams(**{name: wrap(value) for name, value in plain.items()}, stop_token_ids=[wrap(9)])
    assert repr(params) == repr(SamplingParams(**plain, stop_token_ids=[9]))
    engine = ready(monkeypatch, seed=wrap(4), max_model_len=wrap(50), timeout=wrap(5.0))
    assert engine.generate([[wrap(5), wrap(6)]], params).padded(wrap(0))["input_ids"][0, :2].tolist() == [5, 6]


def test_finished_samples_outlive_one_that_outgrows_the_cache(monkeypatch):
    engine = ready(monkeypatch, pages=20)
    prompts, params = [[5, 6]] * 201, [SamplingParams(max_tokens=2)] * 200 + [SamplingParams(max_tokens=400)]
    with pytest.raises(DeviceMemoryError, match=r"306 tokens, which take 21 pages, .* for only 20:") as caught:
        engine.generate(prompts, params)
    samples = caught.value.samples
    assert [sample.finish_reason for sample in samples] == ["length"] * 200 + ["abort"]
    assert len(samples[-1].token_ids) == 304
    assert engine.state_dict()["calls"] == 1  # or the next call would draw these samples' numbers again
    roomy = ready(monkeypatch)
    assert tokens(roomy.generate(samples)) == tokens(roomy.generate(prompts, params))


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError, MemoryError, None])
def test_any_error_from_generate_has_the_samples(fault, monkeypatch):
    """With None the logits are not finite."""

    def failing(batch):
        finish = run(batch)
        if batch.positions.max() != 12:
            return finish
        if fault:
            raise fault
        return lambda: finish()._replace(token_ids=np.full(batch.output_count, BROKEN))

    engine, params = ready(monkeypatch), SamplingParams(n=3, max_tokens=[2, 30, 3])
    run, engine._backend.run = engine._backend.run, failing
    with pytest.raises((RolloutError, KeyboardInterrupt, OSError)) as caught:
        engine.generate([[5]], params)
    assert [sample.finish_reason for sample in caught.value.samples] == ["length", "abort", "length"]
    engine._backend.run = run
    assert tokens(engine.generate(caught.value.samples)) == tokens(ready(monkeypatch).generate([[5]], params))
    audit_pages(engine)


@dataclass
class Episode:
    number: int
    answer: np.ndarray


TAGS = {
    "dict": lambda number: {"id": number, "answer": np.arange(3)},
    "array": lambda number: np.array([number, 1]),
    "tensor": torch.tensor,
    "tuple": lambda number: ("a", (number, 2)),
    "dataclass": lambda number: Episode(number, np.arange(3)),
    "namespace": lambda number: SimpleNamespace(number=number),
}


@pytest.mark.parametrize("tag", TAGS.values(), ids=TAGS)
def test_abort_finds_equal_tags_of_any_kind(engine, tag):
    with engine.session() as session:
        session.submit([[5]] * 3, replace(TURN, n=2), tags=[tag(number) for number in range(3)])
        assert [sample.prompt_index for sample in session.abort([tag(1), tag(7), None, tag(1)])] == [1, 1]
        session.submit([[6]], TURN, tags=[tag(1)])
        assert [sample.prompt_ids for sample in session.abort([tag(1)])] == [[6]]
        assert len(list(session)) == 4
        assert not session._tags._sequences


def test_abort_finds_tags_that_went_through_json_or_were_changed(engine):
    tags, changing = [("a", (1, 2)), {1: ("b", None)}], {"turns": 0}
    changing["self"] = changing
    with engine.session() as session:
        session.submit([[5]] * 4, TURN, tags=[*json.loads(json.dumps(tags)), ("c", 3), changing])
        assert len(session.abort([*tags, ["c", 3]])) == 3
        changing["turns"] += 1
        assert len(session.abort([changing])) == 1


def test_aborting_tags_one_by_one_takes_linear_time(engine):
    def seconds_each(pending):
        with engine.session() as session:
            session.submit([[5]] * pending, TURN, tags=[{"id": number} for number in range(pending)])
            session.abort([None])
            times = []
            for number in range(200):
                start = time.perf_counter()
                assert len(session.abort([{"id": number}])) == 1
                times.append(time.perf_counter() - start)
            return np.median(times)

    assert seconds_each(10000) < 3 * seconds_each(200)
