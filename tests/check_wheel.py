"""Run by `make test-wheel`, outside the checkout, in an environment that has only the wheel and its dependencies."""

import sys
from importlib.metadata import files
from pathlib import Path

import numpy as np

import rollout

CHECKOUT = Path(__file__).parents[1]
PACKAGES = {
    "rollout": "rollout",
    "rollout_kernels": "kernels/rollout_kernels",
    "rollout_examples": "examples",
    "rollout_trainers": "trainers_integration",
}

assert Path(rollout.__file__).is_relative_to(sys.prefix), rollout.__file__
assert not {"paddle", "torch", "triton"} & set(sys.modules), "importing rollout must import no framework"

wanted = {
    f"{package}/{file.relative_to(CHECKOUT / folder)}"
    for package, folder in PACKAGES.items()
    for pattern in ("*.py", "py.typed")
    for file in (CHECKOUT / folder).rglob(pattern)
}
missing = wanted - {str(file) for file in files("rollout")}
assert not missing, f"setup.cfg leaves these out of the wheel: {sorted(missing)}"

engine = rollout.RolloutEngine.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
(sample,) = engine.generate(["The capital of France is"], rollout.SamplingParams(temperature=0, max_tokens=2))
assert "Paris" in sample.text and np.isfinite(sample.logprobs).all(), sample
print(f"The wheel generates: {sample.text!r}")
