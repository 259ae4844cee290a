"""Real PaddleFormers models, against their own forward pass. Its other families need PaddleFleet or a GPU."""

import paddle
import pytest
from paddle_models import PROMPT, SMOLLM2, assert_serves, link_smollm2, randomised
from paddleformers.transformers import (
    AutoModelForCausalLM,
    Ernie4_5Config,
    Ernie4_5ForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
)
from tiny import FAMILIES

from rollout import RolloutEngine, WeightsError
from rollout_trainers.paddlenlp import generate

CLASSES = {"llama": (LlamaConfig, LlamaForCausalLM), "ernie4_5": (Ernie4_5Config, Ernie4_5ForCausalLM)}
ON_A_CPU = {"fuse_rms_norm": False}
FAMILY = pytest.mark.parametrize("name", CLASSES)


def tiny_model(name, **overrides):
    fields = FAMILIES[name] | ON_A_CPU | {"use_bias": False} | overrides
    config_class, model_class = CLASSES[fields.pop("model_type")]
    return randomised(model_class(config_class(**fields)))


@FAMILY
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_an_optimiser_step_reaches_the_engine(name, tied):
    model = tiny_model(name, tie_word_embeddings=tied)
    engine, optimiser = RolloutEngine(model), paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    for _ in range(2):
        with engine.generating(model):
            assert_serves(engine, model)
        model(paddle.to_tensor([PROMPT]), return_dict=True).logits.square().mean().backward()
        optimiser.step()


@FAMILY
@pytest.mark.parametrize("options", [{}, {"save_to_hf": False}], ids=["default", "own layout"])
def test_a_saved_model_loads(tmp_path, name, options):
    model = tiny_model(name)
    model.save_pretrained(str(tmp_path), **options)
    assert_serves(RolloutEngine.from_pretrained(tmp_path, device="cpu"), model)


def test_llamas_padding_token_is_embedded_as_zeros():
    model = tiny_model("llama", pad_token_id=PROMPT[1])
    with RolloutEngine(model).generating(model) as engine:
        assert_serves(engine, model)
    with pytest.raises(WeightsError, match="padding_idx"):
        RolloutEngine(model.config, device="cpu").update_weights(model)


def test_generate_gives_the_models_own_ids():
    model, ids = tiny_model("llama", pad_token_id=0), paddle.to_tensor([PROMPT[:5], [0, 0, 0, 9, 31]])
    mask = (ids != 0).astype("int64")
    settings = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clip(0), "max_new_tokens": 8}
    ours, theirs = generate(RolloutEngine(model), model, ids, **settings), model.generate(ids, **settings)
    assert ours[0].tolist() == theirs[0].tolist()


def test_smollm2(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(link_smollm2(tmp_path), dtype="float32")
    model.config.update(ON_A_CPU)
    model.eval()
    with RolloutEngine(model, tokenizer=SMOLLM2).generating(model) as engine:
        assert_serves(engine, model, "The capital of France is", tolerance=1e-3)


@FAMILY
def test_changed_frequencies_are_followed_by_a_new_engine_and_refused_by_an_old_one(name):
    model = tiny_model(name)
    old = RolloutEngine(model)
    model.model.rotary_emb.inv_freq.scale_(0.5)
    with pytest.raises(WeightsError, match="inv_freq"):
        old.update_weights(model)
    with RolloutEngine(model).generating(model) as engine:
        assert_serves(engine, model)
