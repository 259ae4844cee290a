"""One rank of test_ranks.py. Each scenario runs on all ranks, and compares with an engine of one."""

import json
import os
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import shared_gpu
from checks import logprob_errors, random_prompts, tokens
from layouts import per_expert
from safetensors.numpy import load_file
from tiny import tiny_model
from tiny_vision import CONFIG, check_ranks, processed

from rollout import (
    DeviceMemoryError,
    PeerError,
    RequestError,
    RolloutEngine,
    RolloutError,
    SamplingParams,
    WeightsError,
)
from rollout.parallel import rendezvous
from rollout.scheduling import scheduler

# Many ids stop a sample, so that request slots finish at odd times.
PARAMS = SamplingParams(n=3, max_tokens=[1, 5, 18], stop_token_ids=range(10, 16), seed=0)
SHORT = SamplingParams(n=2, max_tokens=4, ignore_eos=True, seed=0)
NORM = "model.norm.weight"


class Rank:
    """This process, as a trainer."""

    def __init__(self, folder):
        self.folder, self.plan = folder, json.loads((folder / "plan.json").read_text())
        self.patience = self.plan["patience"]
        if self.plan["framework"] == "torch":
            import torch

            self.dist, self.tensor = torch.distributed, torch.tensor
            self.dist.init_process_group("gloo")
        else:
            import paddle

            self.dist, self.tensor = paddle.distributed, paddle.to_tensor
            self.dist.init_parallel_env()
        self.rank, self.size = self.dist.get_rank(), self.dist.get_world_size()
        self.last = self.rank == self.size - 1
        self.engines, self._references = [], {}

    def weights(self, model, seed=0):
        return load_file(self.folder / f"{model}-{seed}.safetensors")

    def engine(self, model, tensor=1, expert=1, **options):
        options = {"timeout": 120} | self.plan["options"] | options
        engine = RolloutEngine(self.plan["configs"][model], tensor_parallel=tensor, expert_parallel=expert, **options)
        if self.plan["framework"] == "torch":  # so that the CPU also covers planning ahead, as on a GPU
            engine._backend.limits = engine._backend.limits._replace(lag=2)
        self.engines.append(engine)
        return engine

    def loaded(self, model, *sizes, **options):
        engine = self.engine(model, *sizes, **options)
        engine.update_weights(self.weights(model))
        return engine

    def prompts(self, tensor=1, lengths=(1, 19, 7)):
        """Other ones, and of other lengths, for each tensor shard."""
        replica = self.rank // tensor
        return random_prompts([length + 2 * replica for length in lengths], seed=replica)

    def alone(self, model, prompts, params, tensor=1, seed=0):
        """What one rank would sample."""
        key = model, self.rank // tensor
        if key not in self._references:
            self._references[key] = RolloutEngine(self.plan["configs"][model], **self.plan["options"])
            self._references[key]._requests.replica = lambda: key[1]
        with self._references[key].generating(self.weights(model, seed)) as engine:
            return engine.generate(prompts, params)

    def check(self, engine, model, tensor=1, seed=0, prompts=None, params=SHORT):
        prompts = self.prompts(tensor) if prompts is None else prompts
        self.assert_same(engine.generate(prompts, params), self.alone(model, prompts, params, tensor, seed))

    def assert_same(self, samples, expected):
        """In half precision a sample may take another turn, so only what comes before that is compared."""
        exact, errors = self.plan["options"].get("dtype", "float32") == "float32", []
        assert tokens(samples) == tokens(expected) or not exact
        for ours, theirs in zip(samples, expected, strict=True):
            length = np.cumprod([a == b for a, b in zip(ours.token_ids, theirs.token_ids, strict=False)]).sum()
            errors.extend(np.abs(ours.logprobs[:length] - theirs.logprobs[:length]))
        if samples:
            assert max(errors) < 1e-3 if exact else np.median(errors) < 0.06

    def total(self, value):
        """Through the trainer's own group."""
        total = self.tensor([float(value)])
        self.dist.all_reduce(total)
        return float(total)

    def report(self, scenario, text):
        (self.folder / f"{scenario}.{self.rank}").write_text(text)


