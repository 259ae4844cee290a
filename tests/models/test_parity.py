"""Logprobs against transformers on the same weights."""

import numpy as np
import pytest
import torch
from checks import assert_on_policy, logprob_errors, random_prompts, tokens
from conftest import HAS_GPU
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tiny import FAMILIES, MOE_FAMILIES, reference_logprobs, tiny_model
from transformers import AutoModelForCausalLM

from rollout import RolloutEngine, SamplingParams
from rollout_examples.workloads import SHAPES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("family", FAMILIES | MOE_FAMILIES)
def test_every_family_matches_through_a_swap_and_a_sleep(family, anywhere):
    first, second = tiny_model(family), tiny_model(family, seed=1)
    engine = RolloutEngine(first, seed=0, **anywhere)
    prompts = random_prompts([19, 1])
    params = [SamplingParams(n=2, max_tokens=2, ignore_eos=True), SamplingParams(max_tokens=2, ignore_eos=True)]
    engine.update_weights(first)
    assert_on_policy(first, engine.generate(prompts, params))
    engine.update_weights(second)
    engine.sleep(keep_weights=True)
    assert_on_policy(second, engine.generate(prompts, params))


@pytest.mark.parametrize("family", FAMILIES | MOE_FAMILIES)
def test_ragged_groups_match_across_pages(family, native):
    model = tiny_model(family)
    engine = RolloutEngine(model, seed=0, **native)
    prompts = random_prompts([1, 2, 16, 17, 18, 33, 130, 400])
    with engine.generating(model):
        samples = engine.generate(prompts, SamplingParams(n=4, max_tokens=[1, 16, 17, 70], ignore_eos=True))
    assert [len(sample.token_ids) for sample in samples] == [1, 16, 17, 70] * 8
    assert_on_policy(model, samples)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_later_turns_match_across_page_borders(family, anywhere):
    """Few steps, so that the CUDA kernels' interpreter runs it too."""
    model = tiny_model(family, num_hidden_layers=2, first_k_dense_replace=2)
    params = SamplingParams(n=2, max_tokens=2, ignore_eos=True)
    with RolloutEngine(model, seed=0, **anywhere).generating(model) as engine:
        samples = engine.generate(random_prompts([17, 34]), params)
        replies = random_prompts([12, 13, 14, 30], seed=1)
        assert_on_policy(model, engine.generate([s.extend(ids) for s, ids in zip(samples, replies, strict=True)]))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_long_prompts_and_large_batches_match(family, native):
    """More tokens than a prefill step takes, and more rows than the sampler takes at a time."""
    model = tiny_model(family, max_position_embeddings=16384)
    engine = RolloutEngine(model, seed=0, **native)
    prompts = random_prompts([9000, 700, 5])
    params = [SamplingParams(n=n, max_tokens=3, ignore_eos=True) for n in (2, 70, 600)]
    with engine.generating(model):
        samples = engine.generate(prompts, params)
    assert_on_policy(model, [*samples[:2], *samples[2::17]])


def test_latent_attention_matches_without_a_query_latent_or_expert_groups(anywhere):
    changes = {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}
    model = tiny_model("deepseek_v3", num_hidden_layers=2, n_shared_experts=2, rope_scaling=None, **changes)
    engine = RolloutEngine(model, seed=0, **anywhere)
    with engine.generating(model):
        assert_on_policy(model, engine.generate(random_prompts([4]), SamplingParams(n=2, max_tokens=2)))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [12, 128])
def test_latent_attention_of_full_width_matches(heads):
    """Hopper has its own kernels for this width. No experts, whose choice rounding could tip."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= {"hidden_size": 1024, "q_lora_rank": 512, "num_attention_heads": heads, "num_key_value_heads": heads}
    model = tiny_model("deepseek_v3", **sizes, first_k_dense_replace=3, max_position_embeddings=4096).cuda()
    engine = RolloutEngine(model, seed=0, dtype="float16")
    params = [
        SamplingParams(n=n, max_tokens=most, ignore_eos=True) for n, most in ((150, 3), (5, 80), (1, 300), (1, 9))
    ]
    with engine.generating(model):
        samples = engine.generate(random_prompts([70, 1500, 700, 1]), params)
        samples = [*samples[140:], *engine.generate(samples[-1].extend(range(100)))]
    assert_on_policy(model, samples, tolerance=0.05)


def test_half_precision_products_and_split_attention_match(cuda):
    """float16, because Triton's interpreter cannot multiply bfloat16."""
    model = tiny_model("llama", num_hidden_layers=1, num_key_value_heads=1, intermediate_size=1100)
    deep = tiny_model("qwen2")
    for reference, prompts in ((model, random_prompts([3])), (deep, random_prompts([270]))):
        engine = RolloutEngine(reference, seed=0, dtype="float16", **cuda)
        with engine.generating(reference):
            samples = engine.generate(prompts, SamplingParams(n=2, max_tokens=[1, 2], ignore_eos=True))
        assert_on_policy(reference, samples, tolerance=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 7, 30, 60, 120, 250])
