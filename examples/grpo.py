"""GRPO in one process: a PaddleNLP model learns to add two digits and then stop, from samples the engine draws."""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from paddlenlp.transformers import AutoModelForCausalLM
from paddlenlp.utils.log import logger

from rollout import RolloutEngine, Rollouts, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\nThe answer is"
PROMPTS_PER_STEP, GROUP_SIZE, MAX_TOKENS, HELD_OUT = 8, 4, 6, 16
PHASES = ("update", "prefill", "decode", "sleep", "train")

# Learns from samples and their rewards. Returns the mean gap between the engine's logprobs and the trainer's.
Train = Callable[[Rollouts, np.ndarray], float]


def load_policy() -> paddle.nn.Layer:
    logger.set_level("ERROR")  # it warns about each buffer and tied weight that a checkpoint leaves out
    snapshot = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    # PaddleNLP saves its conversion beside the checkpoint, so it gets links rather than the hub's cache.
    with tempfile.TemporaryDirectory() as folder:
        for name in ("config.json", "model.safetensors"):
            Path(folder, name).symlink_to(snapshot / name)
        return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", convert_from_torch=True)


def sample(
    engine: RolloutEngine, policy: paddle.nn.Layer, pairs: np.ndarray, params: SamplingParams
) -> tuple[Rollouts, np.ndarray]:
    """Samples from the policy as it is now, and their rewards: 1 for stopping with the sum as the last number."""
    with engine.generating(policy):
        samples = engine.generate([PROMPT.format(a, b) for a, b in pairs], params, tags=[a + b for a, b in pairs])
    rewards = [s.finish_reason == "stop" and re.findall(r"\d+", s.text or "")[-1:] == [str(s.tag)] for s in samples]
    return samples, np.array(rewards, np.float32)


def score(policy: paddle.nn.Layer, batch: Mapping[str, Any]) -> tuple[paddle.Tensor, paddle.Tensor]:
    """For each sampled token of a padded batch, row by row: its logprob, and the hidden state that predicted it."""
    rows, columns = np.nonzero(batch["response_mask"])
    inputs = {name: paddle.to_tensor(batch[name]) for name in ("input_ids", "attention_mask", "position_ids")}
    hidden = policy.llama(**inputs)[0][paddle.to_tensor(rows), paddle.to_tensor(columns - 1)]
    tokens = paddle.to_tensor(batch["input_ids"][rows, columns])
    return -paddle.nn.functional.cross_entropy(policy.lm_head(hidden), tokens, reduction="none").flatten(), hidden


def train(
    policy: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer, samples: Rollouts, rewards: np.ndarray
) -> float:
    """One optimiser step."""
    groups = rewards.reshape(-1, GROUP_SIZE)
    advantages = ((groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-6)).ravel()
    # A group with equal rewards has no gradient. One sample always stays, for the gap.
    useful = np.union1d(np.flatnonzero(advantages), [0])
    batch = Rollouts(samples[row] for row in useful).padded(pad_id=0)
    rows, columns = np.nonzero(batch["response_mask"])

    logprobs, _ = score(policy, batch)
    log_ratio = logprobs - paddle.to_tensor(batch["logprobs"][rows, columns])
    # With one step a rollout the ratio stays at 1, so there is nothing to clip.
    loss = -(log_ratio.exp() * paddle.to_tensor(advantages[useful][rows])).mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return float(log_ratio.abs().mean())


def plot(rewards: list[float], held_out: list[float], gaps: list[float], path: str) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(rewards, marker=".", label="training prompts")
    left.plot([0, len(rewards)], held_out, "D", markersize=8, label="held-out prompts")
    left.set(title="Reward", ylim=(-0.05, 1.05))
    left.legend(loc="lower right")
    right.plot(gaps, marker=".")
    right.set(title="Mean logprob gap between engine and trainer", ylim=(0, 1.5 * max(gaps)))
    for axes in (left, right):
        axes.set_xlabel("steps")
        axes.locator_params(axis="x", integer=True)
    figure.savefig(path, dpi=120)


def run(description: str, trainer: Callable[[paddle.nn.Layer, paddle.optimizer.Optimizer], Train], name: str) -> None:
    """The command line and the loop, which ppo.py shares."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default=f"{name}.png")
    args = parser.parse_args()

    if paddle.device.get_device() == "cpu":
        # For the trainer's sake: Paddle's MKL uses one core, and on AMD's no AVX2, unless it is told to.
        paddle.base.core.set_num_threads(os.cpu_count())
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    policy = load_policy()
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=policy.parameters(), grad_clip=clip)
    learn = trainer(policy, optimizer)
    engine = RolloutEngine(MODEL, device=paddle.device.get_device(), dtype="float32", seed=args.seed)

    rng = np.random.default_rng(args.seed)
    held_out, training = np.split(rng.permutation([(a, b) for a in range(1, 10) for b in range(1, 10)]), [HELD_OUT])

    def evaluate() -> float:
        return float(sample(engine, policy, held_out, SamplingParams(n=8, max_tokens=MAX_TOKENS, seed=0))[1].mean())

    before = evaluate()
    print(f"held-out reward before training: {before:.2f}")
    mean_rewards, gaps = [], []
    for step in range(1, args.steps + 1):
        pairs = rng.choice(training, PROMPTS_PER_STEP, replace=False)
        samples, rewards = sample(engine, policy, pairs, SamplingParams(n=GROUP_SIZE, max_tokens=MAX_TOKENS))
        start = time.perf_counter()
        gaps.append(learn(samples, rewards))
        mean_rewards.append(float(rewards.mean()))
        stats = engine.stats() | {"train_seconds": time.perf_counter() - start}
        phases = "  ".join(f"{phase} {stats[phase + '_seconds']:.2f}s" for phase in PHASES)
        print(f"step {step:2}  reward {mean_rewards[-1]:.2f}  logprob gap {gaps[-1]:.1e}  {phases}", flush=True)
    after = evaluate()
    print(f"held-out reward: {before:.2f} -> {after:.2f}")
    plot(mean_rewards, [before, after], gaps, args.plot)
    print(f"saved {args.plot}")


def main() -> None:
    run(__doc__, lambda policy, optimizer: partial(train, policy, optimizer), "grpo")


if __name__ == "__main__":
    main()