def _matches(me, models, tensor, expert, **options):
    for model in models:
        engine = me.loaded(model, tensor, expert, **options)
        me.check(engine, model, tensor, params=PARAMS)
        assert ("expert_exchange" in engine.stats()) == (expert > 1)
        if expert > 1 and me.plan["exchange"]:
            assert engine.stats()["expert_exchange"] == me.plan["exchange"]
        engine.close()


def tensor_parallel(me):
    _matches(me, ["dense", "moe", "shared", "scaled", "latent"], me.size, 1)


def expert_parallel(me):
    _matches(me, ["moe", "shared", "scaled", "latent"], 1, me.size)
    me.check(me.loaded("latent", 1, me.size), "latent", prompts=[] if me.last else None)


def images(me):
    check_ranks(me.rank, me.plan["options"], [(2, 1), (1, 2), (2, 2)])
    me.engines.append(engine := RolloutEngine(CONFIG, tensor_parallel=2, **me.plan["options"]))
    with pytest.raises(RequestError, match="differ in prompts"), engine.session() as session:
        session.submit([processed([5], (2, 2), [6], seed=me.rank)], SHORT)


def fp8(me):
    """A rank's slice has blocks of its own, so it rounds otherwise than one rank does, but no worse."""

    def error(*sizes):
        engine = me.loaded("latent", *sizes, dtype="bfloat16", quantization="fp8")
        samples = engine.generate(random_prompts([1, 19, 7]), replace(SHORT, n=16))
        return np.median(logprob_errors(tiny_model("deepseek_v3"), samples))

    alone, sliced, shared_out = error(1, 1), error(me.size, 1), error(1, me.size)
    assert max(sliced, shared_out) < 1.5 * alone < 0.6, (alone, sliced, shared_out)


def both_together(me):
    for tensor, expert in sorted({(2, me.size), (me.size, 2)}):
        _matches(me, ["shared", "scaled", "latent"], tensor, expert)


def replicas(me):
    for tensor, expert in ((2, 1), (1, 2), (2, 2)):
        _matches(me, ["shared"], tensor, expert)


