import gc
import subprocess
import sys

import numpy as np
import pytest
from tiny import FAMILIES

from rollout import RolloutEngine
from rollout_kernels.frameworks import framework_of, view
from rollout_kernels.interface.device import CPU, Device

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["paddle", "torch"])
def parameter(request):
    """Makes a trainable tensor of VALUES in a dtype."""
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return lambda dtype: module.tensor(VALUES, dtype=getattr(module, dtype), requires_grad=True)
    return lambda dtype: module.to_tensor(VALUES, dtype, stop_gradient=False)


@pytest.fixture
def paddle_gpu(paddle, monkeypatch):
    """A bfloat16 weight on the third of four GPUs, Paddle's module, and the GPUs."""
    from fake_paddle_gpu import FakeGpus

    weight = paddle.to_tensor(VALUES, "bfloat16", stop_gradient=False)
    gpus = FakeGpus(monkeypatch, current=2)
    gpus.put(weight, 2)
    return weight, framework_of(weight), gpus


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_view_is_the_tensors_own_memory(parameter, dtype):
    tensor = parameter(dtype)
    whole, part = view(tensor), view(tensor.T[1:, 2:])
    assert (whole.address, whole.dtype, whole.device) == (tensor.data_ptr(), dtype, CPU)
    np.testing.assert_array_equal(part.numpy().astype(np.float32), VALUES.T[1:, 2:])


def test_a_view_keeps_its_memory_alive(parameter):
    kept = view(parameter("float32"))
    gc.collect()
    others = [parameter("float32") * 0 for _ in range(50)]
    assert kept.address not in {other.data_ptr() for other in others}
    np.testing.assert_array_equal(kept.numpy(), VALUES)


def test_named_tensors_are_not_copies(paddle, torch):
    for model in (paddle.nn.Linear(3, 5), torch.nn.Linear(3, 5)):
        framework = framework_of(model)
        weight = framework.named_tensors(model)["weight"]
        assert framework.is_model(model) and not framework.is_model(weight)
        assert weight.data_ptr() == model.weight.data_ptr()
        assert view(weight).shape == {"paddle": (3, 5), "torch": (5, 3)}[framework.LAYOUT]


def test_paddle_tensors_without_whole_memory_are_refused(paddle):
    with paddle.LazyGuard():
        lazy = paddle.nn.Linear(3, 3).weight
    freed, split = paddle.ones([3]), paddle.nn.Linear(3, 3).weight
    freed._clear_data()
    split.is_distributed, split.split_axis = True, 0  # as Fleet's tensor-parallel layers mark theirs
    dist = paddle.distributed
    sharded = dist.shard_tensor(paddle.ones([4]), dist.ProcessMesh([0]), [dist.Shard(0)])
    sparse = paddle.eye(3).to_sparse_coo(2)
    causes = [(lazy, "no storage"), (freed, "no storage"), (split, "sharded"), (sharded, "sharded"), (sparse, "sparse")]
    for tensor, cause in causes:
        with pytest.raises(TypeError, match=cause):
            view(tensor)


def test_torch_tensors_without_memory_are_refused(torch):
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    lazy = torch.nn.parameter.UninitializedParameter()
    causes = [(torch.ones(3, device="meta"), "meta"), (lazy, "not initialised"), (freed, "freed")]
    for tensor, cause in [*causes, (torch.eye(3).to_sparse(), "sparse")]:
        with pytest.raises(TypeError, match=cause):
            view(tensor)


def test_a_dtensor_is_refused(torch):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.raises(TypeError, match="sharded"):
            view(DTensor.from_local(torch.ones(3), DeviceMesh("cpu", [0, 1]), [Shard(0)]))
    finally:
        torch.distributed.destroy_process_group()


def test_a_cpu_build_of_paddle_has_no_gpu(paddle):
    framework = framework_of(paddle.ones([1]))
    framework.empty_cache(0)
    assert framework.current_device() is None


def test_a_paddle_gpu_tensor_is_read_in_place_with_its_stream(paddle_gpu):
    weight, framework, gpus = paddle_gpu
    assert view(weight)[:5] == (weight.data_ptr(), (4, 6), (6, 1), "bfloat16", Device("gpu", 2))
    assert framework.current_device() == Device("gpu", 2)
    for stream in (0x5002, 0x7000):  # the second as under `stream_guard`
        gpus.streams[2] = stream
        assert framework.current_stream(2) == stream
    assert gpus.contexts == {2}


@pytest.mark.parametrize("selected", ["", "0"])
def test_emptying_paddles_cache_touches_no_other_gpu(paddle_gpu, selected):
    _, framework, gpus = paddle_gpu
    gpus.cached[2], gpus.flags["FLAGS_selected_gpus"] = 1 << 30, selected
    framework.empty_cache(2)
    framework.empty_cache(1)
    assert (gpus.cached[2], gpus.contexts, gpus.flags["FLAGS_selected_gpus"]) == (0, {2}, selected)


def test_the_paddle_backend_takes_the_trainers_gpu_and_empties_its_cache_at_sleep(paddle_gpu):
    *_, gpus = paddle_gpu
    gpus.cached[2] = 1 << 30
    engine = RolloutEngine(FAMILIES["llama"], backend="paddle")
    engine.sleep()
    assert (engine.device, gpus.cached[2], gpus.contexts) == ("gpu:2", 0, {2})


def test_under_paddles_proxy_torch_tensors_are_paddles(paddle):
    script = """
import sys, paddle
paddle.enable_compat()
import torch
from rollout_kernels.frameworks import framework_of, imported_frameworks, view
assert [framework.LAYOUT for framework in imported_frameworks()] == ["paddle"]
assert framework_of(torch.nn.Linear(2, 3)).LAYOUT == "paddle"
assert view(torch.ones(2, 3)).shape == (2, 3)
assert "rollout_kernels.frameworks.torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_torch_reports_its_stream_and_gives_back_its_cache(torch):
    torch.cuda.empty_cache()  # or the block could be carved from one that an earlier test left
    block = torch.empty(1 << 28, device="cuda")
    framework, stream = framework_of(block), torch.cuda.Stream()
    assert view(block).device == framework.current_device() == Device("gpu", 0)
    with torch.cuda.stream(stream):
        assert framework.current_stream(0) == stream.cuda_stream
    del block
    cached = torch.cuda.memory_reserved()
    framework.empty_cache(0)
    assert torch.cuda.memory_reserved() <= cached - (1 << 30)
