"""Configs, rotary frequencies, and what the engine takes from where a model came from."""

import gc
import json
import re
import weakref

import numpy as np
import pytest
import torch
from tiny import FAMILIES, MOE_FAMILIES, tiny_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from rollout import RolloutError
from rollout.models.decoder import Decoder
from rollout.models.loader import checkpoint_folder, read_model
from rollout.models.registry import parse_config
from rollout_kernels.interface.device import CPU
from rollout_kernels.interface.layers import MoEWeights
from rollout_kernels.interface.ranks import Ranks

LLAMA, QWEN = FAMILIES["llama"], FAMILIES["qwen2"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = FAMILIES["llama3"]["rope_scaling"]


def on_meta_device(raw):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(raw))))


def transformers_rotary(model):
    return type(model.model.rotary_emb)(model.config)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "ernie4_5", *MOE_FAMILIES])
def test_absent_fields_take_the_familys_defaults(family):
    sizes = {"hidden_size": 384, "intermediate_size": 40, "num_attention_heads": 64, "vocab_size": 9}
    raw = {"model_type": family, "num_hidden_layers": 4, **sizes}
    model, config = on_meta_device(raw), parse_config(raw)
    assert config.kv_heads == (1 if config.mla else model.config.num_key_value_heads)
    assert config.head_dim == getattr(model.model.layers[0].self_attn, "qk_rope_head_dim" if config.mla else "head_dim")
    assert config.norm_eps == model.config.rms_norm_eps
    assert config.max_positions == model.config.max_position_embeddings
    size = model.num_parameters() + sum(buffer.numel() for name, buffer in model.named_buffers() if "_bias" in name)
    assert sum(np.prod(weight.shape) for weight in Decoder(config, Ranks()).weights) == size
    np.testing.assert_allclose(config.rotary.frequencies, transformers_rotary(model).inv_freq, rtol=3e-7)
    assert (config.moe and config.moe.top_k) == getattr(model.config, "num_experts_per_tok", None)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("qwen3_moe", {"mlp_only_layers": list(range(7))}),
        ("ernie4_5_moe", {"moe_layer_start_index": 0, "moe_num_shared_experts": 0}),
        ("ernie4_5_moe", {"moe_layer_start_index": 2, "moe_layer_end_index": 5, "moe_layer_interval": 2}),
        ("ernie4_5_moe", {"num_experts": 8}),
        ("granitemoe", {}),
    ],
)
def test_the_sparse_layers_are_those_of_transformers(family, change):
    raw = MOE_FAMILIES[family] | {"num_hidden_layers": 7} | change
    model = on_meta_device(raw)
    sparse = [any("experts" in name for name in layer.state_dict()) for layer in model.model.layers]
    for fields in (raw, model.config.to_dict()):
        decoder = Decoder(parse_config(fields), Ranks())
        assert [isinstance(layer.mlp, MoEWeights) for layer in decoder.layers] == sparse
        assert sum(np.prod(weight.shape) for weight in decoder.weights) == model.num_parameters()
        assert (decoder.spec("float32", 9, 1).moe is not None) == any(sparse)


def test_ernies_router_and_its_bias_stay_in_float32():
    weights = Decoder(parse_config(MOE_FAMILIES["ernie4_5_moe"]), Ranks()).weights
    kept = {weight.name.split(".mlp.")[1] for weight in weights if weight.dtype == "float32"}
    assert kept == {"gate.weight", "gate.moe_statics.e_score_correction_bias"}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 3},
        LLAMA3 | {"original_max_position_embeddings": 8192},
        YARN,
        {"type": "yarn", "factor": 2.5},
        YARN | {"factor": None},
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"attention_factor": 1.3},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.1},
    ],
)
def test_rotary_equals_transformers_from_both_config_formats(scaling):
    old = LLAMA | {"head_dim": 80, "max_position_embeddings": 12288, "rope_theta": 5e5, "rope_scaling": scaling}
    model = on_meta_device(old)
    new, expected = model.config.to_dict(), transformers_rotary(model)
    assert "rope_parameters" in new and "rope_theta" not in new
    for raw in (old, new):
        rotary = parse_config(raw).rotary
        assert rotary.frequencies.dtype == np.float32
        np.testing.assert_allclose(rotary.frequencies, expected.inv_freq, rtol=1e-6)
        assert rotary.scale == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(("stated", "usable"), [(4096, 16384), (16384, 16384), (20000, 20000)])
