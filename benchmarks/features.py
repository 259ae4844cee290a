"""What turns, sessions, stop strings, routing and LoRA cost, on a GPU with PyTorch, transformers and PEFT."""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import RolloutEngine, SamplingParams
from rollout_examples.benchmark import random_weights, seconds
from rollout_examples.workloads import SHAPES, make_workload


class Bench:
    """The math workload. Every tenth token ends like the stop string, so the engine has to decode around it."""

    def __init__(self, shape: str) -> None:
        config = SHAPES[shape]
        words = {f"{token}>" if token % 10 == 0 else str(token): token for token in range(config["vocab_size"])}
        self.engine = RolloutEngine(config, tokenizer=Tokenizer(models.WordLevel(words, "1")), seed=0)
        self.weights = random_weights(config, self.engine.device, self.engine.dtype)
        workload = make_workload("math", shape, config["vocab_size"], seed=1)
        self.prompts = workload["prompts"]
        self.params = [SamplingParams(n=8, max_tokens=most, ignore_eos=True, seed=0) for most in workload["max_tokens"]]

    def time(self, run: Any, **changes: Any) -> float:
        with self.engine.generating(self.weights, layout="torch"):
            self.engine.generate([[1, 2]], SamplingParams(max_tokens=1, ignore_eos=True, **changes))
            return seconds(lambda: run(self.prompts, [replace(params, **changes) for params in self.params]))

    def poll(self, prompts: list[Any], params: list[SamplingParams]) -> None:
        with self.engine.session() as session:
            for prompt, each in zip(prompts, params, strict=True):
                session.submit([prompt], each)
            while session.pending:
                session.poll()


def compare(name: str, time: float, plain: float) -> None:
    print(f"{name:34}{time:9.4f} s against {plain:.4f} s, {time / plain:.3f} times", flush=True)


def dense() -> None:
    bench = Bench("qwen3-1.7b")
    plain = bench.time(bench.engine.generate)
    compare("a session, polled", bench.time(bench.poll), plain)
    compare("stop strings", bench.time(bench.engine.generate, stop="</answer>"), plain)

    rng, prompts = np.random.default_rng(0), bench.prompts
    with bench.engine.generating(bench.weights, layout="torch") as engine:
        samples = engine.generate(prompts, SamplingParams(n=8, max_tokens=40, ignore_eos=True))
        for _ in range(4):
            samples = engine.generate([sample.extend(rng.integers(0, 1000, 50)) for sample in samples])
        given = sum(len(prompt) - 1 for prompt in prompts) + sum(int((s.response_mask == 0).sum()) for s in samples)
        print(f"five turns: {engine.stats()['prefill_tokens']} tokens prefilled, {given} in prompts and tools' replies")


def routing() -> None:
    bench = Bench("qwen3-moe")
    compare("routing", bench.time(bench.engine.generate, return_routing=True), bench.time(bench.engine.generate))


def lora() -> None:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["qwen3-8b"]), dtype=torch.bfloat16)
    engine = RolloutEngine(model)

    def update(source: Any) -> float:
        return min(seconds(lambda: engine.update_weights(source)) for _ in range(5))

    plain = update(model)
    for rank in (16, 64):
        with torch.device("cuda"):
            adapted = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))
        compare(f"update, LoRA rank {rank}", update(adapted), plain)
        model = adapted.unload()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (dense, routing, lora)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=f"any of: {', '.join(parts)}")
    for name in parser.parse_args().parts:
        parts[name]()
