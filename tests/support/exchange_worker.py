"""One rank of test_exchange.py: the cuda backend across processes, on fakes or on one real GPU."""

import dataclasses
import os
import sys
from unittest import mock

import numpy as np
import shared_gpu
import torch
import torch.distributed as dist
from checks import assert_on_policy, logprob_errors, random_prompts
from tiny import tiny_model
from tiny_vision import check_ranks

from rollout import RolloutEngine, SamplingParams

RANK = int(os.environ["RANK"])
MIB = 1 << 20


def on_fakes():
    import fake_links
    import host_runtime

    from rollout_kernels.cuda import communicators, deep_ep
    from rollout_kernels.cuda.runtime import driver, memory
    from rollout_kernels.frameworks.lending import lend
    from rollout_kernels.interface.device import CPU

    driver.describe, driver.DriverRuntime = lambda ordinal: host_runtime.PROPERTIES, host_runtime.HostRuntime
    memory.SLAB_BYTES = MIB
    deep_ep.DTYPE = "float16"  # the interpreter cannot multiply bfloat16
    deep_ep.lend = lambda address, shape, dtype, device: lend(address, shape, dtype, CPU)
    fake_links.install_nccl()
    model = tiny_model("ernie4_5_moe", num_hidden_layers=2, moe_num_experts=4, moe_k=2, moe_layer_start_index=0)
    uneven = random_prompts([4 if RANK else 1])  # one rank prefills while the other decodes, and outlasts it

    def phase(engine, prompts, tolerance=1e-3):
        params = SamplingParams(n=2, max_tokens=[1, 2 + RANK * (prompts is uneven)], ignore_eos=True)
        with engine.generating(model):
            samples = engine.generate(prompts, params)
            buffers = engine.memory().expert_buffers
        assert engine.memory().total == fake_links.Buffer.alive == 0
        if prompts:
            assert_on_policy(model, samples, tolerance)
        return buffers

    for options, prompts in (({}, uneven), ({"tensor_parallel": 2}, random_prompts([3]))):
        engine = RolloutEngine(model, device="gpu:0", expert_parallel=2, seed=0, **options)
        assert phase(engine, prompts) == 0
        assert engine.stats()["expert_exchange"] == "nccl"
    phase(RolloutEngine(model, device="gpu:0", tensor_parallel=2, seed=0), random_prompts([3]))
    check_ranks(RANK, {"device": "gpu:0"}, [(2, 2)], num_hidden_layers=1, mlp_layer_types=["sparse"])

    with mock.patch.object(host_runtime, "PROPERTIES", host_runtime.PROPERTIES._replace(capability=89)):
        for split in ("tensor_parallel", "expert_parallel"):
            engine = RolloutEngine(model, device="gpu:0", dtype="float16", quantization="fp8", seed=0, **{split: 2})
            with engine.generating(model):
                samples = engine.generate(random_prompts([3, 1, 2, 2]), SamplingParams(n=3, max_tokens=1))
            assert 1e-3 < np.median(logprob_errors(model, samples)) < 0.2

    for framework in ("torch", "paddle"):
        library = fake_links.install_deep_ep(framework)
        communicators.find_library = lambda *_, library=library: library
        engine = RolloutEngine(model, device="gpu:0", dtype="float16", expert_parallel=2, seed=0)
        size = deep_ep.DeepEPBuffer(library, model.config.hidden_size, experts=4, ranks=2)
        for prompts in (uneven, [] if RANK else [[5]]):
            fake_links.Buffer.calls.clear()
            assert phase(engine, prompts, tolerance=0.03) == size.nvlink_bytes + size.rdma_bytes
            # One call a layer. Both ranks dispatch normally in the step in which either prefills, and only in that.
            calls = [call for call in fake_links.Buffer.calls if call in ("dispatch", "clean", "low_latency_dispatch")]
            assert calls == ["dispatch"] * 2 * (prompts is uneven) + ["clean"] + ["low_latency_dispatch"] * 4, calls
        assert engine.stats()["expert_exchange"] == "deep_ep"
    options = {"device": "gpu:0", "dtype": "float16"}
    check_ranks(RANK, options, [(1, 2)], tolerance=0.03, num_hidden_layers=1, mlp_layer_types=["sparse"])


def on_real_deep_ep():
    """All ranks share the one card, so its free memory shows all their buffers."""

    def free_bytes():
        torch.cuda.empty_cache()
        dist.barrier()
        free = torch.cuda.mem_get_info()[0]
        dist.barrier()
        return free

    ranks = dist.get_world_size()
    sizes = {"hidden_size": 2048, "head_dim": 64, "moe_intermediate_size": 256, "num_experts": 16}
    model = tiny_model("qwen3_moe", **sizes, num_hidden_layers=2, mlp_only_layers=[]).cuda()
    alone, engine = (RolloutEngine(model, dtype="bfloat16", seed=0, expert_parallel=size) for size in (1, ranks))
    errors, asleep = {alone: [], engine: []}, []
    for cycle in range(10):
        prompts = random_prompts([40, 9][: (cycle + RANK) % 3], seed=cycle)
        # Once, more rows than the low-latency buffer takes.
        params = SamplingParams(n=140 if cycle == 4 else 4, max_tokens=3 + RANK, ignore_eos=True)
        for each in (alone, engine):
            with each.generating(model):
                samples = each.generate(prompts, dataclasses.replace(params, seed=cycle))
                awake, held = free_bytes(), each.memory()
            if prompts:
                errors[each].append(logprob_errors(model, samples[:8]))
        asleep.append(free_bytes())
        stats = engine.stats()
        assert stats["expert_exchange"] == "deep_ep" and stats["decode_only_steps"]
        assert stats["mixed_steps"] + stats["prefill_only_steps"]
        assert held.expert_buffers > 0 == engine.memory().total
        assert asleep[-1] - awake >= ranks * held.total * 0.95
    one, several = (np.mean(np.concatenate(errors[each])) for each in (alone, engine))
    growth = (asleep[1] - asleep[-1]) / 8 / ranks / MIB
    print(f"error {several:.4f}, alone {one:.4f}; buffer {held.expert_buffers / MIB:.0f} MiB; {growth:.1f} MiB a cycle")
    assert several < 2 * one
    assert growth < 4


if __name__ == "__main__":
    shared_gpu.compile_each_kernel_once()
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