def test_yarn_extends_the_context(stated, usable):
    assert parse_config(LLAMA | {"max_position_embeddings": stated, "rope_scaling": YARN}).max_positions == usable


WINDOW = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"model_type": None}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"alibi": True}, "alibi"),
        ({"is_causal": False}, "is_causal"),
        (WINDOW, "sliding_window"),
        (WINDOW | {"max_window_layers": 2, "layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "rope_scaling.type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}, "rope_scaling.high_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters.rope_theta"),
        ({"rope_scaling_type": "ntk", "rope_scaling_factor": 2.0}, "rope_scaling_type"),
        ({"rope_scaling": YARN, "paddlenlp_version": "3.0.0b4"}, "rope_scaling.rope_type"),
        ({"use_long_sequence_strategies": True}, "use_long_sequence_strategies"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config"),
        ({"quantization_config": {"weight_quantize_algo": "nf4"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "1100"}, "vocab_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"intermediate_size": True}, "intermediate_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
    ],
)
def test_a_field_that_is_wrong_or_not_implemented_is_refused_by_name(change, field):
    with pytest.raises(RolloutError, match=re.escape(field)):
        parse_config(QWEN | change)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 13}),
        ("qwen3_moe", {"num_experts": 0}),
        ("qwen3_moe", {"mlp_only_layers": "1"}),
        ("qwen3_moe", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 3}),
        ("ernie4_5_moe", {"use_bias": True}),
        ("ernie4_5_moe", {"moe_num_experts": [20, 20]}),
        ("ernie4_5_moe", {"moe_norm_min": 0.1}),
        ("ernie4_5_moe", {"scoring_func": "sigmoid"}),
        ("ernie4_5_moe", {"moe_group_experts": True}),
        ("granitemoe", {"logits_scaling": 0}),
    ],
)
def test_a_mixture_that_is_wrong_or_not_implemented_is_refused_by_name(family, change):
    with pytest.raises(RolloutError, match=f"field {next(iter(change))}"):
        parse_config(MOE_FAMILIES[family] | change)


@pytest.mark.parametrize(
    "change",
    [
        WINDOW | {"use_sliding_window": False},
        WINDOW | {"sliding_window": 512},
        WINDOW | {"sliding_window": None},
        WINDOW | {"max_window_layers": 2},
        WINDOW | {"layer_types": ["full_attention"] * 2},
        {"quantization_config": {"weight_quantize_algo": None, "weight_blocksize": 64}},
        {"rope_scaling_type": None, "rope_scaling_factor": 1.0, "alibi": False, "rope_scaling": None},
    ],
)
def test_a_feature_that_changes_nothing_is_accepted(change):
    assert parse_config(QWEN | change).max_positions == 512


@pytest.mark.parametrize(
    "parameters",
    [{"rope_type": "default", "rope_theta": 1e6}, {"rope_type": "linear", "factor": 2.0}, YARN | {"factor": 2}],
)
def test_rope_scaling_pasted_beside_rope_parameters_is_an_error_that_names_both(parameters):
    with pytest.raises(RolloutError, match=r"rope_scaling=.* and rope_parameters="):
        parse_config(LLAMA | {"rope_parameters": parameters, "rope_scaling": YARN})


def test_rope_scaling_that_loses_nothing_of_rope_parameters_is_read():
    expected = parse_config(QWEN | {"rope_scaling": YARN}).rotary.frequencies
    for parameters in (YARN | {"rope_theta": 1e6}, {"rope_type": "default", "rope_theta": 1e6}):
        config = parse_config(QWEN | {"rope_scaling": YARN, "rope_parameters": parameters})
        np.testing.assert_array_equal(config.rotary.frequencies, expected)


