"""The engine computes what a live model's forward pass computes, whatever its config says, or it raises."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from adapters import adapted
from checks import assert_serves
from layouts import as_paddle, paddle_layout
from tiny import FAMILIES, MOE_FAMILIES, tiny_model
from tiny_vision import vision_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForSequenceClassification, GPT2Config, GPT2LMHeadModel

from rollout import RolloutEngine, RolloutError, WeightsError, receive_weights, send_weights
from rollout.models.hyperparameters import check_hyperparameters, hyperparameters_of
from rollout.models.loader import read_model

paddle = pytest.importorskip("paddle")


def assert_follows(source, model=None):
    engine = RolloutEngine(source, device="cpu", dtype="float32", seed=0)
    engine.update_weights(source)
    assert_serves(engine, model or source)


def serving(model):
    engine = RolloutEngine(model, seed=0)
    engine.update_weights(model)
    return engine


def setting(suffix, **values):
    def change(model):
        modules = [module for name, module in model.named_modules() if name.endswith(suffix)]
        assert modules
        for module in modules:
            for name, value in values.items():
                assert hasattr(module, name)
                setattr(module, name, value)

    return change


def untie(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))


def grow(model):
    for end in (model.model.embed_tokens, model.lm_head):
        end.weight = nn.Parameter(torch.cat([end.weight, end.weight[:40] * 2]))


def prune_mlps(model):
    for mlp in (layer.mlp for layer in model.model.layers):
        mlp.gate_proj.weight, mlp.up_proj.weight = (nn.Parameter(p.weight[:60]) for p in (mlp.gate_proj, mlp.up_proj))
        mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight[:, :60])


def round_frequencies(model):
    model.model.rotary_emb.to(torch.bfloat16)


CHANGES = {
    "untied": ("qwen2", untie, "lm_head apart"),
    "grown": ("llama", grow, "vocab_size: 251 against 211"),
    "pruned": ("llama", prune_mlps, "gate_proj.weight has shape"),
    "layer dropped": ("llama", lambda model: model.model.layers.pop(1), "num_hidden_layers"),
    "layer unused": ("llama", lambda model: setattr(model.config, "num_hidden_layers", 1), "num_hidden_layers"),
    "frequencies": ("llama", lambda model: model.model.rotary_emb.inv_freq.data.mul_(0.5), "inv_freq"),
    "rounded frequencies": ("llama", round_frequencies, "inv_freq.* by rounding"),
    "rotary scale": ("yarn", setting("rotary_emb", attention_scaling=1.5), "attention_scaling"),
    "attention scale": ("qwen3", setting("self_attn", scaling=0.4), "attention scale"),
    "latent attention scale": ("deepseek_v3", setting("self_attn", scaling=0.6), "attention scale"),
    "epsilon": ("qwen3", setting("norm", variance_epsilon=0.1), "rms_norm_eps"),
    "latent epsilon": ("deepseek_v3", setting("_a_layernorm", variance_epsilon=0.5), "norm_eps"),
    "top k": ("qwen3_moe", setting(".gate", top_k=1), "num_experts_per_tok: 1 against 3"),
    "ernie's top k": ("ernie4_5_moe", setting(".gate", top_k=2), "num_experts_per_tok"),
    "granite's top k": ("granitemoe", setting("router", top_k=2), "num_experts_per_tok"),
    "unnormalised": ("qwen3_moe", setting(".gate", norm_topk_prob=False), "norm_topk_prob"),
    "groups": ("deepseek_v3", setting(".gate", num_group=2, topk_group=1), "n_group"),
    "routed scale": ("deepseek_v3", setting(".gate", routed_scaling_factor=1.0), "routed_scaling_factor"),
    "residual": ("granitemoe", setting(tuple("01"), residual_multiplier=0.9), "residual_multiplier"),
    "embedding scale": ("granitemoe", setting("model", embedding_multiplier=1.0), "embedding_multiplier"),
    "logits": ("granitemoe", lambda model: setattr(model.config, "logits_scaling", 3.0), "logits_scaling"),
    "interleaving": ("deepseek_v3", lambda model: setattr(model.config, "rope_interleave", False), "interleaving"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_changed_model_is_followed_by_a_new_engine_and_refused_by_an_old_one(case):
    family, change, message = CHANGES[case]
    model = tiny_model(family)
    engine = serving(model)
    change(model)
    with pytest.raises(WeightsError, match=message):
        engine.update_weights(model)
    assert_serves(engine, tiny_model(family))
    assert_follows(model)


@pytest.mark.parametrize(
    ("family", "edits"),
    [
        ("llama", {"rms_norm_eps": 0.1, "vocab_size": 300, "intermediate_size": 8, "num_hidden_layers": 5}),
        ("llama", {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("qwen2", {"tie_word_embeddings": False, "num_attention_heads": 5, "num_key_value_heads": 1}),
        ("qwen2", {"rope_theta": 50.0}),
        ("qwen3_moe", {"num_experts_per_tok": 1, "norm_topk_prob": False}),
        ("granitemoe", {"attention_multiplier": 1.0, "residual_multiplier": 1.0, "embedding_multiplier": 1.0}),
    ],
)
def test_an_edit_of_the_config_that_the_forward_pass_ignores_changes_nothing(family, edits):
    model = tiny_model(family)
    engine = serving(model)
    model.config.update(edits)
    engine.update_weights(model)
    assert_serves(engine, model)
    assert_follows(model)


@pytest.mark.parametrize("family", [*FAMILIES, *MOE_FAMILIES, "vision"])
def test_an_unchanged_model_gives_exactly_what_its_config_does(family):
    model = vision_model() if family == "vision" else tiny_model(family)
    assert repr(read_model(model).config) == repr(read_model(model.config).config)


def test_a_vision_models_frequencies_are_read_in_both_parts():
    model = vision_model()
    before = read_model(model).config
    engine = serving(model)
    next(model.model.vision_tower.buffers()).mul_(0.5)
    with pytest.raises(WeightsError, match="vision frequencies"):
        engine.update_weights(model)
    model.model.language_model.rotary_emb.inv_freq *= 0.25
    after = read_model(model).config
    assert after.vision.frequencies == pytest.approx(before.vision.frequencies * 0.5)
    assert after.rotary.frequencies == pytest.approx(before.rotary.frequencies * 0.25)


def test_a_head_tied_by_hand_is_one_matrix():
    model = tiny_model("llama")
    engine = serving(model)
    model.lm_head.weight = model.model.embed_tokens.weight
    engine.update_weights(model)
    assert_serves(engine, model)
    assert read_model(model).config.tied_embeddings


def test_two_parameters_over_one_memory_are_still_tied():
    model = tiny_model("qwen2")
    engine = serving(model)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight)
    engine.update_weights(model)
    assert_serves(engine, model)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", setting("1.input_layernorm", variance_epsilon=0.1), "rms_norm_eps is 1e-06 .* 0.1 in layer 1"),
        ("qwen3_moe", setting("2.mlp.gate", top_k=1), "num_experts_per_tok is 3 in layer 0 but 1 in layer 2"),
        ("llama", setting("mlp", act_fn=nn.GELU()), "hidden_act='GELU'"),
        ("granitemoe", setting("experts", act_fn=nn.ReLU()), "hidden_act='ReLU'"),
        ("llama", setting("self_attn", is_causal=False), "is_causal"),
        ("qwen3", setting("1.self_attn", sliding_window=4), "sliding_window"),
        ("qwen3_moe", lambda model: setattr(model.config, "sliding_window", 4), "sliding_window"),
        ("llama", lambda model: model.model.rotary_emb.inv_freq.fill_(torch.nan), "inv_freq must be 6 finite"),
    ],
)
def test_a_change_that_the_engine_cannot_follow_is_refused_by_name(family, change, message):
    model = tiny_model(family)
    engine = serving(model)
    change(model)
    with pytest.raises(RolloutError, match=message):
        RolloutEngine(model)
    with pytest.raises(WeightsError, match=message):
        engine.update_weights(model)
    assert_serves(engine, tiny_model(family))


@pytest.mark.parametrize("form", ["live", "saved"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_theta": 9000.0}, "rope_theta"),
        ({"num_attention_heads": 3, "num_key_value_heads": 1}, "num_attention_heads: 3 against 6"),
        ({"model_type": "ernie4_5", "head_dim": 12, "rope_theta": 1e4, "rms_norm_eps": 1e-6}, "interleaving"),
    ],
)
def test_another_model_with_the_same_shapes_is_refused_here_and_from_another_process(tmp_path, form, change, message):
    engine, source = serving(tiny_model("llama")), tiny_model("llama", seed=1, **change)
    if form == "saved":
        source.save_pretrained(tmp_path)
        source = tmp_path
    with pytest.raises(WeightsError, match=message):
        engine.update_weights(source)
    address = f"ipc://{tmp_path}/engine"
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send_weights, source, address, timeout=30)
        for end in (lambda: engine.update_weights(receive_weights(address, timeout=30)), sent.result):
            with pytest.raises(WeightsError, match=message):
                end()
    assert_serves(engine, tiny_model("llama"))


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": FAMILIES["yarn"]["rope_scaling"] | {"attn_factor": 0.878}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_scaling": {"factor": 4.0}},
        {"sliding_window": 4, "rope_interleaved": True, "dual_chunk_attention_config": {"chunk_size": 4}},
    ],
    ids=str,
)
def test_options_that_transformers_runs_give_what_it_computes(change):
    model = tiny_model("llama", **change)
    engine = RolloutEngine(FAMILIES["llama"] | change, device="cpu", seed=0)
    engine.update_weights(model)
    assert_serves(engine, model)


def test_dynamic_rope_that_a_long_sequence_has_stretched_goes_back():
    model = tiny_model("llama", max_position_embeddings=16, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    model(torch.ones(1, 40, dtype=torch.long))
    assert_follows(model)


def holder(config=None, **children):
    module = nn.ModuleDict(children)
    if config:
        module.config = config
    return module


def critic():
    return AutoModelForSequenceClassification.from_config(tiny_model("qwen2").config)


def with_wrapped_parts(model):
    model.model.layers = nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    model.model = torch.compile(model.model, backend="eager")
    return model


WRAPPERS = {
    "value head first": lambda model: holder(v_head=nn.Linear(72, 1).half(), pretrained_model=model),
    "own config": lambda model: holder(SimpleNamespace(lr=1), actor=model),
    "another model's config": lambda model: holder(tiny_model("qwen3").config, actor=model),
    "critic first": lambda model: holder(value_model=critic(), policy=model),
    "held twice": lambda model: holder(policy=model, lm_head=model.lm_head, backbone=model.model, again=model),
    "nested": lambda model: torch.compile(nn.DataParallel(holder(a=holder(b=torch.compile(model))))),
    "wrapped parts": lambda model: with_wrapped_parts(copy.deepcopy(model)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_policy_is_found_inside_any_wrapper(wrapper):
    model = tiny_model("llama")
    setting("norm", variance_epsilon=0.1)(model)
    wrapped = WRAPPERS[wrapper](model)
    assert read_model(wrapped).dtype == "float32"
    assert_follows(wrapped, model)


def test_an_adapted_policy_is_found_beside_its_value_head():
    model = adapted("qwen2", modules_to_save=["lm_head", "norm"])
    assert_follows(nn.DataParallel(holder(v_head=nn.Linear(100, 1), pretrained_model=model)), model)


def test_a_wrapper_with_two_language_models_names_both():
    model = tiny_model("llama")
    both = nn.DataParallel(holder(reference=tiny_model("llama", seed=1), policy=model))
    with pytest.raises(RolloutError, match=r"module\.reference and module\.policy"):
        RolloutEngine(both)
    with pytest.raises(WeightsError, match=r"module\.reference and module\.policy"):
        serving(model).update_weights(both)


def test_what_is_no_policy_is_named():
    with pytest.raises(WeightsError, match=r"no tensor score\.weight"):
        serving(tiny_model("qwen2")).update_weights(critic())
    with pytest.raises(RolloutError, match=r"model_type .* 'gpt2'"):
        RolloutEngine(nn.DataParallel(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12, vocab_size=9))))


def test_a_pipeline_of_one_stage_is_a_source_like_any_other(monkeypatch):
    """As PaddleFormers leaves a PaddleFleet model: numbered layers, renamed in its state dict, and two configs."""
    from paddle.distributed.fleet.meta_parallel import PipelineLayer

    monkeypatch.setattr(paddle.distributed.ParallelEnv, "device_id", 0)  # which a build for the CPU lacks
    model = tiny_model("qwen3")
    embedding = paddle.nn.LayerDict({"embed_tokens": paddle.nn.Embedding(2077, 56)})
    pipeline = PipelineLayer([paddle.nn.LayerDict({"embedding": embedding})], num_stages=1)
    pipeline.config, pipeline.config_to_save = SimpleNamespace(model_type="qwen3"), model.config
    pipeline.state_dict = lambda: as_paddle(paddle_layout(model, fused_mlp="up_gate_proj"))
    assert_follows(pipeline, model)
    assert_follows(paddle.nn.LayerDict({"value": paddle.nn.Linear(56, 1), "actor": pipeline}), model)


@pytest.mark.parametrize("value", [None, "x", [[1], []], {"a": 1}, 10**400, [1.0]])
def test_nonsense_from_a_sender_is_a_difference(value):
    ours = hyperparameters_of(read_model(MOE_FAMILIES["deepseek_v3"]).config) | {"padding_idx": 3, "tied": True}
    for name in ours:
        with pytest.raises(WeightsError, match="logprobs would differ"):
            check_hyperparameters(ours, {name: value, "saved": True})
