"""Three places to run: the paddle backend on the CPU, the cuda backend on a GPU, and that on a host stand-in.

With `--device`, the tests that take a place run on that device alone, through Paddle: the conformance suite.
`-m gpu` runs in many processes, because most of its time goes into compiling kernels.
"""

import gc
import importlib.util
import os
import re
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import gcu_plugin
import pytest
import shared_gpu

SUPPORT = Path(__file__).with_name("support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))  # for scripts
HAS_GPU = shutil.which("nvidia-smi") is not None
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

_PADDLE = pytest.param("paddle", marks=pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="no Paddle"))
_HOST = pytest.param("host", marks=pytest.mark.skipif(HAS_GPU, reason="the real GPU runs it"))
_GPU = pytest.param("gpu", marks=pytest.mark.gpu)
_PLACES = {"anywhere": [_PADDLE, _HOST, _GPU], "native": [_PADDLE, _GPU], "accelerator": []}
_DEFAULT_MAX_MEMORY = 8 << 30  # with `--device`, because a plug-in needs a limit
_MOST_GPU_WORKERS = 12


def pytest_addoption(parser):
    parser.addoption("--device", help="run the conformance suite on this device of Paddle's, such as xpu:4")
    parser.addoption("--gcu-plugin", action="store_true", help="build and load the stand-in for two GCUs")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    if HAS_GPU and config.option.markexpr == "gpu" and config.pluginmanager.hasplugin("xdist"):
        if hasattr(config, "workerinput"):
            config.option.loadgroup = True  # a worker takes this from the command line alone
            shared_gpu.compile_each_kernel_once()
        elif config.option.numprocesses != 0:  # however many were asked for, they must take turns on the GPU
            if not isinstance(config.option.numprocesses, int):
                config.option.numprocesses = min(len(os.sched_getaffinity(0)), _MOST_GPU_WORKERS)
            config.option.dist = "loadgroup"
            shared_gpu.prepare(config)
    return (yield)


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_gpu: fills the GPU or reads its free memory, and so runs alone")
    config.addinivalue_line("markers", "xdist_group: runs in one process with the others of that name")
    if config.getoption("gcu_plugin"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        gcu_plugin.install(folder.name)
    if device := config.getoption("device"):
        if not (match := re.fullmatch(r"(gpu|xpu|gcu):(\d+)", device)):
            raise pytest.UsageError(f"--device must be gpu:N, xpu:N or gcu:N, not {device!r}")
        os.environ[f"FLAGS_selected_{match[1]}s"] = match[2]  # as the launcher does
        # Both make float32 products float32 throughout, as the tolerances assume.
        os.environ.update(NVIDIA_TF32_OVERRIDE="0", XPU_PADDLE_FC_LOCAL_INT16="1")


def pytest_ignore_collect(collection_path, config):
    """The other files may import what a machine with that device does not have."""
    if config.getoption("device") and collection_path.suffix == ".py":
        return not re.search(rf"[(,]\s*({'|'.join(_PLACES)})\s*[,)]", collection_path.read_text()) or None
    return None


def pytest_generate_tests(metafunc):
    device = metafunc.config.getoption("device")
    for name in _PLACES.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, [device] if device else _PLACES[name], indirect=True)


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        places = _PLACES.keys() & item.fixturenames
        return bool(places) if config.getoption("device") else "accelerator" not in places

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("no GPU")


def _turn_on_the_gpu(config, exclusive):
    return (
        shared_gpu.lock("gpu", exclusive)
        if shared_gpu.is_shared() and hasattr(config, "workerinput")
        else nullcontext()
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with _turn_on_the_gpu(item.config, exclusive=bool(item.get_closest_marker("whole_gpu"))):
        return (yield)


def pytest_sessionfinish(session):
    """Engines that are garbage free their memory now, not during another worker's measurement."""
    with _turn_on_the_gpu(session.config, exclusive=False):
        gc.collect()


def _options(place, monkeypatch):
    if ":" in place:
        from rollout.placement import Placement

        open_backend = Placement.open

        def open_limited(self, spec, max_memory, *more):
            return open_backend(self, spec, max_memory or _DEFAULT_MAX_MEMORY, *more)

        monkeypatch.setattr(Placement, "open", open_limited)
        return {"device": place, "backend": "paddle"}
    if place == "host":
        import host_runtime

        from rollout_kernels.cuda.runtime import driver, memory

        monkeypatch.setattr(driver, "describe", lambda ordinal: host_runtime.PROPERTIES)
        monkeypatch.setattr(driver, "DriverRuntime", host_runtime.HostRuntime)
        monkeypatch.setattr(memory, "SLAB_BYTES", 1 << 20)
    return {"device": "cpu"} if place == "paddle" else {"device": "gpu:0"}


@pytest.fixture
def anywhere(request, monkeypatch):
    """Engine options for each place. The stand-in takes about a second a step, so keep such tests short."""
    return _options(request.param, monkeypatch)


@pytest.fixture
def native(request, monkeypatch):
    return _options(request.param, monkeypatch)


@pytest.fixture
def accelerator(request, monkeypatch):
    """For tests that run only with `--device`."""
    return _options(request.param, monkeypatch)


@pytest.fixture(params=[_HOST, _GPU])
def cuda(request, monkeypatch):
    return _options(request.param, monkeypatch)


@pytest.fixture
def fp8(cuda, monkeypatch):
    import host_runtime

    monkeypatch.setattr(
        host_runtime,
        "PROPERTIES",
        host_runtime.PROPERTIES._replace(capability=89, multiprocessors=8, has_blockwise_blas=True),
    )
    return cuda | {"quantization": "fp8", "dtype": "float16", "seed": 0}