def part_of_the_ranks(me):
    groups = [me.dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    if me.rank >= 2:
        _matches(me, ["moe"], 2, 2, group=groups[1])
    with pytest.raises(RolloutError, match="has this rank"):
        me.engine("moe", 2, group=groups[1 - me.rank // 2])


def across_hosts(me):
    with mock.patch.object(rendezvous, "host_identity", lambda: f"host {me.rank}"):
        engine = me.loaded("moe", 1, me.size)
    assert engine._coordinator._control_plane._inbox.curve_server
    me.check(engine, "moe")


def idle_and_uneven_ranks(me):
    def steps():
        return [engine.stats()[f"{kind}_steps"] for kind in ("prefill_only", "mixed", "decode_only")]

    engine = me.loaded("moe", 1, me.size)
    assert not engine.generate([])
    me.check(engine, "moe", prompts=random_prompts(range(1, 9)) if me.last else [])
    assert steps() == [0, 1, 3]  # the first tokens are drawn in the step that prefills
    me.check(engine, "moe", params=replace(SHORT, n=1, max_tokens=1 if me.rank else 200))

    engine.update_weights(me.weights("moe"))
    me.check(engine, "moe", prompts=[[5]] if me.rank else random_prompts([40]))  # one token needs no prefill
    assert steps() == [0, 1, 3]

    engine._backend.limits = engine._backend.limits._replace(token_budget=8)  # too small for the prompt to ride along
    for others, expected in (([], [1, 0, 4]), ([[5]], [0, 1, 4])):
        engine.update_weights(me.weights("moe"))
        me.check(engine, "moe", prompts=others if me.rank else random_prompts([40]))
        assert steps() == expected


def sessions(me):
    """The ranks poll unequally often, and reach an update and a sleep at different steps."""
    engine, prompts, samples = me.loaded("moe", 1, me.size), me.prompts(), []
    with engine.session() as session:
        for _ in range(me.rank):
            assert not session.poll()
        session.submit(prompts, PARAMS)
        for pause in (lambda: engine.update_weights(me.weights("moe")), lambda: engine.sleep(keep_weights=True)):
            for _ in range(2 + me.rank):
                samples += session.poll()
            pause()
        if not me.last:
            samples += session
    if not me.last:
        samples.sort(key=lambda sample: (sample.prompt_index, sample.sample_index))
        me.assert_same(samples, me.alone("moe", prompts, PARAMS))
    me.check(engine, "moe")


def ten_cycles(me):
    engine, prompts = me.engine("moe", 1, me.size), me.prompts()
    expected = [me.alone("moe", prompts, SHORT, seed=seed) for seed in range(2)]
    for cycle in range(10):
        with engine.generating(me.weights("moe", cycle % 2)):
            me.assert_same(engine.generate(prompts, SHORT), expected[cycle % 2])
        assert engine.memory().total == 0
        assert me.total(cycle) == cycle * me.size


def only_its_own_experts(me):
    engine, state = me.engine("scaled", 1, me.size), me.weights("scaled", 1)
    experts = np.arange(me.plan["configs"]["scaled"]["num_local_experts"])
    held = np.split(experts, me.size)[me.rank]
    others = [f".experts.{expert}." for expert in experts if expert not in held]
    packed = {name: array[held] if array.ndim == 3 else array for name, array in state.items()}
    named = {name: array for name, array in per_expert(state).items() if not any(other in name for other in others)}
    for source in (packed, named):
        with engine.generating(source):
            me.check(engine, "scaled", seed=1)


def one_seed_and_one_page_budget(me):
    engine = me.loaded("dense", me.size, seed=None if me.rank else 7)
    assert engine.seed == 7
    grow = engine._backend.grow_cache
    if me.last:
        engine._backend.grow_cache = lambda pages: min(grow(pages), 7)
    with mock.patch.object(scheduler, "HORIZON", 1):
        me.check(engine, "dense", me.size, params=replace(SHORT, max_tokens=36), prompts=random_prompts([3, 20]))
    assert engine.stats()["preemptions"]


def bad_weights_on_one_rank(me):
    engine, new = me.loaded("moe", 1, me.size), me.weights("moe", 1)
    with pytest.raises(WeightsError, match=NORM):
        engine.update_weights(new | {NORM: new[NORM][1:]} if me.last else new)
    assert engine.version == 1
    me.check(engine, "moe")

    def broken_stream():
        yield from list(new.items())[:3]
        raise TimeoutError("the caller's own")

    with pytest.raises(TimeoutError if me.last else PeerError, match="the caller's own"):
        engine.update_weights(broken_stream() if me.last else new)
    with pytest.raises(WeightsError, match="not finite"):
        engine.update_weights(new | {NORM: new[NORM] * np.nan} if me.last else new)
    assert engine.memory().total == 0
    with pytest.raises(WeightsError, match="no weights"):
        engine.generate([[5]])
    assert engine.update_weights(new) == 2
    me.check(engine, "moe", seed=1)


def bad_requests_on_one_rank(me):
    for model, tensor, expert in (("moe", 1, 2), ("dense", 2, 1)):
        engine = me.loaded(model, tensor, expert)
        with pytest.raises(RequestError, match="prompt 1 is empty"):
            engine.generate([[5], [] if me.last else [6]], replace(SHORT, seed=None))
        assert engine.state_dict()["calls"] == 0
        me.check(engine, model, tensor)
    for prompts, params in (([[5 + me.last]], SHORT), ([[5]], replace(SHORT, top_k=me.last * 1))):
        with pytest.raises(RequestError, match="differ in prompts"):
            engine.generate(prompts, params)
    with pytest.raises(RolloutError, match="out of step"), engine.session() as session:
        session.submit([[5]], SHORT)
        for _ in range(1 + me.last):
            session.poll()
    me.check(engine, "dense", 2)


def no_memory_on_one_rank(me):
    engine = me.loaded("moe", 1, 2)
    shortages = {"acquire_workspace": MemoryError("no room"), "grow_cache": lambda pages: 0}
    for method, effect in shortages.items():
        real = getattr(engine._backend, method)
        with (
            mock.patch.object(engine._backend, method, side_effect=effect if me.last else real),
            pytest.raises(DeviceMemoryError),
        ):
            engine.generate(me.prompts(), SHORT)
        assert engine.memory().total == engine.memory().weights > 0
    me.check(engine, "moe")


def an_error_within_a_step(me):
    """Only the paddle backend waits on the host before each collective, and so can stop between two."""
    engine = me.loaded("shared", 2, me.size)
    matmul, calls = engine._backend._place.matmul, iter(range(1000))

    def failing(*arguments, **named):
        if me.last and next(calls) == 30:
            raise MemoryError("no room for activations")
        return matmul(*arguments, **named)

    with mock.patch.object(engine._backend._place, "matmul", failing), pytest.raises(DeviceMemoryError):
        engine.generate(me.prompts(2), SHORT)
    me.check(engine, "shared", 2)


def the_callers_error_on_one_rank(me):
    engine, weights = me.engine("moe", 1, me.size), me.weights("moe")
    expected = KeyError if me.last else PeerError
    with pytest.raises(expected, match="reward"), engine.generating(weights), engine.session() as session:
        session.submit(me.prompts(), SHORT)
        for _ in session:
            if me.last:
                raise KeyError("reward")
    with pytest.raises(expected, match=r"reward|is at sleep"), engine.generating(weights):
        if me.last:
            raise KeyError("reward")
        engine.generate(me.prompts(), SHORT)
    assert engine.memory().total == 0

    engine.update_weights(weights)
    engine.sleep(keep_weights=not me.last)
    assert engine.memory().total == 0
    with engine.generating(weights):
        me.check(engine, "moe")


def bad_options_on_one_rank(me):
    with pytest.raises(RolloutError, match="max_model_len must be"):
        me.engine("moe", 1, me.size, max_model_len=1 if me.last else 99)
    with pytest.raises(RolloutError, match="max_model_len differs"):
        me.engine("moe", 1, me.size, max_model_len=99 + me.last)
    with pytest.raises(RolloutError, match="does not divide"):
        me.engine("moe", 3)


def a_slow_replica(me):
    """It takes longer than the timeout, but no single step does."""
    engine = me.loaded("dense", 2, timeout=me.patience)
    with engine.session() as session:
        session.submit([[5]], replace(SHORT, max_tokens=10))
        while session.pending:
            session.poll()
            time.sleep(me.patience / 8 * (me.rank >= 2))


def a_rank_that_never_arrives(me):
    if not me.last:
        with pytest.raises(PeerError, match=f"only {me.size - 1} of {me.size} ranks"):
            me.engine("moe", 1, me.size, timeout=1)
    me.total(0)
    engine = me.loaded("moe", 1, me.size, timeout=me.patience)
    if not me.last:
        with pytest.raises(PeerError, match=f"rank {me.size - 1} did not answer"):
            engine.generate(me.prompts(), SHORT)
    me.total(0)
    with pytest.raises(PeerError):
        engine.generate(me.prompts(), SHORT)
    engine.sleep()
    assert engine.memory().total == 0


def _loses_a_rank(me, scenario, end):
    """In the middle of a step: the other ranks have entered a collective."""
    engine = me.loaded("moe", 1, me.size, timeout=me.patience)
    engine.generate(me.prompts(), SHORT)
    me.engines.clear()
    if me.last:
        me.report(scenario, "")
        if engine.backend == "paddle":
            group = engine._backend._runner.expert_shard._group
            group.sum = group.sum_tensor = end
        else:
            engine._backend.run = end
    with pytest.raises(PeerError):
        engine.generate(me.prompts(), SHORT)
    engine.close()
    assert engine.memory().total == 0


def a_killed_rank(me):
    _loses_a_rank(me, "a_killed_rank", lambda *_: os._exit(1))


def a_frozen_rank(me):
    _loses_a_rank(me, "a_frozen_rank", lambda *_: time.sleep(600))


def main():
    shared_gpu.compile_each_kernel_once()
    me = Rank(Path(sys.argv[1]))
    for name in me.plan["scenarios"]:
        try:
            globals()[name](me)
            while me.engines:
                me.engines.pop().close()
        except BaseException:
            me.report(name, traceback.format_exc())
            break
        me.report(name, "")
        if name not in ("a_killed_rank", "a_frozen_rank"):
            assert me.total(1) == me.size, "the trainer's group must still work"
    os._exit(0)  # a framework's own shutdown would wait for the lost rank


if __name__ == "__main__":
    main()