# As deepseek-ai publishes it for V3 and R1, less the fields that only name code.
DEEPSEEK_V3 = json.loads("""{"attention_bias": false, "attention_dropout": 0.0, "bos_token_id": 0, "eos_token_id": 1,
"ep_size": 1, "first_k_dense_replace": 3, "hidden_act": "silu", "hidden_size": 7168, "intermediate_size": 18432,
"kv_lora_rank": 512, "max_position_embeddings": 163840, "model_type": "deepseek_v3", "moe_intermediate_size": 2048,
"moe_layer_freq": 1, "n_group": 8, "n_routed_experts": 256, "n_shared_experts": 1, "norm_topk_prob": true,
"num_attention_heads": 128, "num_experts_per_tok": 8, "num_hidden_layers": 61, "num_key_value_heads": 128,
"num_nextn_predict_layers": 1, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
"quantization_config": {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8",
"weight_block_size": [128, 128]}, "rms_norm_eps": 1e-06, "rope_scaling": {"beta_fast": 32, "beta_slow": 1, "factor": 40,
"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096, "type": "yarn"}, "rope_theta": 10000,
"routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "tie_word_embeddings": false, "topk_group": 4,
"topk_method": "noaux_tc", "torch_dtype": "bfloat16", "transformers_version": "4.46.3", "v_head_dim": 128,
"vocab_size": 129280}""")


def test_the_published_deepseek_v3_config():
    model = on_meta_device(DEEPSEEK_V3)
    for config in map(parse_config, (DEEPSEEK_V3, model.config.to_dict())):
        size = sum(np.prod(weight.shape) for weight in Decoder(config, Ranks()).weights)
        assert size == model.num_parameters() + 58 * 256  # the correction biases are buffers
        assert (config.max_positions, config.prediction_layers) == (163840, 1)
        assert config.scales.attention * 192**-0.5 == pytest.approx(model.model.layers[0].self_attn.scaling)
        np.testing.assert_allclose(config.rotary.frequencies, transformers_rotary(model).inv_freq, rtol=1e-6)


@pytest.mark.parametrize(
    ("stamps", "epsilons"),
    [
        (["paddlenlp"], (1e-6, 1e-6)),
        (["paddleformers"], (1e-3, 1e-3)),
        (["paddlenlp", "transformers"], (1e-3, 1e-6)),
        ([], (1e-3, 1e-6)),
    ],
)
def test_deepseeks_norms_read_rms_norm_eps_as_in_the_library_that_wrote_the_config(stamps, epsilons):
    config = parse_config(MOE_FAMILIES["deepseek_v3"] | {f"{name}_version": "1" for name in stamps})
    assert (config.norm_eps, config.mla.norm_eps) == epsilons


def test_ernie_vl_as_paddleformers_configures_it():
    flat = MOE_FAMILIES["ernie4_5_moe"] | {"model_type": "ernie4_5_moe_vl", "moe_intermediate_size": [22, 26]}
    flat |= {"moe_use_hard_gate": True, "freq_allocation": 3, "spatial_conv_size": 2, "mm_vocab_size": 0}
    assert parse_config(flat).vision.spatial_pairs == 6
    wrong = {"moe_use_hard_gate": False, "spatial_conv_size": 1, "mm_vocab_size": 8, "moe_use_token_type_bias": True}
    for field, value in wrong.items():
        with pytest.raises(RolloutError, match=field):
            parse_config(flat | {field: value})
    with pytest.raises(RolloutError, match="freq_allocation"):
        parse_config(flat | {"rope_scaling": {"mrope_section": [2, 2, 5]}})


@pytest.fixture
def tokenizer():
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(["?", "a", "b", "c", "d", "end"])}, "?"))
    words.pre_tokenizer = Whitespace()
    fast = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="?")
    fast("a b c", truncation=True, padding="max_length", max_length=2)
    return fast


@pytest.fixture
def folder(tmp_path, tokenizer):
    model = tiny_model("llama")
    model.generation_config.eos_token_id = [2, 4]
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "load", [str, lambda path: path, AutoConfig.from_pretrained, AutoModelForCausalLM.from_pretrained]
)
def test_tokenizer_and_end_tokens_come_from_where_the_model_did(folder, load):
    info = read_model(load(folder))
    assert info.eos_token_ids == (2, 4, 5)
    assert info.tokenizer.encode("a b c").ids == [1, 2, 3]
    assert info.dtype == "bfloat16"


