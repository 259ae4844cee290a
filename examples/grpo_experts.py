"""The task of grpo_torch.py with a mixture of experts, on one process a GPU, or on the CPU:

    torchrun --nproc-per-node 2 examples/grpo_experts.py

Training is data-parallel. For generation each rank copies only its own experts, and sends tokens to the others'.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from rollout import RolloutEngine
from rollout_examples.grpo_torch import CONFIG, DEVICE, DTYPE, ECHO, improve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    moe = {"num_experts": 4 * ranks, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
    policy = Qwen3MoeForCausalLM(Qwen3MoeConfig(**CONFIG, **moe)).to(DEVICE)
    engine = RolloutEngine(policy, dtype=DTYPE, seed=0, expert_parallel=ranks)
    improve(DistributedDataParallel(policy), engine, ECHO, steps, rank)
    if rank == 0:
        print(f"tokens reached their experts by {engine.stats().get('expert_exchange', 'no exchange')}")
    engine.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
