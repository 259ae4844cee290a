"""TRL's real GRPOTrainer on a tiny model, against TRL's own generation and transformers' forward pass."""

import re
import subprocess
import sys

import numpy as np
import pytest
from tiny import reference_logprobs, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from rollout import RolloutError
from rollout_trainers.trl import RolloutFunc

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", "think", *"abcdefghijklmnopq"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}{% if think %} think{% endif %}"
)
TEXTS = ["a b c", "d", "e f g h i", "j k"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special).save_pretrained(folder)
    tiny_model("llama", vocab_size=len(WORDS)).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def make_trainer(checkpoint, tmp_path):
    from datasets import Dataset

    def count_a(completions, **_):
        return [float(str(completion).count("a")) for completion in completions]

    def make(rollout_func=None, tokenizer=None, **settings):
        defaults = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6}
        defaults |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
        config = trl.GRPOConfig(str(tmp_path), **defaults | settings)
        data = Dataset.from_dict({"prompt": CHATS})
        options = {"processing_class": tokenizer, "rollout_func": rollout_func or RolloutFunc()}
        return trl.GRPOTrainer(checkpoint, count_a, config, data, data, **options)

    return make


class Recorder(RolloutFunc):
    """Keeps what each call returned, and checks it against the policy as it is at that moment."""

    def __init__(self):
        super().__init__()
        self.training, self.evaluation = [], []

    def __call__(self, prompts, trainer):
        output = super().__call__(prompts, trainer)
        assert self.engine.memory().total == 0
        for prompt, completion, logprobs in zip(*output.values(), strict=True):
            rows = reference_logprobs(trainer.model, prompt, completion, trainer.temperature)
            np.testing.assert_allclose(logprobs, rows[np.arange(len(completion)), completion], atol=1e-4)
        (self.training if trainer.model.training else self.evaluation).append((self.engine.version, output))
        return output


@pytest.mark.parametrize("prompts", [TEXTS, [f"<s> {text}" for text in TEXTS], CHATS], ids=["text", "bos", "chat"])
@pytest.mark.parametrize("more", [{}, {"eos_token_id": list(range(2, 14)), "min_new_tokens": 2}])
def test_greedy_completions_are_trls_own(make_trainer, prompts, more):
    greedy = {"do_sample": False, "suppress_tokens": [0, 19], **more}
    trainer = make_trainer(generation_kwargs=greedy, chat_template_kwargs={"think": True})
    uneven = [prompts[index] for index in (0, 1, 1, 1, 2, 2, 0, 3)]
    ours = trainer._generate(uneven)
    trainer.rollout_func = None
    prompt_ids, completion_ids, *_ = trainer._generate(uneven)
    assert ours[0] == prompt_ids
    assert ours[1] == [[token for token in ids if token] for ids in completion_ids]  # less TRL's padding


