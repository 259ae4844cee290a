"""Caches and weights of more than 2^31 elements, which 32-bit offsets would get wrong. Takes some 37 GiB."""

import pytest
import torch
from checks import logprob_errors, random_prompts
from tiny import MOE_FAMILIES, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import RolloutEngine, SamplingParams

pytestmark = pytest.mark.gpu
LAST = 8  # prompts that are checked


def generate_past_2_31(model, prompts, dtype):
    """The last prompts' samples. Pages are given out in order, and all prompts hold theirs at once.

    They start in a crowd, whose products are cuBLAS's, and end alone, with Triton's.
    """
    params = [SamplingParams(max_tokens=2, ignore_eos=True)] * (len(prompts) - LAST)
    params += [SamplingParams(n=2, max_tokens=[2, 24], ignore_eos=True)] * LAST
    engine = RolloutEngine(model, seed=0, dtype=dtype)
    with engine.generating(model):
        samples = engine.generate(prompts, params)
    assert engine.stats()["preemptions"] == 0
    token_width = len(engine._spec.layers) * engine._spec.attention.slot_width
    assert (engine.stats()["prefill_tokens"] - LAST * len(prompts[0])) * token_width > 1.05 * 2**31
    return samples[-2 * LAST :]


def test_the_cache_an_embedding_and_a_stack_of_experts():
    """Every token takes every expert, so that rounding cannot tip a choice."""
    sizes = {"hidden_size": 8192, "intermediate_size": 256, "vocab_size": 300_000, "tie_word_embeddings": True}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    sizes |= {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 19456}
    config = AutoConfig.for_model("qwen3_moe", **sizes, num_hidden_layers=2, mlp_only_layers=[0])
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager").eval()
    assert model.model.layers[1].mlp.experts.gate_up_proj[:-1].numel() > 2**31
    first_far = 2**31 // config.hidden_size
    prompts = [[first_far + token for token in prompt] for prompt in random_prompts([400] * 360, 30_000)]
    samples = generate_past_2_31(model, prompts, "bfloat16")
    assert any(token > first_far for sample in samples for token in sample.token_ids)
    errors = logprob_errors(model, samples)
    assert errors.mean() < 0.06
    assert errors.max() < 0.3
    del model
    torch.cuda.empty_cache()


def test_the_latent_cache():
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= {"hidden_size": 1024, "q_lora_rank": 512, "num_attention_heads": 16, "num_key_value_heads": 16}
    model = tiny_model("deepseek_v3", **sizes, num_hidden_layers=3, first_k_dense_replace=3).cuda()
    samples = generate_past_2_31(
        model, random_prompts([480] * 2800, MOE_FAMILIES["deepseek_v3"]["vocab_size"]), "float16"
    )
    assert logprob_errors(model, samples).max() < 0.05
