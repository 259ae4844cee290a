"""Time ERNIE 4.5 VL rollouts on a GPU beside transformers' `generate`, and check their logprobs against its forward.

The model has the 28B's widths, a quarter of its depth and random weights. Each prompt has one image of random pixels.
"""

import argparse
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, Ernie4_5_VLMoeConfig

from rollout import RolloutEngine, Rollouts, SamplingParams
from rollout_examples.benchmark import seconds
from rollout_trainers import logprob_gap

SIDES = range(32, 49, 2)  # in patches: 448 to 672 pixels
WORDS = 100_000  # ids below this are plain text
NOT_INPUTS = "logprobs", "sampling_logprobs", "versions", "response_mask"


def make_prompt(rng: np.random.Generator, config: Any) -> dict[str, np.ndarray]:
    tower, (height, width) = config.vision_config, rng.choice(SIDES, 2)
    image = [config.image_start_token_id, *[config.image_token_id] * (height * width // 4), config.image_end_token_id]
    return {
        "input_ids": np.concatenate([rng.integers(0, WORDS, 8), image, rng.integers(0, WORDS, rng.integers(24, 72))]),
        "pixel_values": rng.standard_normal((height * width, 3 * tower.patch_size**2), np.float32),
        "image_grid_thw": np.array([[1, height, width]]),
    }


def on_device(model: Any, arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.as_tensor(a, device=model.device) for name, a in arrays.items() if name not in NOT_INPUTS}


def phase(engine: RolloutEngine, model: Any, prompts: list[Any], lengths: np.ndarray) -> tuple[Rollouts, float, float]:
    """The samples, the seconds from sleep to sleep, and the tokens a second while decoding."""
    params = [SamplingParams(n=len(own), max_tokens=own, ignore_eos=True) for own in lengths]
    results = []

    def run() -> None:
        with engine.generating(model):
            results.append(engine.generate(prompts, params))

    total, stats = seconds(run), engine.stats()
    return results[0], total, stats["generated_tokens"] / stats["decode_seconds"]


def mean_gap(model: Any, samples: Rollouts, negate_pixels: bool = False) -> float:
    batch = samples.padded(0)
    inputs = on_device(model, batch | ({"pixel_values": -batch["pixel_values"]} if negate_pixels else {}))
    kept = max(len(sample.token_ids) for sample in samples)
    with torch.no_grad():
        logits = model(**inputs, logits_to_keep=kept + 1).logits[:, :-1].float()
    theirs = logits.log_softmax(-1).gather(2, inputs["input_ids"][:, -kept:, None])[..., 0]
    return logprob_gap(batch["logprobs"][:, -kept:], theirs, batch["response_mask"][:, -kept:])["logprob_gap_mean"]


def transformers_seconds(model: Any, groups: Rollouts, n: int, tokens: int) -> float:
    """Takes one sample of each group, for its prompt."""
    batch, width = groups.padded(0), max(len(sample.prompt_ids) for sample in groups)
    del batch["position_ids"]
    inputs = on_device(
        model, {name: a[:, :width] if name.endswith(("ids", "mask")) else a for name, a in batch.items()}
    )
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": n, "max_new_tokens": tokens, "pad_token_id": 0}
    return seconds(lambda: model.generate(**inputs, **options).cpu())


def measure(model: Any, images: int, n: int, tokens: int) -> None:
    rng, engine = np.random.default_rng(0), RolloutEngine(model, seed=0)
    prompts = [make_prompt(rng, model.config) for _ in range(images)]
    texts = [rng.integers(0, WORDS, len(prompt["input_ids"])) for prompt in prompts]
    equal = np.full((images, n), tokens)
    spread = rng.normal(0, 0.6, (images, 1)) + rng.normal(0, 0.5, (images, n))
    uneven = np.clip(tokens / 4 * np.exp(spread), 1, tokens).astype(int)

    print(f"start-up: {phase(engine, model, prompts, np.ones_like(equal))[1]:.1f} s", flush=True)
    few, short = slice(0, 4 * n, n), np.minimum(equal, 64)
    samples, plain = (phase(engine, model, given, short)[0] for given in (prompts, texts))
    gaps = mean_gap(model, samples[few]), mean_gap(model, plain[few]), mean_gap(model, samples[few], negate_pixels=True)
    print("mean logprob gap: {:.4f}; text only {:.4f}; against other pixels {:.4f}".format(*gaps), flush=True)

    for layer in model.model.language_model.layers:  # or all samples of random images would choose the same few experts
        layer.self_attn.o_proj.weight.data *= 0.01
    _, equal_seconds, with_images = phase(engine, model, prompts, equal)
    prefill = engine.stats()["prefill_seconds"]
    text_only, uneven_seconds = phase(engine, model, texts, equal)[2], phase(engine, model, prompts, uneven)[1]
    print(f"engine: {equal_seconds:.3f} s (prefill {prefill:.3f}); log-normal lengths: {uneven_seconds:.3f} s")
    print(f"decode: {with_images:.0f} tokens/s, text only {text_only:.0f}: {with_images / text_only:.3f} times")

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every length, which would slow transformers
    transformers_seconds(model, samples[few], 2, 3)
    theirs = transformers_seconds(model, samples[::n], n, tokens)
    print(f"transformers: {theirs:.2f} s, which is {theirs / equal_seconds:.1f} times as long")
    if uneven.max() == tokens:  # it steps the whole batch until the longest sample ends
        print(f"with log-normal lengths: {theirs / uneven_seconds:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=7, help="of the decoder's 28")
    parser.add_argument("--blocks", type=int, default=8, help="of the tower's 32")
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--samples", type=int, default=8, help="for each image")
    parser.add_argument("--tokens", type=int, default=128, help="in a sample; log-normal lengths go up to this")
    args = parser.parse_args()
    config = Ernie4_5_VLMoeConfig(text_config={"num_hidden_layers": args.layers}, vision_config={"depth": args.blocks})
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    measure(model, args.images, args.samples, args.tokens)


if __name__ == "__main__":
    main()
