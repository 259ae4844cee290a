"""One workload on one engine, and then split between a prefill and a decode process: how far they agree, and the times.

    python benchmarks/disaggregation.py --model qwen3-1.7b small context

By default both processes use one card. They then take turns on it, and NCCL goes through loopback sockets, so the
split time shows nothing about two cards. Samples are compared up to their first difference.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from typing import Any

import numpy as np

from rollout import RolloutEngine, Rollouts, SamplingParams
from rollout_examples.benchmark import print_table, random_weights, seconds
from rollout_examples.workloads import RECIPES, SHAPES, read_workload
from rollout_kernels.frameworks import imported_frameworks

# NCCL refuses two ranks on one card, unless it takes them for two hosts.
ONE_CARD = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}


def build(args: argparse.Namespace, device: str, **options: Any) -> RolloutEngine:
    config = SHAPES[args.model]
    options |= {"dtype": args.dtype, "quantization": args.quantization, "timeout": args.timeout}
    engine = RolloutEngine(config, device=device, **options)
    engine.update_weights(random_weights(config, engine.device, engine.dtype), layout="torch")
    if device != "cpu":
        for framework in imported_frameworks():  # the other process cannot reach this one's cache
            framework.empty_cache(int(engine.device.partition(":")[2]))
    return engine


def serve(args: argparse.Namespace, address: str, loaded: Any) -> None:
    if args.prefill_device == args.device:
        os.environ["NCCL_HOSTID"] = "prefill"
    engine = build(args, args.prefill_device)
    loaded.set()

    def close_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            engine.close()

    threading.Thread(target=close_with_parent, daemon=True).start()
    engine.serve_prefill(address)


def run(args: argparse.Namespace, **options: Any) -> list[tuple[Rollouts, dict[str, float]]]:
    """Each workload starts with empty caches, after a run of one token that compiles and connects."""
    engine, results = build(args, args.device, **options), []
    for name in args.workloads:
        workload = read_workload(name, args.model, 0)
        common = {"n": workload["n"], "temperature": args.temperature, "ignore_eos": True, "seed": 0}
        params = [SamplingParams(max_tokens=lengths, **common) for lengths in workload["max_tokens"]]
        engine.generate(workload["prompts"][:1], SamplingParams(max_tokens=1, ignore_eos=True))
        engine.sleep(keep_weights=True)
        start = time.perf_counter()
        samples = engine.generate(workload["prompts"], params)
        times = {"generate_s": time.perf_counter() - start, "prefill_s": engine.stats()["prefill_seconds"]}
        results.append((samples, times | {"fingerprint_s": min(seconds(engine._backend.fingerprint) for _ in "12")}))
    engine.close()
    return results


def agreement(split: Rollouts, unsplit: Rollouts) -> dict[str, str]:
    differences = []
    for ours, theirs in zip(split, unsplit, strict=True):
        alike = np.logical_and.accumulate(np.equal(ours.token_ids, theirs.token_ids))
        differences.append(np.abs(ours.logprobs - theirs.logprobs)[alike])
    gaps = np.concatenate(differences)
    return {
        "equal_tokens": f"{len(gaps) / sum(len(sample.token_ids) for sample in split):.1%}",
        "largest_gap": f"{gaps.max():.2g}" if len(gaps) else "none",
        "mean_gap": f"{gaps.mean():.2g}" if len(gaps) else "none",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["small"], help=f"any of: {', '.join(RECIPES)}")
    parser.add_argument("--model", default="qwen3-1.7b", choices=SHAPES)
    parser.add_argument("--device", default="gpu:0")
    parser.add_argument("--prefill-device", help="by default the same")
    parser.add_argument("--dtype")
    parser.add_argument("--quantization")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--timeout", type=float, default=120)
    args = parser.parse_args()
    args.prefill_device = args.prefill_device or args.device
    if args.prefill_device == args.device:
        os.environ.update(ONE_CARD, NCCL_HOSTID="decode")

    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/prefill"
        context = multiprocessing.get_context("spawn")
        server = context.Process(target=serve, args=(args, address, loaded := context.Event()))
        server.start()
        try:
            while not loaded.wait(0.1):  # in turn, because each holds the weights twice while it loads them
                if not server.is_alive():
                    parser.exit(1, "the prefill process failed\n")
            split = run(args, prefill=address)
        finally:
            server.kill()
            server.join()
    rows = [
        {"workload": name, **agreement(samples, expected), "split_s": times["generate_s"], "wait_s": times["prefill_s"]}
        | {"unsplit_s": alone.pop("generate_s"), **alone}
        for name, (samples, times), (expected, alone) in zip(args.workloads, split, run(args), strict=True)
    ]
    print_table(rows)


if __name__ == "__main__":
    main()
