"""Three places to run: the paddle backend on the CPU, the cuda backend on a GPU, and that on a host stand-in."""

import importlib.util
import os
import shutil

import pytest

HAS_GPU = shutil.which("nvidia-smi") is not None
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

_PADDLE = pytest.param("paddle", marks=pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="no Paddle"))
_HOST = pytest.param("host", marks=pytest.mark.skipif(HAS_GPU, reason="the real GPU runs it"))
_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("no GPU")


def _options(place, monkeypatch):
    if place == "host":
        import host_runtime

        from rollout_kernels.cuda import driver, memory

        monkeypatch.setattr(driver, "describe", lambda ordinal: host_runtime.CHIP)
        monkeypatch.setattr(driver, "DriverRuntime", host_runtime.HostRuntime)
        monkeypatch.setattr(memory, "SLAB_BYTES", 1 << 20)
    return {"device": "cpu"} if place == "paddle" else {"device": "gpu:0"}


@pytest.fixture(params=[_PADDLE, _HOST, _GPU])
def anywhere(request, monkeypatch):
    """Engine options for each place. The stand-in takes about a second a step, so keep such tests short."""
    return _options(request.param, monkeypatch)


@pytest.fixture(params=[_PADDLE, _GPU])
def native(request, monkeypatch):
    return _options(request.param, monkeypatch)


@pytest.fixture(params=[_HOST, _GPU])
def cuda(request, monkeypatch):
    return _options(request.param, monkeypatch)
