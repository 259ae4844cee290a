"""Wrapped and sharded trainers as sources, in two real processes on gloo. The checks are in sharded_worker.py."""

import json
import os
import subprocess
import sys

import pytest
from conftest import SUPPORT
from layouts import paddle_layout
from ranks_launch import _environment, free_port
from safetensors.numpy import save_file
from tiny import FAMILIES, tiny_model

pytest.importorskip("paddle")


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_wrapped_and_sharded_trainers(framework, tmp_path):
    changes = {"vocab_size": 210} if framework == "paddle" else {}  # Fleet's layers split evenly
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["llama"] | changes))
    state = paddle_layout(tiny_model("llama", **changes), "llama", "gate_up_fused_proj", head_transposed=True)
    save_file(state, tmp_path / "paddle.safetensors")

    command, port = [sys.executable, SUPPORT / "sharded_worker.py", framework, tmp_path], free_port()
    logs, processes = [tmp_path / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, path in enumerate(logs):
            with open(path, "w") as log:
                environment = os.environ | _environment(framework, rank, 2, port)
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for process in processes:
            process.wait(240)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        print(*(path.read_text()[-3000:] for path in logs), sep="\n")
    assert all((tmp_path / f"{rank}.done").exists() for rank in range(2))
