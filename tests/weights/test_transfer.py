"""Weights sent over ZeroMQ, from a thread or from a process that dies."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zmq
from adapters import adapted
from checks import assert_serves
from fp8_models import RAGGED, fp8_state
from layouts import arrays, paddle_layout
from ranks_launch import free_port
from safetensors.numpy import save_file
from tiny import tiny_model

from rollout import PeerError, RolloutEngine, RolloutError, WeightsError, receive_weights, send_weights
from rollout.parallel import transport

OLD, NEW = tiny_model("llama", seed=1), tiny_model("llama")
NORM = "model.norm.weight"


@pytest.fixture
def engine(native):
    engine = RolloutEngine(OLD, **native)
    engine.update_weights(OLD)
    return engine


@pytest.fixture
def address():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def background():
    with ThreadPoolExecutor(2) as pool:
        yield pool.submit


def test_every_kind_of_source_arrives_in_turn(engine, address, background, tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "MESSAGE_BYTES", 5001)  # the receiver's socket drops much larger ones
    save_file(arrays(OLD) | {"v_head.steps": np.arange(3)}, tmp_path / "model.safetensors")
    lora, rounded = adapted(), tiny_model("llama")
    halves = {name: tensor.bfloat16() for name, tensor in rounded.state_dict().items()}
    rounded.load_state_dict(halves)
    sources = [(NEW, NEW), (tmp_path, OLD), (lora, lora), (OLD.named_parameters(), OLD)]
    sources += [(halves, rounded), (paddle_layout(NEW, head_transposed=True), NEW)]
    sent = background(lambda: [send_weights(source, address, timeout=30) for source, _ in sources])
    receiver = receive_weights(address, timeout=30)
    for _, model in sources:
        engine.update_weights(receiver, ignore=["v_head.*"])
        assert_serves(engine, model)
    sent.result()


def test_an_fp8_source_arrives_as_the_values_that_it_stands_for(engine, address, background):
    model = tiny_model("llama")
    sent = background(send_weights, fp8_state(model), address, timeout=30)
    engine.update_weights(receive_weights(address, timeout=30))
    sent.result()
    assert_serves(engine, model)


def test_sent_and_local_fp8_weights_have_one_fingerprint_which_counts_scales(fp8, address, background):
    model = tiny_model("qwen3_moe", **RAGGED, num_experts=3, moe_intermediate_size=136, mlp_only_layers=[])
    state, engine, name = fp8_state(model), RolloutEngine(model, **fp8), "model.layers.0.self_attn.o_proj.weight"

    def fingerprint(source):
        engine.update_weights(source)
        return engine._backend.fingerprint()

    local, runner = fingerprint(state), engine._backend._runner
    with runner.runtime.active():  # other garbage, wherever an update writes nothing
        runner.runtime.upload(runner.weights.arena.address, np.full(runner.weights.size, 3, np.uint8))
    sent = background(send_weights, state, address, timeout=60)
    assert fingerprint(receive_weights(address, timeout=60)) == local
    sent.result()
    assert fingerprint(state | {f"{name}_scale_inv": 2 * state[f"{name}_scale_inv"]}) != local


def test_a_square_matrix_keeps_its_frameworks_layout_and_senders_take_turns(engine, tmp_path, background):
    address, model = f"ipc://{tmp_path}/s", tiny_model("llama", seed=1)
    names = [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(2)]
    changes = [{name: NEW.state_dict()[name]} for name in names]
    senders = [background(send_weights, change, address, timeout=30) for change in changes]
    for change in changes:
        engine.update_weights(receive_weights(address, timeout=30), partial=True)
        model.load_state_dict(change, strict=False)
    assert [sender.result() for sender in senders] == [None, None]
    assert_serves(engine, model)


def test_a_wrong_source_raises_on_both_sides_and_the_old_version_serves(engine, address, background):
    sent = background(send_weights, NEW.state_dict() | {NORM: torch.ones(3)}, address, timeout=30)
    for side in (lambda: engine.update_weights(receive_weights(address, timeout=30)), sent.result):
        with pytest.raises(WeightsError, match=f"{NORM} has shape"):
            side()
    assert_serves(engine, OLD)


DYING = f"""
import os, sys, numpy, rollout
def stream():
    yield "{NORM}", numpy.zeros(72, "float32")
    os._exit(1)
