"""A decode engine and prefill engines on threads of one process. test_two_processes.py has the cuda backend."""

import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch
import zmq
from checks import assert_on_policy, random_prompts, tokens
from ranks_launch import free_port
from tiny import FAMILIES, MOE_FAMILIES, tiny_model
from tiny_vision import IMAGE, IMAGE_START, processed, vision_errors, vision_model
from tokenizers import Tokenizer, models, pre_tokenizers

from rollout import PeerError, RolloutEngine, RolloutError, SamplingParams, WeightsError, send_weights
from rollout.disaggregation.prefiller import KVProducer, Prefiller
from rollout.parallel import transport
from rollout_examples import disaggregated

backend = pytest.importorskip("rollout_kernels.paddle.backend")

MODEL, OTHER = tiny_model("llama"), tiny_model("llama", seed=1)
PROMPTS = random_prompts([70, 1, 17, 33, 2, 120])
PARAMS = SamplingParams(n=3, max_tokens=[3, 9, 20], ignore_eos=True)


class Cluster:
    def __init__(self):
        self.engines, self.threads = [], []

    def engine(self, model=MODEL, **options):
        self.engines.append(engine := RolloutEngine(model, **{"device": "cpu", "seed": 0, "timeout": 30} | options))
        engine.update_weights(model)
        return engine

    def serve(self, model=MODEL, serving=None, address=None, **options):
        engine, address = self.engine(model, **options), address or f"tcp://127.0.0.1:{free_port()}"
        self.threads.append(threading.Thread(target=engine.serve_prefill, args=[address], kwargs=serving))
        self.threads[-1].start()
        while not engine._server:
            time.sleep(0.001)
        return engine, address


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(backend, "PREFILL_TOKENS", 40)  # prompts then take several steps, and several calls
    yield (cluster := Cluster())
    for engine in reversed(cluster.engines):
        engine.close()
    for thread in cluster.threads:
        thread.join(10)
        assert not thread.is_alive()


def assert_same(samples, expected):
    assert tokens(samples) == tokens(expected)
    for sample, other in zip(samples, expected, strict=True):
        np.testing.assert_allclose(sample.logprobs, other.logprobs, atol=1e-4)
        np.testing.assert_array_equal(sample.routed_experts, other.routed_experts)


def page_bytes(engine):
    return engine._backend.limits.page_bytes


@pytest.mark.parametrize("family", FAMILIES | MOE_FAMILIES)
def test_disaggregated_equals_one_engine_with_shared_prefixes_routing_and_turns(family, cluster):
    model = tiny_model(family)
    server, address = cluster.serve(model)
    params = [SamplingParams(n=2, max_tokens=[2, 5], return_routing=family in MOE_FAMILIES)] * 4
    params += [SamplingParams(max_tokens=3)] * 3

    def converse(engine):
        first = engine.generate([*PROMPTS, PROMPTS[0][:40]][::-1], params)
        again = engine.generate([[*PROMPTS[5][:50], 7, 8], PROMPTS[3]], params[0])
        return [*first, *again, *engine.generate([sample.extend([9] * 20) for sample in first[:3]])]

    decoder, alone = cluster.engine(model, prefill=address), cluster.engine(model)
    samples = converse(decoder)
    assert_same(samples, converse(alone))
    assert_on_policy(model, samples[:4])
    theirs, ours, local = server.stats(), decoder.stats(), alone.stats()
    assert ours["prefill_tokens"] == 3 * 20  # the turns
    assert theirs["prefill_tokens"] == ours["remote_prefill_tokens"] == local["prefill_tokens"] - 3 * 20
    assert ours["prefix_hit_tokens"] == local["prefix_hit_tokens"]


def test_images_go_with_their_prompts(cluster):
    model, params = vision_model(), SamplingParams(n=2, max_tokens=3, ignore_eos=True, return_routing=True)
    prompts = [processed([5] * 20, (8, 12), [6] * 9, seed=seed) for seed in range(2)]  # only their pixels differ
    prompts += [processed(3, (4, 4, 6), (2, 4), 2), processed(7), processed(2, (4, 4))]
    prompts[-1] |= {name: array[:, :-1] for name, array in prompts[-1].items() if name.endswith(("ids", "mask"))}
    assert prompts[-1]["input_ids"][0, -1] == IMAGE  # so the decode engine encodes that image too
    _, address = cluster.serve(model)
    engine = cluster.engine(model, prefill=address)
    samples = engine.generate(prompts, params)
    assert engine.stats()["prefill_tokens"] == 0
    assert vision_errors(model, prompts, samples).max() < 2e-4
    assert_same(samples, cluster.engine(model).generate(prompts, params))

    call, ids = prefill_call(engine._core.identity()), np.array([IMAGE_START, IMAGE, 5], np.int32).tobytes()
    for more, complaint in [([], "placeholders"), ([["pixel_values", "float32", [1 << 40, 27]]], "not pixels")]:
        assert_refused(address, call, [call | prompt(arrays=[["token_ids", "int32", [3]], *more]), ids], complaint)


