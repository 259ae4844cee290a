import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from ranks_launch import LOOPBACK, free_port
from tiny import FAMILIES

from rollout_examples import benchmark, grpo_experts, grpo_torch


def test_a_pytorch_policy_learns():
    rewards = grpo_torch.train(steps=30)
    assert np.mean(rewards[:3]) < 0.2
    assert np.mean(rewards[-3:]) > 0.4


def test_an_expert_parallel_policy_learns_under_its_launcher():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", grpo_experts.__file__, "--steps=20"]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    rewards, gaps = np.array(re.findall(r"reward (\S+)  logprob gap (\S+)", run.stdout), float).T
    assert np.mean(rewards[:3]) < 0.2
    assert np.mean(rewards[-3:]) > 0.35
    assert gaps.max() < 1e-3


@pytest.mark.parametrize(("max_tokens", "total"), [([[3, 4], [5, 6]], 18), (5, 20)])
def test_the_benchmark_runs_a_workload_file(tmp_path, capsys, max_tokens, total):
    workload = {"name": "tiny", "config": FAMILIES["qwen3"], "prompts": [[5, 6], [7]], "n": 2}
    workload |= {"max_tokens": max_tokens, "temperature": 1.0, "top_p": 0.9}
    (tmp_path / "tiny.json").write_text(json.dumps(workload))
    benchmark.main([str(tmp_path / "tiny.json"), "--json", str(tmp_path / "out.json")])
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert (row["workload"], row["tokens"]) == ("tiny", total)
    assert capsys.readouterr().out.splitlines()[0].split() == list(row)


@pytest.mark.parametrize("prompts", [[], [5, 6], None])
def test_the_benchmark_refuses_a_workload_without_a_list_of_prompts(tmp_path, capsys, prompts):
    workload = {"name": "tiny", "config": FAMILIES["qwen3"], "prompts": prompts, "n": 1, "max_tokens": [[1]]}
    (tmp_path / "tiny.json").write_text(json.dumps(workload | {"temperature": 1.0, "top_p": 1.0}))
    with pytest.raises(SystemExit):
        benchmark.main([str(tmp_path / "tiny.json")])
    assert "nor a workload file" in capsys.readouterr().err


def test_the_benchmark_names_a_workload_that_it_cannot_read(capsys):
    with pytest.raises(SystemExit):
        benchmark.main(["maths"])
    assert "maths is neither" in capsys.readouterr().err


def test_the_benchmark_extends_each_sample_by_its_replies_and_gives_the_floor(tmp_path):
    workload = {"name": "tools", "config": FAMILIES["llama"], "prompts": [[5, 6, 7]], "n": 2, "max_tokens": [[2, 3]]}
    workload |= {"temperature": 1, "top_p": 1, "final_norm": 0.25, "replies": [[[[8] * 4, [9]], [[8]]]]}
    (tmp_path / "tools.json").write_text(json.dumps(workload))
    benchmark.main([str(tmp_path / "tools.json"), "--json", str(tmp_path / "out.json"), "--device", "cpu"])
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert row["tokens"] == 3 * 2 + 2 * 3
    layers, head = 2 * 72 * (2 * 72 + 2 * 24 + 3 * 100), 72 * 211
    cached = 5 * 3 + (1 + 6 + 7 + 9 + 10) + (1 + 2 + 4 + 5 + 6)  # in the five steps after the first
    prefill = (2 * layers * 3 + 2 * 2 * 72 * 3**2) / 7.5e14
    assert row["h100_floor_s"] == pytest.approx(
        prefill + 2 * (5 * (layers + head) + cached * 2 * 48) / 3e12, rel=1e-9, abs=0
    )
