"""PPO with a value head: a PaddleNLP model learns the task of grpo.py, from samples the engine draws."""

import numpy as np
import paddle

from rollout import Rollouts
from rollout_examples.grpo import run, score

MINIBATCHES, CLIP, GAE_LAMBDA = 2, 0.2, 0.95


def generalised_advantages(values: np.ndarray, reward: float) -> np.ndarray:
    """For one sample's tokens. The reward comes after the last, and is not discounted."""
    errors = np.append(values[1:], reward) - values
    return np.array([errors[t:] @ GAE_LAMBDA ** np.arange(len(errors) - t) for t in range(len(errors))], np.float32)


class PPO:
    def __init__(self, policy: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer, value_rate: float = 1e-4):
        self.policy = policy
        # Beside the policy, not in it. The engine would need `ignore=["value_head.*"]` for a head within.
        self.value_head = paddle.nn.Linear(policy.config.hidden_size, 1, paddle.nn.initializer.Constant(0))
        self.optimizers = optimizer, paddle.optimizer.Adam(value_rate, parameters=self.value_head.parameters())

    def forward(self, samples: Rollouts) -> tuple[paddle.Tensor, paddle.Tensor]:
        """For each sampled token: the log of the trainer's probability over the engine's, and the value before it."""
        logprobs, hidden = score(self.policy, samples.padded(pad_id=0))
        log_ratio = logprobs - paddle.to_tensor(np.concatenate([sample.logprobs for sample in samples]))
        return log_ratio, self.value_head(hidden.detach()).flatten()  # detached, so value errors leave the policy alone

    def __call__(self, samples: Rollouts, rewards: np.ndarray) -> float:
        with paddle.no_grad():
            gap, old_values = (tensor.numpy() for tensor in self.forward(samples))
        owner = np.repeat(np.arange(len(samples)), [len(sample.token_ids) for sample in samples])
        advantages = np.concatenate([generalised_advantages(old_values[owner == i], r) for i, r in enumerate(rewards)])
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / (advantages.std() + np.float32(1e-6))

        for first in range(MINIBATCHES):  # strided, so that each has samples of every prompt
            log_ratio, values = self.forward(samples[first::MINIBATCHES])
            advantage, target = (paddle.to_tensor(x[owner % MINIBATCHES == first]) for x in (advantages, returns))
            ratio = log_ratio.exp()
            gain = paddle.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
            ((values - target).square() - gain).mean().backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.clear_grad()
        return float(np.abs(gap).mean())


def main() -> None:
    run(__doc__, PPO, "ppo")


if __name__ == "__main__":
    main()
