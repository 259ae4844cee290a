"""Imports point one way: examples, trainers' adapters, the engine, the kernels."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import FAMILIES

ROOT = Path(__file__).parents[1]
ENGINE_AND_ABOVE = {"rollout", "rollout_trainers", "rollout_examples"}
CUDA = {"rollout_kernels.cuda", "cuda", "nccl", "nvmath", "triton"}
PADDLE = {"rollout_kernels.paddle", "paddle"}
TRAINERS = {"paddlenlp", "paddleformers", "peft", "torch", "transformers", "trl"}
FORBIDDEN = {
    "trainers_integration/*.py": {"rollout_examples", "rollout_kernels.paddle"} | CUDA,
    "rollout/**/*.py": {"rollout_trainers", "rollout_examples"} | CUDA | PADDLE | TRAINERS,
    "kernels/rollout_kernels/interface/*.py": ENGINE_AND_ABOVE | CUDA | PADDLE | TRAINERS,
    "kernels/rollout_kernels/cuda/**/*.py": ENGINE_AND_ABOVE | PADDLE | TRAINERS,
    "kernels/rollout_kernels/paddle/**/*.py": ENGINE_AND_ABOVE | CUDA | TRAINERS,
    "kernels/rollout_kernels/frameworks/**/*.py": ENGINE_AND_ABOVE | CUDA | {"rollout_kernels.paddle"},
}


def imported_names(file):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("pattern", FORBIDDEN)
def test_a_layer_imports_nothing_from_above_or_beside_it(pattern):
    imports = [(file, name) for file in ROOT.glob(pattern) for name in imported_names(file)]
    prefixes = tuple(f"{package}." for package in FORBIDDEN[pattern])
    assert imports
    assert [(file, name) for file, name in imports if f"{name}.".startswith(prefixes)] == []


def test_there_is_no_circle_of_imports():
    """Not even of those that are only for annotations, or inside functions."""
    files = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for folder, package in ((ROOT, "rollout"), (ROOT / "kernels", "rollout_kernels"))
        for file in (folder / package).rglob("*.py")
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imported_names(file)}
        for module, file in files.items()
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_importing_rollout_loads_no_framework_and_nothing_slow():
    loaded = set(run("import sys, rollout; print(*sys.modules)").stdout.split())
    assert "rollout.engine" in loaded
    assert not loaded & (CUDA | PADDLE | TRAINERS | {"huggingface_hub", "ml_dtypes", "tokenizers", "tqdm"})


@pytest.mark.parametrize(("missing", "device", "extra"), [("paddle", "cpu", "paddle"), ("triton", "gpu:0", "cuda")])
def test_a_missing_backend_names_its_extra(missing, device, extra):
    build = f"rollout.RolloutEngine({FAMILIES['llama']}, device={device!r})"
    error = run(f"import sys, rollout; sys.modules[{missing!r}] = None; {build}").stderr.splitlines()[-1]
    assert error.startswith("rollout.errors.RolloutError") and missing in error and f"rollout[{extra}]" in error
