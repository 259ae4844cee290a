"""PEFT models as sources, against their own forward pass, and the merge itself against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from adapters import adapted, trained
from checks import assert_on_policy
from conftest import HAS_GPU
from tiny import FAMILIES, tiny_model

from rollout import RolloutEngine, SamplingParams, WeightsError
from rollout.models.decoder import Decoder
from rollout.models.registry import parse_config
from rollout.weights.updater import WeightUpdater
from rollout_kernels.interface.copies import Adapted
from rollout_kernels.interface.ranks import Ranks, Shard

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_serves(engine, model):
    assert_on_policy(model, engine.generate([[5, 17, 3, 40]], SamplingParams(max_tokens=3, ignore_eos=True)), 1e-4)


def assert_loads(engine, model):
    engine.update_weights(model)
    assert_serves(engine, model)


CASES = {
    "only k_proj": ("llama", {"target_modules": ["k_proj"]}),
    "patterns": ("qwen3", {"use_rslora": True, "rank_pattern": {"v_proj": 9}, "alpha_pattern": {"up_proj": 1}}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved tied head": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "tied embedding": ("qwen2", {"target_modules": ["embed_tokens"]}),
    "experts": (
        "qwen3_moe",
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_engine_follows_the_adapted_model_and_leaves_it_untouched(native, case):
    model = adapted(CASES[case][0], **CASES[case][1])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    engine = RolloutEngine(model, **native)
    assert_loads(engine, model)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    with model.disable_adapter():
        assert_loads(engine, model)
    assert_loads(engine, trained(model))


def test_merged_switched_and_combined_adapters(native):
    model = adapted()
    model.add_adapter("other", peft.LoraConfig(r=3, lora_alpha=15, target_modules=["q_proj", "down_proj"]))
    engine = RolloutEngine(trained(model), **native)
    for active in (["other"], ["default", "other"]):
        model.base_model.set_adapter(active)
        assert_loads(engine, model)
    model.merge_adapter()
    assert_loads(engine, model)
    with model.disable_adapter():
        assert_loads(engine, model)


def test_the_paddle_backends_code_for_accelerators_merges_too(monkeypatch):
    pytest.importorskip("paddle")
    from rollout_kernels.paddle import backend, weights
    from rollout_kernels.paddle.runtime import place

    def copy_on_device(tensor, copy, weight):
        return weights.copy_on_device(tensor, copy, weight, place.HostPlace())

    monkeypatch.setattr(backend, "copy_on_host", copy_on_device)
    model = adapted()
    assert_loads(RolloutEngine(model, device="cpu"), model)


def matching_nothing():
    model = adapted()
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_adapter("misspelt")
    return model


REFUSED = {
    "Dora": lambda: adapted(use_dora=True),
    "lora_bias": lambda: adapted(lora_bias=True),
    "TrainableTokens": lambda: adapted(trainable_token_indices=[3]),
    "IA3": lambda: peft.get_peft_model(tiny_model("llama"), peft.IA3Config()),
    "PromptTuning": lambda: peft.get_peft_model(
        tiny_model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "'misspelt' matches no layer": matching_nothing,
    "pass the model": lambda: adapted().state_dict(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_merged_is_refused_by_name_and_the_old_version_serves(native, message):
    model = tiny_model("llama", seed=1)
    engine = RolloutEngine(model, **native)
    engine.update_weights(model)
    with pytest.raises(WeightsError, match=message):
        engine.update_weights(REFUSED[message]())
    assert_serves(engine, model)


@pytest.mark.parametrize(
    ("name", "shape", "rank", "layout"),
    [
        ("layers.0.self_attn.qkv_proj.weight", (64, 128), 40, "paddle"),
        ("layers.0.self_attn.k_proj.weight", (32, 64), 8, "torch"),
        ("layers.0.self_attn.o_proj.weight", (64, 64), 5, "torch"),
        ("layers.0.mlp.experts.down_proj", (2, 48, 64), 8, "paddle"),
    ],
)
def test_a_rank_gets_its_slice_of_the_sum_rounded_once(anywhere, name, shape, rank, layout):
    config = FAMILIES["llama"] | {"model_type": "qwen3_moe", "hidden_size": 64, "num_attention_heads": 4}
    config |= {"head_dim": 16, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 48}
    # Small multiples of powers of two: the sum is exact in float32, and the product is not in float16.
    rng = np.random.default_rng(0)
    shapes = shape, (*shape[:-1], rank), (*shape[:-2], rank, shape[-1])
    base, left, right = (rng.integers(-120, 120, size).astype(np.float32) / 64 for size in shapes)
    merged = base - 0.75 * left @ right
    copies = []
    recorder = SimpleNamespace(write_weights=lambda tensors, planned: copies.extend(planned))
    decoder = Decoder(parse_config(config), Ranks(Shard(1, 2), Shard(0, 1)))
    WeightUpdater(decoder, recorder).update(
        {name: merged}, partial=True, layout=layout, ignore=(), before_write=lambda: None
    )

    # Writing weights needs no peer, so one backend can stand for the second of two ranks.
    dtype = "float32" if anywhere["device"] == "cpu" else "bfloat16" if HAS_GPU else "float16"
    placement = RolloutEngine(config, dtype=dtype, **anywhere)._placement
    backend = placement.open(decoder.spec(dtype, 100, 2), None, Ranks())
    backend.acquire_weights()
    verifying = [copy._replace(source=1, verify=True) for copy in copies]
    source = Adapted(base.astype(np.float16), left, right, -0.75)
    assert copies and not backend.write_weights([source, merged], copies + verifying)
    assert backend.write_weights([source, base], verifying) == verifying
    assert backend.write_weights([source._replace(right=right * np.nan)], copies) == copies
    backend.close()
