"""PaddleNLP's LoRA models as sources, against their own forward pass."""

import numpy as np
import pytest
from paddle_models import assert_serves
from paddlenlp.peft import LoRAConfig, LoRAModel, VeRAConfig, VeRAModel
from test_paddlenlp_models import FUSED, tiny_model

from rollout import RolloutEngine, WeightsError


def adapted(base, **options):
    model = LoRAModel(base, LoRAConfig(**{"target_modules": [".*_proj"], "r": 4, "lora_alpha": 12} | options))
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.set_value(rng.standard_normal(parameter.shape, np.float32) * 0.05)
    model.eval()
    return model


@pytest.mark.parametrize(
    ("name", "fusion", "options"),
    [("llama", {}, {"target_modules": [".*k_proj"]}), ("qwen2", FUSED, {"rslora": True}), ("llama", FUSED, {})],
)
def test_active_disabled_and_merged_adapters(name, fusion, options):
    model = adapted(tiny_model(name, **fusion), **options)
    engine = RolloutEngine(model)
    for change in (model.eval, model.disable_lora, model.enable_lora, model.merge):
        change()
        with engine.generating(model):
            assert_serves(engine, model)


def test_pissa_before_and_after_its_first_forward_pass():
    model = adapted(tiny_model("llama"), pissa=True)
    engine = RolloutEngine(model)
    for _ in range(2):
        with engine.generating(model):
            assert_serves(engine, model)


REFUSED = {
    "use_mora": lambda base: adapted(base, use_mora=True),
    "lora_use_mixer": lambda base: adapted(base, lora_use_mixer=True),
    "matches no layer": lambda base: adapted(base, target_modules=[".*misspelt"]),
    "VeRA": lambda base: VeRAModel(base, VeRAConfig(target_modules=[".*q_proj"], r=4)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_merged_is_refused_by_name(message):
    base = tiny_model("llama")
    with pytest.raises(WeightsError, match=message):
        RolloutEngine(base).update_weights(REFUSED[message](base))
