import json

import numpy as np
import pytest
from tiny import FAMILIES

from rollout_examples import benchmark, grpo_torch


def test_a_pytorch_policy_learns():
    rewards = grpo_torch.train(steps=30)
    assert np.mean(rewards[:3]) < 0.2
    assert np.mean(rewards[-3:]) > 0.4


def test_the_benchmark_runs_a_workload_file(tmp_path, capsys):
    workload = {"name": "tiny", "config": FAMILIES["qwen3"], "prompts": [[5, 6], [7]], "n": 2}
    workload |= {"max_tokens": [[3, 4], [5, 6]], "temperature": 1.0, "top_p": 0.9}
    (tmp_path / "tiny.json").write_text(json.dumps(workload))
    benchmark.main([str(tmp_path / "tiny.json"), "--json", str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert (row["workload"], row["tokens"]) == ("tiny", 18)
    assert capsys.readouterr().out.splitlines()[0].split() == list(row)


def test_the_benchmark_names_a_workload_that_it_cannot_read(capsys):
    with pytest.raises(SystemExit):
        benchmark.main(["maths"])
    assert "maths is neither" in capsys.readouterr().err
