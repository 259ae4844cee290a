"""Every kernel at awkward sizes, in few models. This is what to run under compute-sanitizer; see docs/memory.md."""

import importlib
import pkgutil

import numpy as np
import pytest
from checks import logprob_errors, random_prompts
from tiny import tiny_model
from tiny_vision import processed, vision_errors, vision_model

from rollout import RolloutEngine, SamplingParams
from rollout_kernels.cuda import kernels
from rollout_kernels.cuda.kernels.kv_transfer import move_pages
from rollout_kernels.cuda.runtime import Launch, driver, launch
from rollout_kernels.interface.copies import Adapted

pytestmark = pytest.mark.gpu
MLA_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MLA_SIZES |= {"hidden_size": 328, "q_lora_rank": 200, "num_hidden_layers": 2, "vocab_size": 17011}
# The batch shrinks through several tile sizes, and its last samples cross a page.
PARAMS = [
    SamplingParams(n=131, max_tokens=[1] * 70 + [2] * 40 + [3] * 21, top_p=0.9, ignore_eos=True),
    SamplingParams(n=3, max_tokens=[1, 5, 18], top_k=7, min_p=0.01, min_tokens=1, suppress_token_ids=[3, 100]),
    SamplingParams(max_tokens=4, temperature=0, return_routing=True),
]


def all_kernels():
    """Only those that can be launched have the parameter PDL."""
    names = [module.name for module in pkgutil.iter_modules(kernels.__path__) if module.name != "pdl"]
    members = [
        member for name in names for member in vars(importlib.import_module(f"{kernels.__name__}.{name}")).values()
    ]
    return {
        member.fn
        for member in members
        if "PDL" in getattr(member, "arg_names", ()) and not member.fn.__module__.endswith("pdl")
    }


def pack_and_unpack_a_page(engine):
    runner = engine._backend._runner
    pages, words = runner.work.table_updates, engine._backend.limits.page_bytes // len(engine._spec.layers) // 4
    pointers = runner.work.scratch.cast("int32"), runner.cache.layer(1).cast("int32"), pages
    with runner.runtime.active():
        runner.runtime.upload(pages.address, np.array([1], np.int32))
        for pack in (True, False):
            grid = 1, -(-words // 2048)
            runner.runtime.run([launch(move_pages, grid, *pointers, PAGE_WORDS=words, PACK=pack, BLOCK=2048)])


def test_every_kernel_runs(monkeypatch):
    launched, run = set(), driver.DriverRuntime.run

    def run_and_note(runtime, program):
        launched.update(step.kernel.fn for step in program if isinstance(step, Launch))
        run(runtime, program)

    monkeypatch.setattr(driver.DriverRuntime, "run", run_and_note)
    model, prompts = vision_model(), [processed(21, (6, 10), 2), processed(290, (4, 2, 6), 3), processed(1)]
    engine = RolloutEngine(model, device="gpu:0", dtype="float16", seed=0)
    with engine.generating(model):
        engine.generate(prompts, PARAMS)
        pack_and_unpack_a_page(engine)
        assert np.median(vision_errors(model, prompts, engine.generate(prompts, PARAMS)[-6:])) < 0.02

    model = tiny_model("deepseek_v3", **MLA_SIZES)
    engine = RolloutEngine(model, device="gpu:0", dtype="bfloat16", quantization="fp8", seed=0)
    name = "model.layers.0.self_attn.o_proj.weight"
    base = model.state_dict()[name].numpy().T.copy()
    adapted = Adapted(base, np.ones((base.shape[0], 3), "f4"), np.zeros((3, base.shape[1]), "f4"), 2.0)
    with engine.generating(model):
        before = engine._backend.fingerprint()
        engine.update_weights({name: adapted}, partial=True, layout="paddle")
        assert engine._backend.fingerprint() == before
        assert np.median(logprob_errors(model, engine.generate(random_prompts([33, 290, 1]), PARAMS)[-6:])) < 0.3

    hopper = engine._backend._runner.tuning.hopper_mla
    assert not {fn for fn in all_kernels() - launched if hopper or not fn.__module__.endswith("hopper_mla")}