def test_tokens_that_only_the_tokenizers_config_lists_are_added_as_in_transformers(folder):
    path = folder / "tokenizer_config.json"
    added = {"7": {"content": "<b>", "special": True}, "6": {"content": "<a>", "special": False}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added, "eos_token": "<b>"}))
    info, text = read_model(folder), "a <a> <b>"
    assert info.tokenizer.encode(text).ids == AutoTokenizer.from_pretrained(folder).encode(text) == [1, 6, 7]
    assert info.eos_token_ids == (2, 4, 7)
    path.write_text(json.dumps({"eos_token": "<b>"}))
    with pytest.warns(UserWarning, match="'<b>' is not in its vocabulary"):
        assert read_model(folder).eos_token_ids == (2, 4)


def test_a_model_whose_folder_is_gone_has_no_tokenizer(folder):
    config = AutoConfig.from_pretrained(folder)
    config.name_or_path = folder / "moved"
    with pytest.warns(UserWarning, match="moved"):
        assert read_model(config).tokenizer is None


def test_a_given_tokenizer_is_copied_without_its_truncation(tokenizer, folder):
    for given, ends in ((tokenizer, (2, 5)), (tokenizer.backend_tokenizer, (2,)), (folder, (2, 5))):
        info = read_model(LLAMA, given)
        assert info.tokenizer.encode("a b c").ids == [1, 2, 3]
        assert info.tokenizer.encode("a").ids == [1]
        assert info.eos_token_ids == ends
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 2


def test_given_end_tokens_replace_the_saved_ones(folder):
    assert read_model(folder, eos_token_ids=np.array([3, 3, 1])).eos_token_ids == (3, 1)
    assert read_model(folder, eos_token_ids=[]).eos_token_ids == ()
    assert read_model(LLAMA | {"eos_token_id": 151643}).eos_token_ids == ()
    for wrong in ([211], [-1], "</s>", [2.0]):
        with pytest.raises(RolloutError, match="eos_token_ids"):
            read_model(folder, eos_token_ids=wrong)


def test_only_a_limit_from_a_tokenizer_that_was_not_given_is_a_guess(folder, tokenizer):
    assert read_model(folder, eos_token_ids=[]).vocab_limit_is_guess
    for given in ({"tokenizer": tokenizer}, {"vocab_limit": 6}):
        assert not read_model(folder, eos_token_ids=[], **given).vocab_limit_is_guess
    assert not read_model(LLAMA).vocab_limit_is_guess


def test_a_wrapped_model_gives_its_matrices_dtype_and_is_not_kept():
    model = tiny_model("llama").half()
    model.model.norm.float()
    info, alive = read_model(torch.nn.DataParallel(model)), weakref.ref(model)
    del model
    gc.collect()
    assert (info.dtype, info.device, info.tokenizer, alive()) == ("float16", CPU, None, None)


def test_a_model_without_memory_still_gives_its_config():
    info = read_model(on_meta_device(LLAMA))
    assert (info.config.vocab_size, info.device) == (211, None)


def test_a_hub_id_gives_config_and_tokenizer():
    info = read_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert info.config.layers == 30
    assert info.eos_token_ids == (info.tokenizer.token_to_id("<|im_end|>"),)


@pytest.mark.parametrize("read", [read_model, checkpoint_folder, lambda where: read_model(LLAMA, where)])
def test_a_missing_folder_is_called_that(tmp_path, read):
    for where in (tmp_path / "gone", str(tmp_path / "gone"), "./runs/gone"):
        with pytest.raises(RolloutError, match=r"gone' is not a folder$"):
            read(where)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(RolloutError, match=f"/{name}"):
        read_model(folder)


def test_arguments_of_the_wrong_kind_are_refused(tmp_path):
    for arguments, message in (
        ((tmp_path,), "no config.json"),
        ((None,), "not NoneType"),
        ((torch.nn.Linear(1, 1),), "Linear has no config"),
        ((LLAMA, tmp_path), "no tokenizer.json"),
        ((LLAMA, object()), "fast tokenizer"),
    ):
        with pytest.raises(RolloutError, match=message):
            read_model(*arguments)