rollout.send_weights(stream(), sys.argv[1], timeout=30)
"""


def test_a_sender_that_dies_midway_leaves_no_half_new_model(engine, address, background):
    with subprocess.Popen([sys.executable, "-c", DYING, address]), pytest.raises(PeerError, match="is gone"):
        engine.update_weights(receive_weights(address, timeout=30), partial=True)
    with pytest.raises(WeightsError, match="no weights"):
        engine.generate([[5]])
    sent = background(send_weights, NEW, address, timeout=30)
    engine.update_weights(receive_weights(address, timeout=30))
    sent.result()
    assert_serves(engine, NEW)


def test_either_side_alone_runs_out_of_time(engine, address):
    with pytest.raises(PeerError, match=r"receiver .* did not answer"):
        send_weights(NEW, address, timeout=0.1)
    with pytest.raises(PeerError, match=r"sender .* did not answer"):
        engine.update_weights(receive_weights(address, timeout=0.1))
    assert_serves(engine, OLD)


HELLO = {"format": 1, "outline": None, "model": None}


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([b"\x80\x04N."], "not JSON"),
        ([HELLO | {"format": 2}], r"Invalid enum value 2 - at `\$.format`"),
        ([HELLO, {"parts": [[NORM, [72.0], "float32", None]]}], r"Expected `int`, got `float` - at `\$.parts"),
        ([HELLO, {"parts": [[NORM, [-72], "float32", None]]}], r">= 0 - at `\$.parts"),
        ([HELLO | {"outline": [[NORM, [72], "float32", "jax"]]}], r"'jax' - at `\$.outline"),
        ([HELLO, {"parts": [[NORM, [72], "float32", None]] * 3}], "not a tensor's header"),
        ([HELLO, {"parts": [[NORM, [1 << 50], "float32", None]]}], "has shape"),
        ([HELLO, {"parts": [[NORM, [72], "object", None]]}], "has dtype"),
        ([HELLO, {"parts": [[NORM, [72], "float32", None]]}, 7], "1 bytes where 288"),
    ],
)
def test_malformed_messages_are_refused(engine, address, background, messages, complaint):
    def send():
        with transport.Client(transport.Endpoint(address, 30, None, None), "the receiver") as client:
            client.connect(transport.WEIGHTS)
            for message in messages:
                client.request(memoryview(message if isinstance(message, bytes) else json.dumps(message).encode()))

    sent = background(send)
    for side in (lambda: engine.update_weights(receive_weights(address, timeout=30), partial=True), sent.result):
        with pytest.raises(RolloutError, match=complaint):
            side()
    assert_serves(engine, OLD)


def test_only_the_holder_of_the_right_key_gets_in(engine, address, background):
    (receiver, receiver_secret), (sender, sender_secret), (_, other_secret) = (zmq.curve_keypair() for _ in range(3))

    def send_all():
        for keys in ({}, {"secret_key": other_secret, "peer_key": receiver}):
            with pytest.raises(PeerError, match="did not answer"):
                send_weights(OLD, address, timeout=0.5, **keys)
        send_weights(NEW, address, timeout=30, secret_key=sender_secret, peer_key=receiver.decode())

    sent = background(send_all)
    engine.update_weights(receive_weights(address, timeout=30, secret_key=receiver_secret, peer_key=sender))
    sent.result()
    assert_serves(engine, NEW)


@pytest.mark.parametrize(
    ("host", "options", "complaint"),
    [
        ("*", {}, "needs CURVE keys"),
        ("0.0.0.0", {}, "needs CURVE keys"),
        ("127.0.0.1", {"peer_key": "0" * 40}, "both be keys"),
        ("127.0.0.1", {"timeout": -1}, "timeout"),
    ],
)
def test_bad_options_are_refused_before_any_socket_opens(host, options, complaint, monkeypatch):
    address = f"tcp://{host}:{free_port()}"
    monkeypatch.delattr(zmq, "Context")
    for side in (lambda: send_weights(NEW, address, **options), lambda: receive_weights(address, **options)):
        with pytest.raises(RolloutError, match=complaint):
            side()


def test_binding_does_not_replace_a_file(engine, tmp_path):
    (tmp_path / "f").write_text("kept")
    with pytest.raises(RolloutError, match="not a socket"):
        engine.update_weights(receive_weights(f"ipc://{tmp_path}/f", timeout=0.1))
    assert (tmp_path / "f").read_text() == "kept"
