"""Run by `make test-wheel`, outside the checkout, in an environment that has only the wheel and its dependencies."""

import importlib
import pkgutil
import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np

import rollout

CHECKOUT = Path(__file__).parents[2]
PACKAGES = {
    "rollout": "rollout",
    "rollout_kernels": "kernels/rollout_kernels",
    "rollout_examples": "examples",
    "rollout_trainers": "trainers_integration",
}

assert Path(rollout.__file__).is_relative_to(sys.prefix), rollout.__file__

wanted = {f"{package}/py.typed" for package in PACKAGES.keys() - {"rollout_examples"}}
wanted |= {
    f"{package}/{file.relative_to(CHECKOUT / folder)}"
    for package, folder in PACKAGES.items()
    for file in (CHECKOUT / folder).rglob("*.py")
}
missing = wanted - {str(file) for file in files("rollout")}
assert not missing, f"setup.cfg leaves these out of the wheel: {sorted(missing)}"

for module in pkgutil.walk_packages(rollout.__path__, "rollout."):  # some are imported only when they are needed
    importlib.import_module(module.name)

engine = rollout.RolloutEngine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
(sample,) = engine.generate(["The capital of France is"], rollout.SamplingParams(temperature=0, max_tokens=2))
assert "Paris" in sample.text and np.isfinite(sample.logprobs).all(), sample
print(f"The wheel generates: {sample.text!r}")
