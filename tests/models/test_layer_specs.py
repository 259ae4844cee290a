"""Each layer follows its own spec."""

from dataclasses import replace

import pytest
from checks import assert_on_policy, random_prompts
from tiny import FAMILIES, tiny_model

from rollout import RolloutEngine, RolloutError, SamplingParams
from rollout.models.decoder import Decoder


def change_second_layer(monkeypatch, change):
    usual = Decoder.layer_spec
    monkeypatch.setattr(Decoder, "layer_spec", lambda self, n: change(usual(self, n)) if n == 1 else usual(self, n))


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_a_layer_has_its_own_rotary_and_norms(family, anywhere, monkeypatch):
    model = tiny_model(family)
    layer, rotary = model.model.layers[1], model.model.rotary_emb

    def turn_faster(_, args, kwargs):
        return args, kwargs | {"position_embeddings": rotary(args[0], 3 * kwargs["position_ids"])}

    def change(spec):
        return spec._replace(rotary=replace(spec.rotary, frequencies=3 * spec.rotary.frequencies), norm_eps=0.5)

    change_second_layer(monkeypatch, change)
    engine = RolloutEngine(model, seed=0, **anywhere)
    with engine.generating(model):
        samples = engine.generate(random_prompts([9]), SamplingParams(max_tokens=2, ignore_eos=True))
    layer.register_forward_pre_hook(turn_faster, with_kwargs=True)
    for name, module in layer.named_modules():
        if name.endswith("norm") and "_a_" not in name:  # MLA's latents have an epsilon of their own
            module.variance_epsilon = 0.5
    assert_on_policy(model, samples)


def test_layers_whose_pages_differ_in_shape_are_refused(anywhere, monkeypatch):
    change_second_layer(monkeypatch, lambda spec: spec._replace(attention=spec.attention._replace(head_dim=2)))
    with pytest.raises(RolloutError, match=r"share one page shape.*layer 1 has .*head_dim=2"):
        RolloutEngine(FAMILIES["llama"], **anywhere)