def test_completions_end_where_trls_own_do_if_turns_end_with_another_token(make_trainer, checkpoint):
    """Newer TRLs also stop at the token that ends a turn in the chat template."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint, eos_token="<unk>", extra_special_tokens=["q"])
    tokenizer.chat_template = TEMPLATE.replace(" </s> ", "q")
    only = [token for token in range(len(WORDS)) if WORDS[token] != "q"]
    trainer = make_trainer(tokenizer=tokenizer, generation_kwargs={"suppress_tokens": only})
    ours = trainer._generate(CHATS)[1]
    trainer.rollout_func = None
    assert ours == trainer._generate(CHATS)[1]


def test_stop_strings_end_a_completion(make_trainer):
    trainer = make_trainer(max_completion_length=60, generation_kwargs={"stop_strings": [WORDS[-1]]})
    completions = trainer._generate(TEXTS[:1] * 8)[1]
    assert any(ids[-1] == len(WORDS) - 1 for ids in completions)
    assert not any(len(WORDS) - 1 in ids[:-1] for ids in completions)


def test_a_group_is_prefilled_once(make_trainer):
    # With no early stop, and so many tokens so evenly drawn, two samples are equal only if they share their noise.
    trainer = make_trainer(temperature=10.0, max_completion_length=12, generation_kwargs={"suppress_tokens": [2]})
    output = trainer.rollout_func([TEXTS[0]] * 5 + [TEXTS[2]] * 3, trainer)
    assert len({tuple(ids) for ids in output["completion_ids"]}) == 8
    assert trainer.rollout_func.engine.stats()["prefill_tokens"] <= 4 + 6


def test_logprobs_are_those_after_the_filters(make_trainer):
    trainer = make_trainer(top_k=3, temperature=0.7)
    output = trainer.rollout_func(TEXTS, trainer)
    for prompt, completion, logprobs in zip(*output.values(), strict=True):
        rows = reference_logprobs(trainer.model, prompt, completion, 0.7)
        kept = np.log(np.exp(np.sort(rows)[:, -3:]).sum(1))
        np.testing.assert_allclose(logprobs, rows[np.arange(len(completion)), completion] - kept, atol=1e-4)


def test_training_follows_the_weights_and_survives_evaluation_and_a_resume(make_trainer, tmp_path):
    def run(resume=None, **settings):
        recorder = Recorder()
        settings |= {"max_steps": 3, "learning_rate": 0.01, "gradient_accumulation_steps": 2, "temperature": 1.3}
        make_trainer(recorder, shuffle_dataset=False, **settings).train(resume)
        return recorder

    def completions(calls):
        return [(version, output["completion_ids"]) for version, output in calls]

    plain = completions(run(save_strategy="steps", save_steps=2).training)
    assert [version for version, _ in plain] == [0, 1, 2]
    evaluated = run(eval_strategy="steps", eval_steps=2, num_generations_eval=2, per_device_eval_batch_size=4)
    assert [len(ids) for version, ids in completions(evaluated.evaluation) if version == 2] == [4, 4]
    assert completions(evaluated.training) == plain
    assert completions(run(str(tmp_path / "checkpoint-2")).training) == plain[2:]


def test_calls_and_processes_draw_different_samples(make_trainer, monkeypatch):
    trainer = make_trainer()
    first, second = (trainer.rollout_func(TEXTS, trainer) for _ in range(2))
    assert first == RolloutFunc()(TEXTS, trainer) != second
    monkeypatch.setenv("RANK", "1")
    assert RolloutFunc()(TEXTS, trainer) != first


def test_without_a_length_limit_a_completion_can_fill_the_context(make_trainer):
    settings = {"max_completion_length": None, "generation_kwargs": {"suppress_tokens": [2]}}
    trainer = make_trainer(RolloutFunc(max_model_len=270), **settings)
    assert len(trainer.rollout_func(["a"], trainer)["completion_ids"][0]) == 268


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"repetition_penalty": 1.1}, "repetition_penalty"), ({"generation_kwargs": {"typical_p": 0.5}}, "typical_p")],
)
def test_a_setting_that_the_engine_lacks_is_refused(make_trainer, settings, name):
    with pytest.raises(RolloutError, match=name):
        make_trainer(**settings).train()


def test_setups_that_would_bypass_the_engine_or_mix_prompts_are_refused(make_trainer):
    with pytest.raises(RolloutError, match="tensor_parallel"):
        RolloutFunc(tensor_parallel=2)
    trainer = make_trainer()
    trainer.tools = [len]
    with pytest.raises(RolloutError, match="tools"):
        trainer.rollout_func(CHATS, trainer)
    trainer.args.use_vllm = True
    with pytest.raises(RolloutError, match="use_vllm"):
        trainer.rollout_func(CHATS, trainer)


def test_processes_that_must_train_on_the_same_completions_are_refused(make_trainer, monkeypatch):
    from accelerate import ParallelismConfig

    trainer = make_trainer()
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(tp_size=2))
    with pytest.raises(RolloutError, match="tp_size=2"):
        trainer.rollout_func(CHATS, trainer)
    trainer.accelerator.state.parallelism_config = ParallelismConfig(dp_shard_size=2)
    assert len(trainer.rollout_func(CHATS, trainer)["completion_ids"]) == len(CHATS)


def test_the_example(checkpoint, capsys):
    from rollout_examples import grpo_trl

    grpo_trl.main(["--model", checkpoint, "--steps", "2"])
    norms = re.findall(r"'grad_norm': '?([\d.e+-]+)", capsys.readouterr().out)
    assert len(norms) == 2
    assert all(float(norm) > 0 for norm in norms)


def test_the_adapters_import_no_framework():
    modules = "rollout_trainers.trl, rollout_trainers.paddlenlp"
    code = f"import sys, {modules}; assert not {{'paddle', 'torch', 'trl', 'paddlenlp'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
