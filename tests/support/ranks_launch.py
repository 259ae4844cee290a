"""Starts real processes on loopback, which run the scenarios of ranks_worker.py."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from layouts import arrays
from safetensors.numpy import save_file
from tiny import tiny_model

# A family and changes to its config. Four ranks are more than "dense", "moe" and "shared" have KV heads.
MODELS = {
    "dense": ("yarn", {"hidden_size": 56, "num_attention_heads": 4, "num_key_value_heads": 2}),
    "moe": ("qwen3_moe", {}),
    "shared": ("ernie4_5_moe", {}),
    "scaled": ("granitemoe", {}),
    "latent": ("deepseek_v3", {}),
}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"}
ONE_CARD = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(folder, framework, size, scenarios, *, options, config=None, exchange=None, patience=3, limit=300):
    """Returns, by scenario, what went wrong on each rank; an empty string if nothing did.

    `options` go to every engine and `config` into every model's. `exchange` is what `stats()` must name, if that
    matters. `patience` is the engines' timeout where a rank is meant to miss it. The processes get `limit` seconds.
    """
    configs = {}
    for name, (family, changes) in MODELS.items():
        for seed in range(2):
            model = tiny_model(family, seed, **changes | (config or {}))
            save_file(arrays(model), folder / f"{name}-{seed}.safetensors")
        configs[name] = json.loads(model.config.to_json_string(use_diff=False))
    plan = {"framework": framework, "scenarios": scenarios, "options": options, "configs": configs}
    (folder / "plan.json").write_text(json.dumps(plan | {"exchange": exchange, "patience": patience}))

    command, port, processes = [sys.executable, Path(__file__).with_name("ranks_worker.py"), folder], free_port(), []
    try:
        for rank in range(size):
            with open(folder / f"{rank}.log", "w") as log:
                environment = os.environ | _environment(framework, rank, size, port)
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        deadline = time.monotonic() + limit
        # The last rank is the one that some scenarios leave hanging.
        while any(process.poll() is None for process in processes[:-1]) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return {name: "".join(_outcome(folder, name, rank) for rank in range(size)) for name in scenarios}


def _environment(framework, rank, size, port):
    common = LOOPBACK | ONE_CARD | {"NCCL_HOSTID": f"rank{rank}", "OMP_NUM_THREADS": "1"}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    if framework == "torch":
        return common | {"RANK": str(rank), "WORLD_SIZE": str(size)}
    endpoints = [f"127.0.0.1:{port + other}" for other in range(size)]
    return common | {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }


def _outcome(folder, scenario, rank):
    path = folder / f"{scenario}.{rank}"
    text = path.read_text() if path.exists() else "did not finish\n" + (folder / f"{rank}.log").read_text()[-2000:]
    return text and f"rank {rank}: {text}\n"
