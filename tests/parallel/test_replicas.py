"""Engines of one rank each, with one seed, draw different random numbers however their processes were started."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hashing_backend import ready
from ranks_launch import LOOPBACK, free_port

from rollout import SamplingParams
from rollout.placement import RANK_VARIABLES


def draws(engine):
    """With the engine's seed, with the call's, and in a later turn."""
    samples = engine.generate([[5], [5]], [SamplingParams(max_tokens=8, seed=seed) for seed in (None, 1)])
    return [sample.token_ids[-8:] for sample in (*samples, *engine.generate([each.extend([6]) for each in samples]))]


def assert_all_differ(by_rank):
    everything = [tuple(ids) for found in by_rank for ids in found]
    assert len(set(everything)) == len(everything)


@pytest.mark.parametrize("variable", RANK_VARIABLES)
def test_a_launchers_ranks_differ(variable, monkeypatch):
    by_rank = []
    for rank in range(2):
        monkeypatch.setenv(variable, str(rank))
        by_rank.append(draws(ready(monkeypatch)))
    assert_all_differ(by_rank)


@pytest.mark.parametrize(("framework", "inherited"), [("torch", {}), ("torch", {"RANK": "1"}), ("paddle", {})], ids=str)
def test_spawned_ranks_differ(framework, inherited, tmp_path):
    """`RANK` may be that of the node, whose process spawns one for each device."""
    pytest.importorskip(framework)
    command, environment = [sys.executable, __file__, framework, tmp_path], os.environ | LOOPBACK | inherited
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    ranks = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(2)]
    for engine in ("early", "late"):
        assert_all_differ(rank[engine] for rank in ranks)
    assert all(rank["early"] == rank["late"] for rank in ranks)


def work(rank, framework, folder, port):
    """One engine is built before the process group starts, and one is used after it has ended."""
    early = ready(pytest.MonkeyPatch())
    if framework == "torch":
        import torch.distributed as dist

        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    else:
        import paddle.distributed as dist

        endpoints = [f"127.0.0.1:{port + other}" for other in range(2)]
        os.environ.update(PADDLE_TRAINER_ID=str(rank), PADDLE_TRAINERS_NUM="2", PADDLE_DISTRI_BACKEND="gloo")
        os.environ.update(PADDLE_MASTER=endpoints[0], PADDLE_CURRENT_ENDPOINT=endpoints[rank])
        os.environ.update(PADDLE_TRAINER_ENDPOINTS=",".join(endpoints))
        dist.init_parallel_env()
    found, late = draws(early), ready(pytest.MonkeyPatch())
    dist.barrier()
    dist.destroy_process_group()
    Path(folder, str(rank)).write_text(json.dumps({"early": found, "late": draws(late)}))


if __name__ == "__main__":
    import torch.multiprocessing

    torch.multiprocessing.spawn(work, (*sys.argv[1:], free_port()), nprocs=2)