def test_each_layer_leaves_before_the_next_is_computed(cluster, monkeypatch):
    from rollout_kernels.paddle.channel import HostChannel
    from rollout_kernels.paddle.ops import PaddleOps

    events, send, attend = [], HostChannel.send, PaddleOps.attend
    monkeypatch.setattr(HostChannel, "send", lambda *a: (events.append((a[1], len(a[2]))), send(*a)))
    monkeypatch.setattr(
        PaddleOps, "attend", lambda *a: (a[0]._batch.output_count or events.append("attend"), attend(*a))[1]
    )
    cluster.engine(prefill=cluster.serve()[1]).generate([PROMPTS[0]], PARAMS)
    assert events == [(0, 2), "attend", (1, 2), (0, 3), "attend", (1, 3)]  # 40 tokens, then 29; once for the group


def test_short_memory_on_both_sides_preempts_and_changes_nothing(cluster, monkeypatch):
    monkeypatch.setattr("rollout.scheduling.scheduler.HORIZON", 0)
    model = tiny_model("qwen3_moe")
    alone = cluster.engine(model)
    weights, page = alone.memory().weights, page_bytes(alone)
    _, address = cluster.serve(model, max_memory=weights + 4 * page)
    engine = cluster.engine(model, prefill=address, max_memory=weights + 12 * page)
    prompts = random_prompts([50, *[3] * 6, 40])
    params = SamplingParams(n=2, max_tokens=35, ignore_eos=True, return_routing=True)
    assert_same(engine.generate(prompts, params), alone.generate(prompts, params))
    assert engine.stats()["preemptions"] > 0
    with pytest.raises(PeerError, match="DeviceMemoryError: a prompt needs cache for 120 tokens"):
        engine.generate([PROMPTS[5]])
    assert_on_policy(model, engine.generate([PROMPTS[2]], PARAMS))


def test_decoding_goes_on_meanwhile_and_batches_do_not_depend_on_timing(cluster, monkeypatch):
    _, address = cluster.serve()
    send, decoded = Prefiller.send, threading.Event()

    def run(slow):
        def held_up(self, prompts, *rest):
            if slow and len(prompts[0].ids) == 120:
                assert decoded.wait(20)
                time.sleep(0.3)
            return send(self, prompts, *rest)

        monkeypatch.setattr(Prefiller, "send", held_up)
        polls = []
        with cluster.engine(prefill=address).session() as session:
            session.submit([PROMPTS[2], PROMPTS[5]], SamplingParams(n=2, max_tokens=[5, 110], ignore_eos=True))
            while session.pending:
                polls.append([sample.logprobs.tolist() for sample in session.poll()])
                if slow and polls[-1]:
                    decoded.set()
        return polls

    assert run(slow=False) == run(slow=True)


def test_several_prefill_engines_serve_several_decode_engines(cluster):
    servers, addresses = zip(*(cluster.serve() for _ in range(2)), strict=True)
    engines, results = [cluster.engine(prefill=addresses) for _ in range(3)], {}
    threads = [threading.Thread(target=lambda e=e: results.update({e: e.generate(PROMPTS, PARAMS)})) for e in engines]
    for thread in threads:
        thread.start()
    expected = cluster.engine().generate(PROMPTS, PARAMS)
    for thread, engine in zip(threads, engines, strict=True):
        thread.join()
        assert_same(results[engine], expected)
    computed = [server.stats()["prefill_tokens"] for server in servers]
    assert min(computed) > 0
    assert sum(computed) == sum(len(prompt) - 1 for prompt in PROMPTS)  # once for all three
    for engine in engines:
        assert all(server.memory().kv for server in servers)
        engine.sleep()
    assert all(server.memory().total == server.memory().weights > 0 for server in servers)


def test_the_prefill_side_takes_weights_and_sleeps_between_phases(cluster):
    options = {"keep_weights": False, "ignore": ["v_head.*"]}
    servers, addresses = zip(*(cluster.serve(serving=options) for _ in range(2)), strict=True)
    engine = cluster.engine(prefill=addresses)
    for model in (OTHER, MODEL):
        for address in addresses:
            send_weights(model.state_dict() | {"v_head.bias": torch.ones(1)}, address, timeout=30)
        with engine.generating(model):
            assert_on_policy(model, engine.generate([PROMPTS[2]], PARAMS))  # one of them gets no work
        assert [server.memory().total for server in servers] == [0, 0]
    with engine.generating(MODEL), pytest.raises(WeightsError, match=r"prefill engine.*no weights"):
        engine.generate(PROMPTS)


