import os
import subprocess
import sys
from unittest import mock

import pytest
from conftest import SUPPORT
from cuda.bindings import driver as cu
from tiny import FAMILIES

from rollout import RolloutEngine, RolloutError

KERNELS = """
    add_and_norm attend attend_and_merge cache_latent clear_counts copy_pieces draw embed expert_gemm gate list_pairs
    multiply_by_head gemm quantise remove_banned rotate_and_cache route scatter sum_pairs summarise_blocks
    add_and_layer_norm attend_in_frames copy_rows gelu mark_tokens rotate_patches commit prepare
"""


@pytest.mark.parametrize(
    ("capability", "driver"),
    [(80, 12000), (86, 12000), (89, 12000), (90, 12080), (90, 13000), (100, 12080), (120, 13000)],
)
def test_every_kernel_compiles_for_the_driver_and_fits_shared_memory(capability, driver):
    command = [sys.executable, SUPPORT / "compile_kernels.py", str(capability), str(driver)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == sorted(name for name in KERNELS.split() if name != "quantise" or capability >= 89)


def test_the_oldest_driver_is_named(monkeypatch):
    for name, result in {"cuInit": (), "cuDeviceGet": (0,), "cuDriverGetVersion": (11080,)}.items():
        monkeypatch.setattr(cu, name, lambda *_, result=result: (cu.CUresult.CUDA_SUCCESS, *result))
    with pytest.raises(RolloutError, match=r"driver 525 \(CUDA 12\.0\) or later, but this one is for CUDA 11\.8"):
        RolloutEngine(FAMILIES["llama"], device="gpu:0")


def test_the_oldest_driver_is_named_if_the_bindings_cannot_load_this_one(monkeypatch):
    monkeypatch.setattr(cu, "cuInit", mock.Mock(side_effect=RuntimeError("Failed to get cuGetProcAddress_v2")))
    with pytest.raises(RolloutError, match=r"cuGetProcAddress_v2.*driver 525 \(CUDA 12\.0\) or later"):
        RolloutEngine(FAMILIES["llama"], device="gpu:0")
