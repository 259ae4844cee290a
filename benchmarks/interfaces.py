"""Time each interface that users call, on a GPU with PyTorch and transformers: python benchmarks/interfaces.py"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import RolloutEngine, Rollouts, SamplingParams
from rollout_examples.benchmark import phase, seconds
from rollout_examples.workloads import SHAPES, make_workload

MIB = 2**20


def report(name: str, action: Callable[[], Any], repeats: int = 2) -> None:
    print(f"{name:52}{min(seconds(action) for _ in range(repeats)) * 1e3:10.1f} ms", flush=True)


def weight_sources(engine: RolloutEngine, model: Any) -> None:
    state = model.state_dict()
    master = {name: tensor.float() for name, tensor in state.items()}
    transposed = {name: t.T.contiguous() if "_proj.weight" in name else t for name, t in master.items()}
    host = {name: tensor.cpu() for name, tensor in state.items()}
    report("update from a model", lambda: engine.update_weights(model))
    report("update from a float32 state dict", lambda: engine.update_weights(master))
    report("update from a float32 [in, out] state dict", lambda: engine.update_weights(transposed, layout="paddle"))
    report("update from a stream", lambda: engine.update_weights(iter(state.items())))
    report("update from host memory", lambda: engine.update_weights(host))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        report("update from safetensors", lambda: engine.update_weights(folder))


def host_work(engine: RolloutEngine, count: int) -> None:
    """One cached prompt and one token a sample leave the host as the bound."""
    ids = list(range(200))
    text, params = " ".join(map(str, ids)), SamplingParams(n=8, max_tokens=1, ignore_eos=True)
    report(f"{count} samples of one token, from ids", lambda: engine.generate([ids] * (count // 8), params))
    report(f"{count} samples of one token, from text", lambda: engine.generate([text] * (count // 8), params))
    samples = Rollouts(
        list(engine.generate([ids], SamplingParams(n=8, max_tokens=300, ignore_eos=True))) * (count // 8)
    )
    report(f"padded, {count} samples of 500 tokens", lambda: samples.padded(0))


def longest_stall(engine: RolloutEngine) -> None:
    """The first call of each new batch size, length and setting, less a repeat of it."""
    gc.disable()  # with PyTorch imported, a full collection alone takes 200 ms
    rng, worst = np.random.default_rng(0), 0.0
    settings: list[dict[str, Any]] = [
        {"top_k": 20},
        {"top_p": 0.9, "min_p": 0.01},
        {"temperature": 0},
        {"min_tokens": 2},
    ]
    for index, size in enumerate(np.geomspace(1, 4096, 40).astype(int)):
        params = SamplingParams(n=size, max_tokens=2, stop_token_ids=[index], **settings[index % len(settings)])
        first, again = (
            seconds(lambda: engine.generate(rng.integers(0, 1000, 2 * size + 1), params))  # noqa: B023
            for _ in range(2)
        )
        worst = max(worst, first - again)
    gc.enable()
    print(f"{'longest stall on a new size or setting':52}{worst * 1e3:10.1f} ms")


def accuracy(engine: RolloutEngine, model: Any, prompts: list[list[int]]) -> None:
    samples = engine.generate(prompts, SamplingParams(max_tokens=64, ignore_eos=True, seed=0))
    batch = {name: torch.as_tensor(array, device="cuda") for name, array in samples.padded(0).items()}
    scores = {"rollout": batch["logprobs"][:, -64:]}
    for name in ("bfloat16", "float32"):
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids")}
        logits = (model if name == "bfloat16" else model.float())(**inputs, logits_to_keep=65).logits[:, :-1]
        scores[name] = logits.float().log_softmax(-1).gather(2, batch["input_ids"][:, -64:, None])[..., 0]
    for first, second in (("rollout", "bfloat16"), ("rollout", "float32"), ("bfloat16", "float32")):
        print(
            f"{f'mean logprob error, {first} against {second}':52}{(scores[first] - scores[second]).abs().mean():10.4f}"
        )


@torch.no_grad()
def main(shape: str) -> None:
    config = SHAPES[shape]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(config["vocab_size"])}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    workload = make_workload("math", shape, config["vocab_size"], seed=1)

    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    engine = RolloutEngine(model, tokenizer=tokenizer, seed=0)
    with engine.generating(model):
        engine.generate([[1, 2]], SamplingParams(max_tokens=1, ignore_eos=True))
        fixed = engine.memory().total - engine.memory().kv
        print(f"{'first sample':52}{(time.perf_counter() - start) * 1e3:10.1f} ms")
        longest_stall(engine)
    print(f"{'held while asleep':52}{(free - torch.cuda.mem_get_info()[0]) / MIB:10.0f} MiB")

    weight_sources(engine, model)
    torch.cuda.empty_cache()
    for count in (512, 5120, 51200):
        host_work(engine, count)
    row = phase(engine, model, workload)
    capped = RolloutEngine(model, seed=0, max_memory=fixed + int(row["kv_gib"] * 2**30 / 2))
    phase(capped, model, make_workload("small", shape, config["vocab_size"], seed=1))
    for name, result in (("math", row), ("math with half its cache", phase(capped, model, workload))):
        print(f"{name:52}{result['generate_s'] * 1e3:10.1f} ms, {result['preemptions']} preemptions")
    engine.update_weights(model)
    accuracy(engine, model, workload["prompts"][:16])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="qwen3-1.7b")
    main(parser.parse_args().model)