def test_an_update_or_abort_with_pages_on_their_way(cluster):
    _, address = cluster.serve()
    engine = cluster.engine(prefill=address)
    with engine.session() as session:
        session.submit(PROMPTS, PARAMS, tags=list(range(6)))
        samples = session.poll() + session.poll()
        aborted = session.abort([3])
        send_weights(OTHER, address, timeout=30)
        engine.update_weights(OTHER)
        session.submit(list(aborted))
        samples += session
    assert sorted(map(len, tokens(samples))) == sorted([3, 9, 20] * 6)
    assert {version for sample in samples for version in sample.versions} == {1, 2}
    assert_on_policy({1: MODEL, 2: OTHER}, samples)


def test_other_weights_are_refused_whatever_the_versions_say(cluster):
    server, address = cluster.serve()
    engine, name = cluster.engine(prefill=address), "model.layers.1.mlp.up_proj.weight"
    engine.generate([PROMPTS[2]], PARAMS)
    engine.update_weights({name: MODEL.state_dict()[name].flip(0)}, partial=True, version=server.version)
    with pytest.raises(WeightsError, match="differ in their weights") as caught:
        engine.generate([PROMPTS[2]])
    assert tokens(caught.value.samples) == [[]]
    engine.update_weights(MODEL, version=77)
    assert_on_policy(MODEL, engine.generate([PROMPTS[2]], PARAMS))
    with pytest.raises(WeightsError, match="differ in their model"):
        cluster.engine(tiny_model("llama", rope_theta=500.0), prefill=address).generate([PROMPTS[2]])


def test_generate_hands_back_its_samples_when_the_prefill_side_falls_silent(cluster, monkeypatch):
    _, address = cluster.serve()
    engine, send, woken = cluster.engine(prefill=address, timeout=1), KVProducer._send_layer, threading.Event()

    def stalling(self, pages, layer):
        if layer == 1 and len(pages) == 3:
            woken.wait(30)
        send(self, pages, layer)

    monkeypatch.setattr(KVProducer, "_send_layer", stalling)
    prompts, params = [PROMPTS[2], PROMPTS[0]], SamplingParams(n=2, max_tokens=[3, 80], ignore_eos=True)
    with pytest.raises(PeerError, match="did not answer within 1 s") as caught:
        engine.generate(prompts, params)
    samples = caught.value.samples
    assert [sample.finish_reason for sample in samples] == ["length", "abort", "abort", "abort"]
    assert len(samples[1].token_ids) > 3
    assert engine.state_dict()["calls"] == 1
    woken.set()
    assert_same(engine.generate(list(samples)), cluster.engine().generate(prompts, params))


def test_a_prefill_engine_may_start_late_and_be_replaced_between_phases(cluster):
    address = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(PeerError, match="did not answer"):
        cluster.engine(prefill=address, timeout=0.2).generate(PROMPTS)
    engine = cluster.engine(prefill=address)
    for _ in range(2):
        server, _ = cluster.serve(address=address)
        assert_on_policy(MODEL, engine.generate([PROMPTS[2]], PARAMS))
        engine.sleep(keep_weights=True)
        server.close()
        time.sleep(0.1)


def prefill_call(identity):
    return {"format": 1, "call": "prefill", "identity": identity}


def prompt(length=3, **changes):
    return {"prompts": [{"held_pages": 0, "routed": False, "arrays": [["token_ids", "int32", [length]]]} | changes]}


def assert_refused(address, call, messages, complaint):
    with closing(transport.Client(transport.Endpoint(address, 10, None, None), "the server")) as client:
        client.connect(transport.PREFILL)
        assert client.request(call | {"call": "begin"}) == "done"
        client.connect(transport.PREFILL)
        for message in messages:
            client._socket.send(message) if isinstance(message, bytes) else client.send(message)
        with pytest.raises(RolloutError, match=complaint):
            client.receive()


