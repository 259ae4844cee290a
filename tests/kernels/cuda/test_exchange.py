"""How the cuda backend moves tokens between ranks: NCCL and DeepEP."""

import importlib.util
import os
import subprocess
import sys
import types

import fake_links
import host_runtime
import pytest
from conftest import SUPPORT
from tiny import MOE_FAMILIES

from rollout.models.decoder import Decoder
from rollout.models.registry import parse_config
from rollout_kernels.cuda.deep_ep import DeepEPBuffer, find_library
from rollout_kernels.interface.ranks import Ranks

HOPPER = host_runtime.PROPERTIES._replace(capability=90)


@pytest.mark.parametrize(
    ("hidden", "experts", "ranks", "nvlink", "paddle", "standalone"),
    [
        (2560, 64, 8, 146_966_144, 168_297_088, 170_394_240),
        (8192, 64, 8, 377_652_864, 537_395_840, 545_260_160),
        (7168, 256, 16, 377_673_984, 1_881_147_520, 1_908_410_496),
    ],
)
def test_the_buffer_is_sized_by_the_model(hidden, experts, ranks, nvlink, paddle, standalone):
    for build, rdma in ((fake_links.PaddleBuffer, paddle), (fake_links.StandaloneBuffer, standalone)):
        size = DeepEPBuffer(types.SimpleNamespace(Buffer=build), hidden, experts, ranks)
        assert (size.nvlink_bytes, size.rdma_bytes) == (nvlink, rdma)
        assert size.queue_pairs == (8 if ranks == 8 else 20)


def test_deep_ep_is_chosen_only_for_what_it_can_take(monkeypatch):
    def found(framework="paddle", dtype="bfloat16", properties=HOPPER, ranks=2, **sizes):
        config = parse_config(MOE_FAMILIES["qwen3_moe"] | {"hidden_size": 2048} | sizes)
        return find_library(framework, Decoder(config, Ranks()).spec(dtype, 1, 1), properties, ranks) is not None

    pytest.importorskip("paddle")
    assert not found()  # the CPU wheel has none
    for name in ("deep_ep", "paddle.distributed.communication.deep_ep"):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(Buffer=fake_links.Buffer))
    for framework in ("paddle", "torch"):
        name = f"rollout_kernels.frameworks.{framework}.deep_ep"
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    assert found() and found("torch", hidden_size=2560)
    assert not found(hidden_size=2560)
    assert not found(dtype="float16")
    assert not found(ranks=6)
    assert not found(num_experts_per_tok=10)
    assert not found(properties=host_runtime.PROPERTIES)


def run_ranks(count, scenario):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"}
    command = [*launcher, f"--nproc-per-node={count}", SUPPORT / "exchange_worker.py", scenario]
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=600)


@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="the real GPU runs it")
def test_two_ranks_match_on_strict_fakes_of_nccl_and_both_deep_eps():
    run_ranks(2, "on_fakes")


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.skipif(not importlib.util.find_spec("deep_ep"), reason="no DeepEP")
@pytest.mark.parametrize("count", [2, 4])
def test_real_deep_ep_matches_one_rank_and_its_buffer_goes_at_sleep(count):
    run_ranks(count, "on_real_deep_ep")
