"""Folders load as transformers loads them, and a loaded model finds the tokenizer that it was saved with."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
from adapters import adapted
from checks import assert_serves
from layouts import arrays, saved
from tiny import FAMILIES, tiny_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout import RolloutEngine, RolloutError, SamplingParams, WeightsError, receive_weights, send_weights
from rollout.models.loader import read_model

pytest.importorskip("paddle")
HEAD = "lm_head.weight"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_loads_as_in_transformers(folder):
    engine = RolloutEngine.from_pretrained(folder, device="cpu", seed=0)
    assert_serves(engine, AutoModelForCausalLM.from_pretrained(folder).eval())
    return engine


ADAPTERS = {
    "plain": ("llama", {}),
    "patterns": ("qwen3", {"use_rslora": True, "rank_pattern": {"v_proj": 9}, "alpha_pattern": {"1.mlp.up_proj": 1}}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved tied head": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "tied embedding": ("qwen2", {"target_modules": ["embed_tokens"]}),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_beside_its_base_model_is_merged(tmp_path, case):
    family, options = ADAPTERS[case]
    tiny_model(family).save_pretrained(tmp_path)
    model = adapted(family, **options)
    model.save_pretrained(tmp_path)
    assert_serves(RolloutEngine.from_pretrained(tmp_path, device="cpu"), model)
    if "modules_to_save" not in options:  # which transformers 5.17 fills with random numbers
        assert_loads_as_in_transformers(tmp_path)


def test_an_adapter_alone_brings_the_base_model_that_it_names_and_can_be_sent(tmp_path):
    base = tiny_model("llama")
    base.lm_head.weight.data[150:] = 0  # padding
    base.save_pretrained(tmp_path / "base", max_shard_size="100KB")
    words(150).save_pretrained(tmp_path / "base")
    model = adapted()
    model.lm_head.weight.data[150:] = 0
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    engine = assert_loads_as_in_transformers(tmp_path / "adapter")
    assert read_model(tmp_path / "adapter").vocab_limit == 150
    engine.update_weights(tmp_path / "base")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(send_weights, tmp_path / "adapter", f"ipc://{tmp_path}/engine", timeout=30)
        engine.update_weights(receive_weights(f"ipc://{tmp_path}/engine", timeout=30))
    assert_serves(engine, model)


@pytest.mark.parametrize(
    "change", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"lora_alpha": "8"}, {}]
)
def test_a_saved_adapter_that_cannot_be_merged_is_refused_by_name(tmp_path, change):
    tiny_model("llama").save_pretrained(tmp_path)
    adapted().save_pretrained(tmp_path, safe_serialization=bool(change))
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(WeightsError, match=next(iter(change), "pickles")):
        RolloutEngine.from_pretrained(tmp_path, device="cpu")


def test_a_saved_head_unties_a_config_only_if_it_differs_from_the_embedding(tmp_path):
    model = tiny_model("qwen2")
    model.config.save_pretrained(tmp_path)
    state = arrays(model)
    engine = assert_loads_as_in_transformers(saved(state, tmp_path, format="pt"))
    assert read_model(tmp_path).config.tied_embeddings
    state[HEAD][-50:] *= 3
    assert_loads_as_in_transformers(saved(state, tmp_path, format="pt"))
    with pytest.raises(WeightsError, match="lm_head apart"):
        engine.update_weights(tmp_path)
    assert_serves(engine, model)


@pytest.mark.parametrize(("size", "file"), [("1GB", "model.safetensors"), ("100KB", "model.safetensors.index.json")])
def test_a_checkpoints_file_gives_its_tensors_without_its_config(tmp_path, size, file):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size=size)
    engine = RolloutEngine(FAMILIES["llama"] | {"rope_theta": 500.0}, device="cpu")
    engine.update_weights(tmp_path / file)
    assert_serves(engine, tiny_model("llama", rope_theta=500.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_engine_built_from_a_cast_model_takes_that_models_checkpoint(tmp_path, dtype):
    model = tiny_model("qwen2").to(dtype).float()
    model.save_pretrained(tmp_path)
    engine = RolloutEngine(model)
    engine.update_weights(tmp_path)
    assert_serves(engine, model)


def words(count, **options):
    vocabulary = WordLevel({f"w{index}": index for index in range(count)}, "w0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), **options)


def loaded(folder, tokens):
    """It has 211 rows."""
    tiny_model("llama").save_pretrained(folder)
    words(tokens).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def test_an_added_end_token_is_drawn_and_ends_the_sample(tmp_path):
    model = loaded(tmp_path, 211)
    model.resize_token_embeddings(212, mean_resizing=False)
    model.generation_config.eos_token_id = 211
    with torch.no_grad():
        model.lm_head.weight[211] = model.model(torch.tensor([[5]])).last_hidden_state[0, 0]
    with pytest.warns(UserWarning, match="from id 211"):
        engine = RolloutEngine(model)
    engine.update_weights(model)
    assert list(engine.generate([[5]], SamplingParams(max_tokens=3))[0].token_ids) == [211]


@pytest.mark.filterwarnings("ignore:The model has tokens")
@pytest.mark.parametrize(
    ("tokens", "rows", "end", "limit"),
    [
        (211, 214, 2, 214),
        (150, 153, 2, 153),  # added within the padding, which resizing to the tokenizer's length cut off
        (150, 211, 2, 150),
        (150, 211, 150, 151),  # and without resizing
        (211, 256, 2, 211),
        (211, 256, 213, 214),
        (150, 100, 2, 100),
    ],
)
def test_the_limit_covers_added_tokens_and_no_padding(tmp_path, tokens, rows, end, limit):
    model = loaded(tmp_path, tokens)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.config.eos_token_id = end
    info = read_model(model)
    assert (info.vocab_limit, info.vocab_limit_is_guess) == (limit, limit < rows)
    assert end in info.eos_token_ids


def test_an_end_token_that_cannot_be_drawn_raises(tmp_path):
    model = loaded(tmp_path, 150)
    for options in (
        {"eos_token_ids": [160]},
        {"vocab_limit": 2},
        {"tokenizer": words(150), "eos_token_ids": [150]},
        {"tokenizer": words(211, eos_token="<end>")},
    ):
        with pytest.raises(RolloutError, match="can never be sampled"):
            read_model(model, **options)
    model.generation_config.eos_token_id = 211
    with pytest.raises(RolloutError, match=r"211 \(the generation config's"):
        read_model(model)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Adds a revision of org/model to an offline cache of the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add(commit, tokens, name):
        repository = tmp_path / "models--org--model"
        loaded(repository / "snapshots" / commit, tokens)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / name).write_text(commit)

    return add


@pytest.mark.parametrize("recorded", [True, False], ids=["as loaded", "without _commit_hash"])
def test_a_pinned_revision_never_gets_mains_tokenizer(tmp_path, cache, recorded):
    cache("a" * 40, 150, "v1")
    model = AutoModelForCausalLM.from_pretrained("org/model", revision="v1", cache_dir=tmp_path)
    if not recorded:
        vars(model.config).pop("_commit_hash", None)
    assert read_model(model).vocab_limit == 150
    cache("b" * 40, 150, "v2")
    assert read_model(model).vocab_limit == 150
    cache("0" * 40, 170, "main")
    if hasattr(model.config, "_commit_hash"):
        assert read_model(model).vocab_limit == 150
        return
    with pytest.raises(RolloutError, match=r"which revision of org/model .* pass tokenizer=$"):
        read_model(model)
    assert read_model(model, words(150)).vocab_limit == 150
    shutil.rmtree(tmp_path / "models--org--model")
    with pytest.warns(UserWarning, match="shows no revision"):
        assert read_model(model).tokenizer is None
