"""Sampled tokens a second on the CPU, against `generate` of transformers or PaddleNLP, whichever is installed.

Both sample GRPO groups from the real SmolLM2 in float32, at temperature 1 and with default thread settings. The
engine starts each run with fresh weights and no cached prompts.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from rollout import RolloutEngine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 2
GROUP_SIZE = 8


class Workload(NamedTuple):
    prompts: int
    facts: int  # sentences in a prompt, of about 15 tokens each
    max_tokens: int


WORKLOADS = {"small": Workload(2, 3, 32), "medium": Workload(4, 6, 48), "large": Workload(8, 12, 96)}

# Left-padded prompts, their mask and a token limit -> the new tokens
Generate = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def load_transformers() -> tuple[Any, Generate]:
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def generate(ids: np.ndarray, mask: np.ndarray, limit: int) -> np.ndarray:
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": limit}
        whole = model.generate(torch.tensor(ids), attention_mask=torch.tensor(mask), **options)
        return whole[:, ids.shape[1] :].numpy()

    return model, generate


def load_paddlenlp() -> tuple[Any, Generate]:
    import paddle

    from rollout_examples.grpo import load_policy

    paddle.set_device("cpu")
    model = load_policy()
    model.eval()

    def generate(ids: np.ndarray, mask: np.ndarray, limit: int) -> np.ndarray:
        options = {"decode_strategy": "sampling", "top_k": 0, "max_new_tokens": limit, "use_cache": True}
        positions = paddle.to_tensor(np.maximum(mask.cumsum(1) - 1, 0))
        inputs = {"attention_mask": paddle.to_tensor(mask), "position_ids": positions}
        return model.generate(paddle.to_tensor(ids), **inputs, **options)[0].numpy()

    return model, generate


def word_problems(workload: Workload, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Left-padded ids, and their mask."""
    rng = np.random.default_rng(0)
    texts = []
    for _ in range(workload.prompts):
        sales = rng.integers(2, 200, workload.facts)
        facts = " ".join(f"On day {day} the shop sold {count} apples." for day, count in enumerate(sales, 1))
        question = f"{facts} How many apples did it sell in all? Think step by step."
        texts.append(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
    tokenizer.enable_padding(direction="left", pad_id=END)
    encoded = tokenizer.encode_batch(texts)
    return np.array([text.ids for text in encoded]), np.array([text.attention_mask for text in encoded])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="the best of these counts")
    args = parser.parse_args()

    folder = Path(snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]))
    peer = "paddlenlp" if importlib.util.find_spec("paddlenlp") else "transformers"
    model, generate = {"paddlenlp": load_paddlenlp, "transformers": load_transformers}[peer]()
    engine = RolloutEngine(folder, device="cpu")

    def run_engine(ids: np.ndarray, mask: np.ndarray, limit: int) -> int:
        samples = engine.generate(ids, SamplingParams(n=GROUP_SIZE, max_tokens=limit), attention_mask=mask)
        return sum(len(sample.token_ids) for sample in samples)

    def run_peer(ids: np.ndarray, mask: np.ndarray, limit: int) -> int:
        ends = generate(ids.repeat(GROUP_SIZE, 0), mask.repeat(GROUP_SIZE, 0), limit) == END
        return int((ends.cumsum(1) - ends == 0).sum())  # up to each sample's first end token

    for name in args.workloads:
        workload = WORKLOADS[name]
        ids, mask = word_problems(workload, Tokenizer.from_file(str(folder / "tokenizer.json")))
        best = {run_engine: 0.0, run_peer: 0.0}
        for run in list(best) * args.repeats:
            with engine.generating(model):
                start = time.perf_counter()
                tokens = run(ids, mask, workload.max_tokens)
                best[run] = max(best[run], tokens / (time.perf_counter() - start))
        ours, theirs = best.values()
        shape = f"{len(ids)} x {GROUP_SIZE} samples, {ids.shape[1]} + up to {workload.max_tokens} tokens"
        print(f"{name} ({shape}): rollout {ours:.0f}, {peer} {theirs:.0f} tokens/s, {ours / theirs:.1f}x", flush=True)


if __name__ == "__main__":
    main()
