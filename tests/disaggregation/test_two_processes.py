"""Prefill and decode in two processes, on both backends. Between two stand-ins NCCL is a fake."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from checks import assert_on_policy, random_prompts, tokens
from conftest import HAS_GPU, SUPPORT
from layouts import arrays
from ranks_launch import LOOPBACK, ONE_CARD, free_port
from safetensors.numpy import save_file
from tiny import tiny_model

from rollout import PeerError, RolloutEngine, RolloutError, SamplingParams, WeightsError, send_weights

TIMEOUT = 120


class Pair:
    def __init__(self, folder, options, family):
        self.model, self.address = tiny_model(family), f"tcp://127.0.0.1:{free_port()}"
        backend = options.get("backend") or ("paddle" if options["device"] == "cpu" else "cuda")
        self.options = options | {"backend": backend, "dtype": "float32", "timeout": TIMEOUT, "max_memory": 2 << 30}
        self.folder, self.processes, self.stand_in = folder, [], backend == "cuda" and not HAS_GPU
        self.model.config.save_pretrained(folder)
        save_file(arrays(self.model), folder / "model.safetensors")

    def start(self, side):
        plan = {"side": side, "folder": str(self.folder), "address": self.address, "options": self.options}
        command = [
            sys.executable,
            SUPPORT / "disaggregation_worker.py",
            json.dumps(plan | {"stand_in": self.stand_in}),
        ]
        self.processes.append(subprocess.Popen(command, env=os.environ | {"NCCL_HOSTID": side}))
        return self.processes[-1]

    def decoder(self):
        return RolloutEngine.from_pretrained(self.folder, prefill=self.address, seed=0, **self.options)


@pytest.fixture
def pair(anywhere, tmp_path_factory, monkeypatch, request):
    pair = Pair(tmp_path_factory.mktemp("pair"), anywhere, getattr(request, "param", "llama"))
    for name, value in (LOOPBACK | ONE_CARD).items():
        monkeypatch.setenv(name, value)
    if pair.stand_in:
        import fake_pages

        fake_pages.install(pair.folder, monkeypatch.setattr)
    yield pair
    for process in pair.processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("pair", ["deepseek_v3"], indirect=True)
def test_pages_cross_in_phase_after_phase_and_only_under_equal_weights(pair):
    server, engine, new = pair.start("prefill"), pair.decoder(), tiny_model("deepseek_v3", seed=1)
    first, second = random_prompts([19, 3])
    samples = engine.generate([first, first[:17] + second], SamplingParams(max_tokens=1, return_routing=True))
    assert_on_policy(pair.model, samples)
    assert min(sample.routed_experts.min() for sample in samples) >= 0
    assert (engine.stats()["remote_prefill_tokens"], engine.stats()["prefill_tokens"]) == (18 + 3, 0)
    engine.sleep()
    engine.update_weights(new)
    with pytest.raises(WeightsError, match="differ in their weights"):
        engine.generate([second])
    send_weights(new, pair.address, timeout=TIMEOUT)
    assert_on_policy(new, engine.generate([second], SamplingParams(n=2, max_tokens=2)))
    engine.close()
    server.terminate()
    assert server.wait(TIMEOUT) == 0


def test_half_precision_pages_arrive_bit_for_bit_and_fit_no_other_dtype(pair, monkeypatch):
    if pair.options["device"] == "cpu" or pair.stand_in:
        pytest.skip("bfloat16 needs an accelerator")
    other = pair.decoder()
    pair.options["dtype"] = "bfloat16"
    pair.start("prefill")
    with pytest.raises(WeightsError, match="differ in their dtype"):
        other.generate([[5, 6]])
    monkeypatch.setattr("rollout.scheduling.batch_builder.MOST_BUDGETS", 0)  # so both prefill in a step of its own
    engines = pair.decoder(), RolloutEngine.from_pretrained(pair.folder, seed=0, **pair.options)
    remote, alone = (engine.generate(random_prompts([40, 7]), SamplingParams(n=2, max_tokens=8)) for engine in engines)
    assert [sample.logprobs.tolist() for sample in remote] == [sample.logprobs.tolist() for sample in alone]
    for engine in (other, *engines):
        engine.close()


def test_killing_the_prefill_side_mid_transfer_loses_no_sample(pair):
    server, engine = pair.start("prefill"), pair.decoder()
    short, long = random_prompts([4, 20])
    with engine.session() as session:
        session.submit([short], SamplingParams(n=2, max_tokens=[1, 5 if pair.stand_in else 200], ignore_eos=True))
        finished = next(iter(session))
        (pair.folder / "kill-prefill").touch()
        session.submit([long], SamplingParams(max_tokens=1))
        start, delivered = time.monotonic(), [finished]
        with pytest.raises(PeerError, match=r"is gone|no pages can come"):
            delivered.extend(session)
        assert time.monotonic() - start < TIMEOUT / 2
        assert server.wait(TIMEOUT) == -signal.SIGKILL
        delivered += session.abort()
    assert sorted(len(ids) > 0 for ids in tokens(delivered)) == [False, True, True]
    (pair.folder / "kill-prefill").unlink()
    pair.start("prefill")
    samples = engine.generate(delivered)
    assert all(sample.finished for sample in samples)
    assert_on_policy(pair.model, samples)
    engine.close()


def test_killing_the_decode_side_mid_transfer_leaves_the_server_serving(pair):
    (pair.folder / "kill-decode").touch()
    pair.start("prefill")
    assert pair.start("decode").wait(TIMEOUT) == -signal.SIGKILL
    engine = pair.decoder()
    assert_on_policy(pair.model, engine.generate([[5] * 20], SamplingParams(max_tokens=1)))  # the same prompt
    engine.close()


def test_the_fingerprint_counts_every_byte_in_its_place_and_no_other(cuda, monkeypatch):
    from rollout_kernels.cuda import fingerprint
    from rollout_kernels.cuda.runtime import Pointer, driver
    from rollout_kernels.cuda.runtime.memory import DeviceMemory

    monkeypatch.setattr(fingerprint, "PIECE_BYTES", 1 << 16)
    runtime = driver.DriverRuntime(0, driver.describe(0))
    memory, size = DeviceMemory(runtime, 0, None), (1 << 16) + (1 << 15) + 7
    data = np.random.default_rng(0).integers(0, 256, size + 9, np.uint8)

    def hashed(change):
        change(changed := data.copy())
        runtime.upload(arena.address, changed)
        return fingerprint.fingerprint(runtime, memory, tables, [(Pointer(arena.address, "int8"), size)])

    def flip(*places):
        return lambda values: np.bitwise_xor.at(values, list(places), 128)

    def swap(distance, length=4):
        def change(values):
            values[:length], values[distance : distance + length] = data[distance : distance + length], data[:length]

        return change

    with runtime.active():
        arena, tables = memory.arena(), memory.arena()
        memory.require(arena, len(data), "the test")
        changes = [flip(0), flip(size - 1), flip(3, 3 + (1 << 14)), swap(4), swap(1 << 14), swap(1 << 16, 1 << 15)]
        hashes = [hashed(change) for change in (flip(size), flip(size + 8), *changes)]
    memory.close()
    assert hashes[0] == hashes[1]
    assert len(set(hashes[1:])) == 1 + len(changes)


def test_a_transport_that_cannot_load_raises(cuda, monkeypatch):
    from nccl.bindings import nccl

    def missing():
        raise RuntimeError("no libnccl.so.2")

    monkeypatch.setattr(nccl, "get_version", missing)
    model, address = tiny_model("llama"), f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(RolloutError, match=r"cannot move pages.*libnccl"):
        RolloutEngine(model, prefill=address, **cuda)
    with pytest.raises(RolloutError, match=r"cannot move pages.*libnccl"):
        RolloutEngine(model, **cuda).serve_prefill(address)


COMPILE = """
import host_runtime
from rollout_kernels.cuda.runtime.compiler import compile_launches
from rollout_kernels.cuda.kernels.kv_transfer import hash_pieces, move_pages
from rollout_kernels.cuda.runtime import Pointer, launch

words, longs = Pointer(0, "int32"), Pointer(0, "int64")
launches = [launch(move_pages, (1, 1), *[words] * 3, PAGE_WORDS=4608, PACK=pack, BLOCK=2048) for pack in (True, False)]
for capability in (80, 90):
    GPU = host_runtime.PROPERTIES._replace(capability=capability)
    for step in [*launches, launch(hash_pieces, (1,), longs, longs, BLOCK=4096, warps=8)]:
        assert "ld.global.v4" in compile_launches([step], GPU)[0].asm["ptx"]
"""


def test_the_kernels_compile_and_read_16_bytes_at_a_time():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
