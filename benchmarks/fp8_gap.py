"""How far FP8 rollouts are from a bfloat16 trainer's logprobs. Needs a GPU, PyTorch and transformers."""

import argparse
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rollout import RolloutEngine, Rollouts, SamplingParams
from rollout_examples.benchmark import print_table
from rollout_examples.workloads import SHAPES

TOPICS = ("rain", "a violin", "the moon", "bread", "a glacier", "chess", "a compiler", "an owl")


def load(name: str) -> tuple[Any, list[Any]]:
    """The model and its prompts."""
    if name in SHAPES:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]), dtype=torch.bfloat16)
        return model, list(np.random.default_rng(0).integers(0, 1000, (len(TOPICS), 40)))
    tokenizer = AutoTokenizer.from_pretrained(name)
    chats = ([{"role": "user", "content": f"Explain in detail: what is {topic}?"}] for topic in TOPICS)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda(), prompts


@torch.no_grad()
def log_ratios(model: Any, samples: Rollouts) -> list[np.ndarray]:
    """The trainer's logprobs less the engine's."""
    ratios = []
    for sample in samples:
        ids, count = torch.tensor([sample.prompt_ids + sample.token_ids], device="cuda"), len(sample.token_ids)
        logprobs = model(ids, logits_to_keep=count + 1).logits[0, :-1].float().log_softmax(-1)
        ratios.append(logprobs.gather(1, ids[0, -count:, None])[:, 0].cpu().numpy() - sample.logprobs)
    return ratios


def measure(name: str, model: Any, prompts: list[Any], quantization: str | None) -> dict[str, Any]:
    with RolloutEngine(model, seed=0, quantization=quantization).generating(model) as engine:
        samples = engine.generate(prompts, SamplingParams(n=4, max_tokens=256, ignore_eos=name in SHAPES))
    by_sample = log_ratios(model, samples)
    gaps = np.concatenate(by_sample)
    return {
        "model": name,
        "engine": quantization or engine.dtype,
        "tokens": len(gaps),
        "mean_gap": float(np.abs(gaps).mean()),
        "largest_gap": float(np.abs(gaps).max()),
        "kl": f"{(np.expm1(gaps) - gaps).mean():.2g}",
        "ratio_beyond_20%": f"{(np.abs(np.expm1(gaps)) > 0.2).mean():.1%}",
        "mean_gap_of_a_sample": float(np.mean([abs(ratios.sum()) for ratios in by_sample])),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], help="or a built-in shape"
    )
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length
    rows = []
    for name in parser.parse_args().models:
        loaded = load(name)
        rows += [measure(name, *loaded, quantization) for quantization in (None, "fp8")]
    print_table(rows)
