"""GRPO under TRL's own trainer, which gets its samples from the engine. The policy learns to answer briefly."""

import argparse
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rollout_trainers.trl import RolloutFunc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is {}? Answer in one sentence."
TOPICS = ("rain", "a violin", "the moon", "bread", "a glacier", "chess", "a compiler", "an owl")
GROUP_SIZE, MAX_TOKENS = 8, 64


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [1 - len(ids) / MAX_TOKENS for ids in completion_ids]


def make_trainer(model: str, steps: int, folder: str, question: str = QUESTION, prompts: int = 2) -> GRPOTrainer:
    config = GRPOConfig(
        folder,
        max_steps=steps,
        learning_rate=1e-5,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=prompts,
        max_completion_length=MAX_TOKENS,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    )
    chats = [[{"role": "user", "content": question.format(topic)}] for topic in TOPICS]
    dataset = Dataset.from_dict({"prompt": chats})
    return GRPOTrainer(model, brevity, config, train_dataset=dataset, rollout_func=RolloutFunc())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        make_trainer(args.model, args.steps, folder).train()


if __name__ == "__main__":
    main()
