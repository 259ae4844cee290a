"""One of two ranks of a wrapped or sharded trainer. python sharded_worker.py FRAMEWORK FOLDER"""

import itertools
import json
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from rollout import PeerError, RolloutEngine, SamplingParams, WeightsError, receive_weights, send_weights
from rollout_kernels.paddle.backend import PaddleBackend

FRAMEWORK, FOLDER = sys.argv[1], Path(sys.argv[2])
RANK = int(os.environ.get("RANK") or os.environ["PADDLE_TRAINER_ID"])
CONFIG = json.loads((FOLDER / "config.json").read_text())


def logprobs(source, model=CONFIG, **options):
    engine = RolloutEngine(model, device="cpu", **options)
    engine.update_weights(source)
    samples = engine.generate([[5, 17, 3, 40]], SamplingParams(max_tokens=3, temperature=0, ignore_eos=True))
    engine.close()
    return samples[0].logprobs


def assert_gives(expected, source, *model, **options):
    np.testing.assert_allclose(logprobs(source, *model, **options), expected, atol=1e-4)


def assert_refused(source, message):
    with pytest.raises(WeightsError, match=message):
        logprobs(source)


def assert_gathered_one_at_a_time(model):
    seen = []

    def write_weights(self, tensors, copies):
        assert len(tensors) == 1 and all(earlier() is None for earlier in seen)
        seen.extend(weakref.ref(tensor) for tensor in tensors if tensor.ndim == 2)

    with mock.patch.object(PaddleBackend, "write_weights", write_weights):
        RolloutEngine(CONFIG, device="cpu").update_weights(model)
    assert len(seen) >= 10


def assert_no_rank_is_left_waiting(model):
    """Rank 0 fails and rank 1 does not. The checks that follow show that they are still in step."""
    address = f"ipc://{FOLDER}/nobody"
    if RANK:
        logprobs(model)
        send_weights(model, None)
        return
    with mock.patch.object(PaddleBackend, "write_weights", lambda self, tensors, copies: copies):
        assert_refused(model, "not finite")
    with pytest.raises(PeerError):
        send_weights(model, address, timeout=0)


def assert_sends(expected, model):
    if RANK:
        send_weights(model, None)
        return
    address = f"ipc://{FOLDER}/engine"
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send_weights, model, address, timeout=60)
        assert_gives(expected, receive_weights(address, timeout=60))
        sent.result()


def torch_trainers():
    import torch
    from adapters import adapted
    from tiny import tiny_model
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    torch.manual_seed(0)  # adapters start equal on both ranks
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))

    def sharded(model):
        for layer in model.get_decoder().layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    model = tiny_model("llama")
    expected = logprobs(model)
    wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(tiny_model("llama")), backend="eager")
    assert_gives(expected, wrapped, wrapped)

    sharded(model)  # the vocabulary is odd, so the shards are uneven
    assert_gathered_one_at_a_time(model)
    assert_no_rank_is_left_waiting(model)
    assert_sends(expected, model)
    with torch.no_grad():
        model(torch.tensor([[1, 2]]))  # leaves the root's parameters gathered
    assert_gives(expected, model, model, tensor_parallel=2)

    lora = adapted("qwen2", r=3, target_modules=["k_proj", "embed_tokens"])
    assert_gives(logprobs(lora, lora), sharded(lora), lora)
    experts = tiny_model("qwen3_moe")
    assert_gives(logprobs(experts, experts), sharded(experts), experts, expert_parallel=2)

    split = parallelize_module(tiny_model("llama"), mesh, {"lm_head": ColwiseParallel()})
    assert_refused(split, "lm_head.weight is sharded by DTensor parallelism")
    for use_orig_params in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        assert_refused(FullyShardedDataParallel(tiny_model("llama"), **options), "FSDP1")
    zero = tiny_model("llama")
    next(zero.parameters()).ds_id = 0
    assert_refused(zero, "ZeRO-3")


def paddle_model(state, group=None):
    """Layers with a fused model's names and values, split over `group` as PaddleNLP splits them."""
    import paddle
    from paddle.distributed.fleet import meta_parallel as fleet

    model = paddle.nn.Layer()
    for name, array in state.items():
        *path, module, _ = name.split(".")
        if group and module == "embed_tokens":
            layer = fleet.VocabParallelEmbedding(*array.shape, mp_group=group)
        elif group and module in ("o_proj", "down_proj"):
            layer = fleet.RowParallelLinear(*array.shape, has_bias=False, mp_group=group)
        elif group and module in ("qkv_proj", "gate_up_fused_proj"):
            layer = fleet.ColumnParallelLinear(*array.shape, has_bias=False, gather_output=False, mp_group=group)
        else:
            layer, split = paddle.nn.Layer(), group and module == "lm_head"
            layer.weight = layer.create_parameter([array.shape[0], array.shape[1] // 2] if split else array.shape)
            if split:
                layer.weight.split_axis = 1
        if group and module == "gate_up_fused_proj":
            array = np.concatenate(np.split(array, 4, 1)[RANK::2], 1)
        elif hasattr(layer.weight, "split_axis"):
            array = np.split(array, 2, layer.weight.split_axis)[RANK]
        layer.weight.set_value(np.ascontiguousarray(array))
        parent = model
        for part in path:
            parent = getattr(parent, part, None) or parent.add_sublayer(part, paddle.nn.Layer())
        parent.add_sublayer(module, layer)
    return model


def paddle_trainers():
    import paddle
    from paddle.distributed import fleet
    from paddle.distributed.fleet.layers.mpu import mp_layers
    from paddle.distributed.fleet.meta_parallel import PipelineLayer
    from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

    group = paddle.distributed.init_parallel_env()
    state = load_file(FOLDER / "paddle.safetensors")
    expected = logprobs(state)
    assert_gives(expected, paddle.DataParallel(paddle_model(state)))

    fleet.fleet._user_defined_strategy = fleet.DistributedStrategy()  # all that the layers need of `fleet.init`
    with mock.patch.object(mp_layers, "get_rng_state_tracker"):  # it keeps the states of GPUs
        split = paddle_model(state, group)
    assert_gathered_one_at_a_time(split)
    assert_no_rank_is_left_waiting(split)
    assert_sends(expected, split)
    assert_gives(expected, split)

    inner = paddle_model(state)
    optimiser = paddle.optimizer.AdamW(parameters=inner.parameters())
    answers = itertools.chain([["cpu"]], itertools.repeat([]))  # the CPU passes the first check for an accelerator
    with mock.patch.object(paddle.base.core, "get_all_custom_device_type", side_effect=answers):
        stage3 = GroupShardedStage3(inner, optimiser, group, device="cpu", segment_size=100)
    assert_gathered_one_at_a_time(stage3)
    assert_gives(expected, stage3)
    assert_refused(inner, "group_sharded_parallel returned")
    stage3._offload = True
    assert_refused(stage3, "stage 3 with offload")

    pipeline = PipelineLayer.__new__(PipelineLayer)  # building one takes a whole Fleet
    paddle.nn.Layer.__init__(pipeline)
    pipeline._num_stages = 2
    assert_refused(pipeline, "pipeline parallelism")
    auto = paddle.nn.Linear(2, 2)
    auto.weight = paddle.distributed.shard_tensor(
        auto.weight, paddle.distributed.ProcessMesh([0, 1]), [paddle.distributed.Replicate()]
    )
    assert_refused(auto, "auto parallelism")


{"torch": torch_trainers, "paddle": paddle_trainers}[FRAMEWORK]()
(FOLDER / f"{RANK}.done").touch()
