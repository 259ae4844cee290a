"""Real PaddleNLP models, against their own forward pass. This environment has NumPy 1.26 and no PyTorch."""

import functools

import paddle
import pytest
from paddle_models import PROMPT, SMOLLM2, assert_serves, link_smollm2, randomised
from paddlenlp.transformers import (
    AutoModelForCausalLM,
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PretrainedTokenizerFast,
    Qwen2Config,
    Qwen2ForCausalLM,
)
from tiny import FAMILIES, MOE_FAMILIES
from tokenizers import Tokenizer, models, pre_tokenizers

from rollout import RolloutEngine, RolloutError, SamplingParams

CLASSES = {"llama": (LlamaConfig, LlamaForCausalLM), "qwen2": (Qwen2Config, Qwen2ForCausalLM)}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def tiny_model(name, **overrides):
    fields = FAMILIES[name] | overrides
    config_class, model_class = CLASSES[fields.pop("model_type")]
    return randomised(model_class(config_class(**fields)))


@pytest.mark.parametrize("name", ["llama", "llama3", "qwen2"])
@pytest.mark.parametrize("fusion", [{}, FUSED], ids=["split", "fused"])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_live_and_saved_models(tmp_path, name, fusion, tied):
    model = tiny_model(name, tie_word_embeddings=tied, **fusion)
    engine = RolloutEngine(model)
    for source in (model, iter(model.named_parameters())):
        with engine.generating(source):
            assert_serves(engine, model)
    model.save_pretrained(str(tmp_path), safe_serialization=True, max_shard_size="150KB")
    assert_serves(RolloutEngine.from_pretrained(tmp_path, device="cpu"), model)


def test_a_model_whose_matrices_are_all_square():
    model = tiny_model("llama", num_key_value_heads=6, intermediate_size=72, vocab_size=72)
    engine = RolloutEngine(model)
    engine.update_weights(model)
    assert_serves(engine, model)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_an_embedding_with_a_padding_idx(name):
    model = tiny_model(name, tie_word_embeddings=True)
    model.get_input_embeddings()._padding_idx = PROMPT[1]  # as PaddleFormers' Llama has
    engine = RolloutEngine(model)
    engine.update_weights(model)
    assert_serves(engine, model)


@pytest.mark.parametrize("change", [{}, {"n_shared_experts": None, "q_lora_rank": None}])
def test_deepseek_v3_with_its_prediction_layer(tmp_path, change):
    """PaddleNLP's forward pass fails on a CPU, so the reference is the same weights as transformers holds them."""
    fields = MOE_FAMILIES["deepseek_v3"] | {"rope_scaling": None, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
    fields |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True} | change
    fields |= {"routed_scaling_factor": 2.5}
    model = randomised(DeepseekV3ForCausalLM(DeepseekV3Config(**fields)))
    model.save_pretrained(str(tmp_path), safe_serialization=True)
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items() if ".layers.3." not in name}
    state = {name.replace("deepseek_v3.", "model."): a if "embed" in name else a.T for name, a in state.items()}
    logprobs = []
    for config, source in (fields | {"rms_norm_eps": 1e-6}, state), (model, model), (tmp_path, tmp_path):
        with RolloutEngine(config, device="cpu").generating(source) as engine:
            logprobs.append(engine.generate([PROMPT], SamplingParams(max_tokens=6, seed=0))[0].logprobs.tolist())
    assert logprobs[0] == logprobs[1] == logprobs[2]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("tensors", [None, "np", "pd"])
def test_a_padded_batch_needs_the_mask_that_paddlenlp_leaves_out_by_default(side, tensors):
    words = Tokenizer(models.WordLevel({"<pad>": 0, "a": 1, "b": 2}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PretrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", padding_side=side)
    encode = functools.partial(tokenizer, ["a b", "b"], padding=True, return_tensors=tensors)
    with RolloutEngine(FAMILIES["llama"], device="cpu", tokenizer=tokenizer).session() as session:
        with pytest.raises(RolloutError, match="return_attention_mask=True"):
            session.submit(encode())
        session.submit(encode(return_attention_mask=True))
        assert [sample.prompt_ids for sample in session.abort()] == [[1, 2], [2]]


def test_an_optimiser_step_reaches_the_engine():
    model = tiny_model("qwen2", **FUSED)
    engine, optimiser = RolloutEngine(model), paddle.optimizer.AdamW(0.01, parameters=model.parameters())
    engine.update_weights(model)
    model(paddle.to_tensor([PROMPT]), return_dict=True).logits.square().mean().backward()
    optimiser.step()
    engine.update_weights(model)
    assert_serves(engine, model)


def test_bfloat16_weights_live_and_saved(tmp_path):
    model, rounded = tiny_model("llama"), tiny_model("llama")
    for parameter in rounded.parameters():
        parameter.set_value(parameter.astype("bfloat16").astype("float32"))
    model.to(dtype="bfloat16")
    model.save_pretrained(str(tmp_path), safe_serialization=True)
    engine = RolloutEngine(model)
    for source in (model, tmp_path):
        with engine.generating(source):
            assert_serves(engine, rounded)


def test_the_default_save_format_is_a_pickle_and_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(str(tmp_path))
    with pytest.raises(RolloutError, match="pdparams is a pickle"):
        RolloutEngine.from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize(
    "fields",
    [
        {"alibi": True},
        {"rope_scaling_type": "linear", "rope_scaling_factor": 2.0},
        {"rope_scaling": FAMILIES["yarn"]["rope_scaling"]},
        {"quantization_config": {"weight_quantize_algo": "weight_only_int8"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_features_that_would_part_engine_and_trainer_are_refused(fields):
    with pytest.raises(RolloutError, match=next(iter(fields))):
        RolloutEngine(LlamaConfig(**fields), device="cpu")


def test_smollm2(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(link_smollm2(tmp_path), dtype="float32", convert_from_torch=True)
    model.eval()
    engine = RolloutEngine(model, tokenizer=SMOLLM2)
    with engine.generating(model):
        assert_serves(engine, model, "The capital of France is", tolerance=1e-3)


def test_a_changed_model_is_followed_inside_a_wrapper_and_refused_by_an_older_engine():
    model = tiny_model("llama", tie_word_embeddings=False)
    old = RolloutEngine(model)
    model.config.rope_theta, model.config.tie_word_embeddings = 50.0, True  # which the forward pass no longer reads
    old.update_weights(model)
    assert_serves(old, model)
    del model.llama.layers[1]
    for layer in model.sublayers():
        if hasattr(layer, "variance_epsilon"):
            layer.variance_epsilon = 0.1
    wrapped = paddle.nn.LayerDict({"value_head": paddle.nn.Linear(72, 1), "actor": model})
    with pytest.raises(RolloutError, match="num_hidden_layers"):
        old.update_weights(wrapped)
    with RolloutEngine(wrapped).generating(wrapped) as engine:
        assert_serves(engine, model)
