import re
import sys

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from test_paddlenlp_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers

from rollout import RolloutEngine, SamplingParams
from rollout_examples import grpo, ppo


def test_generalised_advantages():
    advantages = ppo.generalised_advantages(np.array([0.5, 0.2, 0.6]), 1.0)
    np.testing.assert_allclose(advantages, [-0.3 + 0.95 * 0.78, 0.4 + 0.95 * 0.4, 0.4], rtol=1e-6)


def test_ppo_raises_the_reward_and_its_value_head_follows():
    paddle.seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    policy = LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes))
    learn = ppo.PPO(policy, paddle.optimizer.AdamW(3e-3, parameters=policy.parameters()), value_rate=3e-3)
    engine, history = RolloutEngine(policy, seed=0), []
    for _ in range(25):
        with engine.generating(policy):
            samples = engine.generate([[3], [1, 4], [7, 7, 5], [6]], SamplingParams(n=16, max_tokens=3))
        rewards = np.array([sample.token_ids.count(sample.prompt_ids[-1]) / 3 for sample in samples], np.float32)
        assert learn(samples, rewards) < 1e-4
        history.append(rewards.mean())
    assert np.mean(history[:2]) < 0.25
    assert np.mean(history[-2:]) > 0.8
    assert float(learn.forward(samples)[1].mean()) == pytest.approx(history[-1], abs=0.2)


@pytest.mark.parametrize("example", [grpo, ppo], ids=["grpo", "ppo"])
def test_the_scripts_run_on_policy(example, tmp_path, monkeypatch, capsys):
    words = ["<unk>", "<s>", "</s>", *map(str, range(1, 19))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    policy = tiny_model("llama", vocab_size=len(words))
    policy.config.save_pretrained(str(tmp_path))
    monkeypatch.setattr(grpo, "MODEL", str(tmp_path))
    monkeypatch.setattr(grpo, "load_policy", lambda: policy)
    # Both would outlast the test.
    monkeypatch.setattr(paddle.base.core, "set_num_threads", lambda count: None)
    monkeypatch.setenv("MKL_DEBUG_CPU_TYPE", "5")
    monkeypatch.setattr(sys, "argv", ["example", "--steps=2", f"--plot={tmp_path / 'plot.png'}"])
    example.main()
    gaps = re.findall(r"logprob gap (\S+)", capsys.readouterr().out)
    assert [float(gap) < 1e-4 for gap in gaps] == [True, True]
    assert (tmp_path / "plot.png").exists()
