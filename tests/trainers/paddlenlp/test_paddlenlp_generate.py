"""The adapters against PaddleNLP's own `generate`. Its wheel has no RL trainer, so that one is a stand-in."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddlenlp.generation import GenerationConfig
from test_paddlenlp_models import tiny_model

from rollout import RolloutEngine, RolloutError
from rollout_trainers.paddlenlp import GenerationModel, generate

PAD = 0
IDS = paddle.to_tensor([[5, 17, 3, 40, 22], [PAD, PAD, PAD, 9, 31], [PAD, 8, 60, 7, 12]])
MASK = (IDS != PAD).astype("int64")
ENDS = list(range(60, 110))  # so many that the rows end at different lengths


@pytest.fixture(scope="module", params=["llama", "qwen2"])
def model(request):
    return tiny_model(request.param, pad_token_id=PAD, vocab_size=211)


@pytest.fixture(scope="module")
def engine(model):
    return RolloutEngine(model, seed=0)


def stock(model, ids=IDS, mask=MASK, **settings):
    return model.generate(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clip(0), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_length": 3},
        {"max_new_tokens": 9, "eos_token_id": ENDS},
        {"max_new_tokens": 9, "eos_token_id": ENDS, "pad_token_id": 7, "trunc_input": False},
        {"generation_config": GenerationConfig(max_new_tokens=4, do_sample=True, top_k=1, num_return_sequences=2)},
    ],
    ids=["defaults", "max_length", "ends", "with prompts", "config"],
)
def test_ids_are_paddlenlps_own(engine, model, settings):
    expected = stock(model, **settings)[0]
    ids, scores = generate(engine, model, IDS, attention_mask=MASK, **settings)
    assert (ids.tolist(), ids.dtype, scores.shape) == (expected.tolist(), expected.dtype, [len(expected), 1])
    assert engine.memory().total == 0


@pytest.mark.parametrize("saved", [None, GenerationConfig(max_new_tokens=3)], ids=["none", "saved"])
def test_defaults_come_from_a_saved_generation_config_or_else_the_model_config(saved):
    model = tiny_model("llama", pad_token_id=PAD)
    model.generation_config, model.config.max_length = saved, 5  # PaddleFormers' Llama has None
    ids = generate(RolloutEngine(model), model, IDS)[0]
    assert ids.shape == [3, 3 if saved else 5]
    assert ids.tolist() == stock(model)[0].tolist()


def test_scores_and_min_length_are_paddlenlps_own(engine, model):
    settings = {"decode_strategy": "sampling", "top_k": 1, "max_new_tokens": 6}
    settings["eos_token_id"] = first = int(stock(model, max_new_tokens=1)[0][0])
    ids, scores = generate(engine, model, IDS, **settings)
    assert ids[0].tolist() == [first] + [PAD] * 5
    np.testing.assert_allclose(scores.numpy(), stock(model, **settings)[1].numpy(), atol=1e-4)
    longer = generate(engine, model, IDS, min_length=2, **settings)[0]
    assert longer.tolist() == stock(model, min_length=2, **settings)[0].tolist() != ids.tolist()


def test_without_a_mask_only_leading_pads_are_padding(engine, model):
    ids, mask = paddle.to_tensor([[PAD, 4, PAD, 6]]), paddle.to_tensor([[0, 1, 1, 1]])
    assert generate(engine, model, ids, max_length=6)[0].tolist() == stock(model, ids, mask, max_length=6)[0].tolist()


def test_samples_differ_unless_seeded(engine, model):
    def draw(**more):
        return generate(engine, model, IDS, decode_strategy="sampling", num_return_sequences=2, **more)[0].tolist()

    assert len({tuple(row) for row in draw() + draw()}) == 12
    assert draw(seed=1) == draw(seed=1)


@pytest.mark.parametrize(
    "setting",
    [
        {"repetition_penalty": 1.2},
        {"decode_strategy": "beam_search"},
        {"forced_eos_token_id": 0},
        {"do_sample": True},
        {"streamer": print},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_the_engine_lacks_is_refused(engine, model, setting):
    with pytest.raises(RolloutError, match=next(iter(setting))):
        generate(engine, model, IDS, **setting)


class Tokenizer:
    pad_token_id, eos_token_id = PAD, ENDS[0]

    def __len__(self):
        return 211


class Offloader:
    """The trainer's own generation model, less its `generate`."""

    def __init__(self, model):
        self.model, self.on_device = model, False

    def enable(self):
        self.on_device = True

    def __call__(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def ppo_trainer(model, step=0, **changes):
    args = {"seed": 3, "max_dec_len": 9, "min_dec_len": 0, "temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}
    args |= {"tensor_parallel_degree": -1, "pipeline_parallel_degree": -1}
    actor = SimpleNamespace(args=SimpleNamespace(**args | changes), tokenizer=Tokenizer(), use_fusemt=True)
    actor._eval_model, actor.get_model = Offloader(model), lambda train: actor._eval_model
    config = GenerationConfig(eos_token_id=ENDS[1:])
    return SimpleNamespace(actor_trainer=actor, state=SimpleNamespace(global_step=step), generation_config=config)


def rollout(trainer, do_eval=False, repeat_num=1):
    model = trainer.actor_trainer.get_model(False)
    return model.generate(
        input_ids=IDS, attention_mask=None, position_ids=None, do_eval=do_eval, repeat_num=repeat_num
    )[0]


def installed(model, **changes):
    trainer = ppo_trainer(model, **changes)
    GenerationModel.install(trainer)
    return trainer


def test_the_trainer_evaluates_greedily_with_its_newest_weights():
    model = tiny_model("llama")
    trainer, seen = installed(model), []
    for _ in range(2):
        seen.append(rollout(trainer, do_eval=True).tolist())
        expected = stock(model, max_new_tokens=9, eos_token_id=ENDS, pad_token_id=PAD, trunc_input=False)[0]
        assert seen[-1] == expected.tolist()
        model.lm_head.weight.set_value(-model.lm_head.weight)
    assert seen[0] != seen[1]


def test_the_trainer_gets_groups_that_follow_its_settings(model):
    trainer = installed(model, min_dec_len=3, max_dec_len=5)
    prompts, responses = np.split(rollout(trainer, repeat_num=8).numpy(), [IDS.shape[1]], axis=1)
    assert prompts.tolist() == IDS.repeat_interleave(8, axis=0).tolist()
    ends = np.isin(responses, ENDS)
    assert responses.shape == (24, 5)
    assert ends.any(0).tolist() == [False, False, False, True, True]
    assert (responses[ends[:, 3], 4] == PAD).all()
    greedy = rollout(installed(model), do_eval=True).tolist()
    assert rollout(installed(model)).tolist() != greedy
    for narrow in ({"top_p": 0.0}, {"top_p": 1e-4}, {"temperature": 1e-4}):
        assert rollout(installed(model, **narrow)).tolist() == greedy


def test_a_resumed_trainer_does_not_replay_its_first_samples(model):
    trainer = installed(model)
    first, second = rollout(trainer).tolist(), rollout(trainer).tolist()
    trainer.state.global_step = 7
    assert rollout(trainer).tolist() == rollout(installed(model, step=7)).tolist() != first != second


def test_all_else_goes_to_the_trainers_own_generation_model(model):
    trainer = ppo_trainer(model)
    own, ours = trainer.actor_trainer.get_model(False), GenerationModel.install(trainer)
    ours.enable()
    assert (own.on_device, trainer.actor_trainer.use_fusemt) == (True, False)
    assert ours(IDS, return_dict=True).logits.shape == [3, 5, 211]


@pytest.mark.parametrize("name", ["tensor_parallel_degree", "pipeline_parallel_degree", "repetition_penalty"])
def test_a_trainer_setting_that_is_not_supported_is_refused(model, name):
    with pytest.raises(RolloutError, match=name):
        rollout(installed(model, **{name: 2}))