def test_bfloat16_matches_at_every_batch_size(rows):
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 12, "head_dim": 128}
    model = tiny_model("qwen3", **shape, max_position_embeddings=4096).cuda()
    engine = RolloutEngine(model, seed=0, dtype="bfloat16")
    params = [SamplingParams(n=rows, max_tokens=20, ignore_eos=True), SamplingParams(max_tokens=40, ignore_eos=True)]
    with engine.generating(model):
        samples = engine.generate(random_prompts([1500, 77]), params)
    errors = logprob_errors(model, samples)
    assert errors.mean() < 0.03
    assert errors.max() < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_bfloat16_experts_match_and_repeat_exactly(family):
    """The median, because rounding can tip a token to another expert."""
    model = tiny_model(family, hidden_size=768, intermediate_size=256, moe_intermediate_size=192).cuda()
    engine = RolloutEngine(model, dtype="bfloat16")
    params = SamplingParams(n=100, max_tokens=range(1, 101), ignore_eos=True, seed=0)
    runs = []
    for _ in range(2):
        with engine.generating(model):
            runs.append(engine.generate(random_prompts([300, 7]), params))
    assert np.median(logprob_errors(model, runs[0][::9])) < 0.06
    assert all(np.array_equal(first.logprobs, second.logprobs) for first, second in zip(*runs, strict=True))


def test_greedy_takes_the_likeliest_token(native):
    model = tiny_model("qwen2")
    engine = RolloutEngine(model, **native)
    with engine.generating(model):
        samples = engine.generate(random_prompts([9, 30]), SamplingParams(temperature=0, max_tokens=20))
    assert tokens(samples) == [reference_logprobs(model, s.prompt_ids, s.token_ids).argmax(1).tolist() for s in samples]
    assert_on_policy(model, samples)
    assert not any(sample.sampling_logprobs.any() for sample in samples)


def check_checkpoint(checkpoint, options, prompts):
    """Through a partial update and a sleep. Returns the first prompt's likeliest token, as a sample."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    engine = RolloutEngine.from_pretrained(checkpoint, dtype="float32", seed=0, **options)
    (sample,) = engine.generate(prompts[:1], SamplingParams(max_tokens=1, temperature=0))
    assert_on_policy(model, [sample])

    with torch.no_grad():
        model.model.layers[3].mlp.down_proj.weight.mul_(1.5)
    engine.sleep(keep_weights=True)
    engine.update_weights({k: v for k, v in model.state_dict().items() if ".3.mlp." in k}, partial=True)
    assert_on_policy(model, engine.generate(prompts[1:], SamplingParams(n=2, max_tokens=2)))
    return sample


def test_real_smollm2_matches_through_a_swap_and_a_sleep(anywhere):
    try:
        snapshot_download(SMOLLM2, allow_patterns="config.json")
    except LocalEntryNotFoundError:
        if HAS_GPU:
            pytest.skip("the hub is out of reach; the next test has this shape")
        raise
    assert check_checkpoint(SMOLLM2, anywhere, ["The capital of France is", "Once upon a"]).text == " Paris"


@pytest.mark.gpu
def test_a_checkpoint_of_smollm2s_shape_matches_through_a_swap_and_a_sleep(tmp_path):
    tiny_model("llama", **{k: v for k, v in SHAPES["smollm2-135m"].items() if k != "model_type"}).save_pretrained(
        tmp_path
    )
    check_checkpoint(tmp_path, {"device": "gpu:0"}, random_prompts([5, 3], 49152))
