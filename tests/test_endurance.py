"""What must stay flat over a long run."""

import gc
import runpy
from pathlib import Path

import pytest
from tiny import tiny_model

from rollout import RolloutEngine, SamplingParams


def test_a_short_run_stays_flat_and_on_policy(capsys):
    pytest.importorskip("paddle")
    endurance = runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "endurance.py"))
    endurance["run"](30, "cpu")
    assert '"phase": 30' in capsys.readouterr().out


def test_phases_leave_no_python_objects_behind(native):
    def objects_after(phases):
        for _ in range(phases):
            with engine.generating(model):
                engine.generate([[5, 6, 7], [8]], SamplingParams(n=2, max_tokens=4, top_p=0.9, seed=0))
        gc.collect()
        return len(gc.get_objects())

    model = tiny_model("qwen3_moe")
    engine = RolloutEngine(model, **native)
    warm = objects_after(3)
    assert objects_after(20) - warm < 20
