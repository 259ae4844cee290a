"""Which of NVIDIA's libraries the real bindings load, among stand-ins that only know their versions."""

import ctypes.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollout_kernels

pytestmark = pytest.mark.skipif(bool(ctypes.util.find_library("cublas")), reason="the system's cuBLAS would be found")

DRIVER = """
#include <string.h>
static int succeed() { return 0; }
extern "C" int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
extern "C" int cuGetProcAddress_v2(const char *name, void **function, int since, unsigned long long, int *) {
    *function = since > VERSION ? 0 : strcmp(name, "cuDriverGetVersion") ? (void *)succeed : (void *)cuDriverGetVersion;
    return !*function;
}
"""
WHEELS = {12: "nvidia/cublas/lib", 13: "nvidia/cu13/lib"}
BUILD_AN_ENGINE = """
from rollout import RolloutEngine
from rollout_kernels.cuda.runtime import blas, driver

driver.describe = lambda ordinal: sys.exit(print(blas.multiplies_in_blocks(80), blas.lt.get_version()))
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}
RolloutEngine({"model_type": "llama", **sizes}, device="gpu:0")
"""


def build(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c++", "-", "-x", "none"]
    subprocess.run([*command, *flags], input=source, text=True, check=True)


def run(folder, code, driver, wheels=()):
    """In a process that has only those wheels of cuBLAS. Returns its last line."""
    build(folder / "libcuda.so.1", DRIVER, f"-DVERSION={driver}000")
    for major in wheels:
        light = folder / WHEELS[major] / f"libcublasLt.so.{major}"
        build(light, f'extern "C" unsigned long cublasLtGetVersion() {{ return {major}0000; }}')
        build(light.with_name(f"libcublas.so.{major}"), "", "-Wl,--no-as-needed,-rpath,$ORIGIN", light)
    setup = f"import site, sys; site.getsitepackages = lambda: [{str(folder)!r}]; sys.path.insert(0, {str(folder)!r})\n"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "CONDA_"))}
    environment["LD_LIBRARY_PATH"] = str(folder)
    done = subprocess.run([sys.executable, "-c", setup + code], env=environment, capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).splitlines()[-1]


@pytest.mark.parametrize(("driver", "wheels", "chosen"), [(12, [12, 13], 12), (13, [12], 12), (13, [13], 13)])
def test_the_cublas_is_one_that_the_driver_can_run(tmp_path, driver, wheels, chosen):
    assert run(tmp_path, BUILD_AN_ENGINE, driver, wheels) == f"False {chosen}0000"


@pytest.mark.parametrize(
    ("driver", "wheels", "advice"),
    [(12, [], "nvidia-cublas-cu12$"), (13, [], "nvidia-cublas$"), (12, [13], "cuBLAS 13, .* nvidia-cublas-cu12")],
)
def test_without_such_a_cublas_the_error_says_what_to_install(tmp_path, driver, wheels, advice):
    assert re.search(f"RolloutError: .*{advice}", run(tmp_path, BUILD_AN_ENGINE, driver, wheels))


def test_every_call_into_the_driver_exists_in_cuda_12_0(tmp_path):
    source = "".join(file.read_text() for file in Path(rollout_kernels.__file__).parent.glob("cuda/**/*.py"))
    names = {name.replace("Instantiate", "InstantiateWithFlags") for name in re.findall(r"\bcu\.(cu[A-Z]\w+)", source)}
    code = f"""
from cuda.bindings._internal import driver
found = {{re.sub(r"^__|_v\\d$", "", name) for name, address in driver._inspect_function_pointers().items() if address}}
print(sorted({names} - found))
"""
    assert len(names) > 30 and run(tmp_path, "import re" + code, driver=12) == "[]"
