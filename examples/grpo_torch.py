"""GRPO with a PyTorch policy, a new model that learns to repeat its prompt's last token. It downloads nothing.

On a GPU the policy keeps float32 master weights and the engine samples from a bfloat16 copy.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from rollout import RolloutEngine, Rollouts, SamplingParams
from rollout_trainers import logprob_gap

VOCABULARY, PROMPTS, GROUP = 10, 32, 8
CONFIG = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.04,
}
DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


class Task(NamedTuple):
    """A response's reward is the share of its tokens that are the right one."""

    ask: Callable[[np.random.Generator], tuple[list[Any], list[int]]]  # a step's prompts, and each one's right token
    tokens: int
    learning_rate: float


def ask_for_echoes(rng: np.random.Generator) -> tuple[list[Any], list[int]]:
    prompts = [rng.integers(0, VOCABULARY, rng.integers(2, 8)).tolist() for _ in range(PROMPTS)]
    return prompts, [prompt[-1] for prompt in prompts]


ECHO = Task(ask_for_echoes, tokens=3, learning_rate=7e-4)


def train(steps: int) -> list[float]:
    torch.manual_seed(0)
    policy = Qwen3ForCausalLM(Qwen3Config(**CONFIG)).to(DEVICE)
    return improve(policy, RolloutEngine(policy, dtype=DTYPE, seed=0), ECHO, steps)


def improve(policy: torch.nn.Module, engine: RolloutEngine, task: Task, steps: int, rank: int = 0) -> list[float]:
    """Returns each step's mean reward. Each rank draws its own prompts, and the first one prints."""
    rng = np.random.default_rng(rank)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=task.learning_rate)
    params, history = SamplingParams(n=GROUP, max_tokens=task.tokens, ignore_eos=True), []
    for step in range(1, steps + 1):
        prompts, answers = task.ask(rng)
        with engine.generating(policy):
            samples = engine.generate(prompts, params, tags=answers)
        rewards = [sample.token_ids.count(sample.tag) / task.tokens for sample in samples]
        gap = learn(policy, optimizer, samples, rewards)
        history.append(float(np.mean(rewards)))
        if rank == 0:
            print(f"step {step:3}  reward {history[-1]:.2f}  logprob gap {gap:.1e}")
    return history


def learn(policy: torch.nn.Module, optimizer: torch.optim.Optimizer, samples: Rollouts, rewards: list[float]) -> float:
    """One step of GRPO. Returns how far the engine's logprobs were from the policy's."""
    groups = torch.tensor(rewards, device=DEVICE).view(-1, GROUP)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    batch = {name: torch.as_tensor(array, device=DEVICE) for name, array in samples.padded(0).items()}
    inputs = "input_ids", "attention_mask", "position_ids", *samples[0].prompt_inputs
    with torch.autocast(DEVICE, DTYPE, enabled=DEVICE == "cuda"):
        logits = policy(**{name: batch[name] for name in inputs}).logits
    logprobs = logits[:, :-1].float().log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[..., 0]
    sampled = batch["response_mask"][:, 1:].bool()
    optimizer.zero_grad()
    (-(advantages * logprobs)[sampled].mean()).backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    return logprob_gap(batch["logprobs"][:, 1:], logprobs, sampled)["logprob_gap_mean"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    train(parser.parse_args().steps)