def test_malformed_and_oversized_messages_are_refused_and_the_server_goes_on(cluster):
    _, address = cluster.serve()
    engine = cluster.engine(prefill=address)
    identity = engine._core.identity()
    call = prefill_call(identity)
    ids = np.array([4, 5, 6], np.int32)
    cases = [
        ([b"\x80\x04N."], "not JSON"),
        ([call | {"format": 2}], r"Invalid enum value 2 - at `\$.format`"),
        ([call | {"call": "decode"}], r"'decode' - at `\$.call`"),
        ([call], "no prompts"),
        ([call | {"prompts": [{}] * 513}], r"length <= 512 - at `\$.prompts`"),
        ([call | prompt(1 << 50)], "max_model_len"),
        ([call | prompt(3.0)], r"Expected `int`, got `float` - at `\$.prompts\[0\].arrays"),
        ([call | prompt(held_pages=-1)], r">= 0 - at `\$.prompts\[0\].held_pages"),
        ([call | prompt(arrays=[])], r"length >= 1 - at `\$.prompts\[0\].arrays"),
        ([call | prompt(arrays=[["token_ids", "int32", [3, 1]]])], "not a prompt"),
        ([call | prompt(held_pages=1)], "not a prompt"),
        ([call | prompt(routed=True)], "not a prompt"),
        ([call | prompt(arrays=[["token_ids", "object", [3]]])], "not a prompt"),
        ([call | prompt(), ids[:2].tobytes()], "not JSON"),
        ([call | prompt(), (-ids).tobytes()], "outside the model's vocabulary"),
        ([call | prompt(), bytes(transport.MESSAGE_BYTES + 2048)], "is gone"),
    ]
    cases += [
        ([call | prompt() | {"identity": identity | {name: "x"}}], f"differ in their {name}") for name in identity
    ]
    for messages, complaint in cases:
        assert_refused(address, call, messages, complaint)
    with closing(transport.Client(transport.Endpoint(address, 10, None, None), "the server")) as client:
        client._socket.send_multipart([b"out", b"of turn"])
        with pytest.raises(PeerError, match="not expected"):
            client.receive()
    with pytest.raises(WeightsError, match="has shape"):
        send_weights(OTHER.state_dict() | {"model.norm.weight": torch.ones(3)}, address, timeout=10)
    assert_on_policy(MODEL, engine.generate(PROMPTS[:3], PARAMS))


def test_only_the_holder_of_the_right_key_is_served(cluster):
    (server, server_secret), (decoder, decoder_secret), (_, other_secret) = (zmq.curve_keypair() for _ in range(3))
    _, address = cluster.serve(secret_key=server_secret, peer_key=decoder)
    for keys in ({}, {"secret_key": other_secret, "peer_key": server}):
        with pytest.raises(PeerError, match="did not answer"):
            cluster.engine(prefill=address, timeout=0.4, **keys).generate(PROMPTS)
    engine = cluster.engine(prefill=address, secret_key=decoder_secret, peer_key=server)
    assert_on_policy(MODEL, engine.generate(PROMPTS[:3], PARAMS))


def test_bad_options_are_refused_before_any_socket_opens(cluster, monkeypatch):
    monkeypatch.delattr(zmq, "Context")
    local, beyond = (f"tcp://{host}:{free_port()}" for host in ("127.0.0.1", "*"))
    for attempt, complaint in [
        (lambda: cluster.engine(prefill=[local, beyond]), "needs CURVE keys"),
        (lambda: cluster.engine().serve_prefill(beyond), "needs CURVE keys"),
        (lambda: cluster.engine(prefill=[]), "address must be"),
        (lambda: cluster.engine(prefill=local, tensor_parallel=2), "not tensor_parallel=2"),
        (lambda: cluster.engine(prefill=local, expert_parallel=2), "not expert_parallel=2"),
        (lambda: cluster.engine(prefill=local).serve_prefill(local), "cannot serve_prefill"),
    ]:
        with pytest.raises(RolloutError, match=complaint):
            attempt()


def test_the_example_starts_both_processes(tmp_path):
    MODEL.save_pretrained(tmp_path)
    words = {str(number): number for number in range(MODEL.config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    command = [sys.executable, disaggregated.__file__, "--model", tmp_path, "5 6 7 8", "9 10"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("4 tokens prefilled there, 0 here") == 2
    assert run.stdout.count("5 6 7 8 -> ") == 4


@pytest.mark.parametrize("keep_weights", [False, True])
def test_the_prefill_side_sleeps_once_its_last_client_is_gone(cluster, monkeypatch, keep_weights):
    def settled():
        time.sleep(0.5)
        return server.memory()

    monkeypatch.setattr("rollout.disaggregation.server.IDLE_SECONDS", 0.01)
    server, address = cluster.serve(serving={"keep_weights": keep_weights})
    assert settled().weights
    engines = [cluster.engine(prefill=address) for _ in range(2)]
    for engine in engines:
        engine.generate([PROMPTS[2]], PARAMS)
    for engine in engines:
        assert settled().kv
        engine._core.clients[0]._disconnect()  # without a word, as if it were killed
    assert (settled().kv, bool(server.memory().weights)) == (0, keep_weights)
    send_weights(MODEL, address, timeout=30)
    assert settled().weights
