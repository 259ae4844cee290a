"""Tiny models of every family, with shapes that are no powers of two, and transformers as the reference for them."""

import copy

import numpy as np


def _config(model_type, hidden, inner, heads, kv_heads, vocab, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": 2,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **more,
    }


# The original contexts are short, so that scaling changes the result within a few tokens.
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}

FAMILIES = {
    "llama": _config("llama", 72, 100, 6, 2, 211),
    "llama3": _config("llama", 60, 88, 3, 1, 157, rope_theta=5000.0, rope_scaling=_LLAMA3, tie_word_embeddings=True),
    "yarn": _config("llama", 54, 70, 3, 3, 131, rope_scaling=_YARN, attention_bias=True, mlp_bias=True),
    "qwen2": _config("qwen2", 100, 76, 10, 2, 1100, rope_theta=1e6, tie_word_embeddings=True),
    "qwen3": _config("qwen3", 56, 90, 6, 3, 2077, head_dim=24, rms_norm_eps=1e-3),
    "ernie4_5": _config("ernie4_5", 44, 84, 7, 1, 307, head_dim=14, use_bias=True),
}

# Each can be spread over 2 or 4 ranks, by tensor or by expert. Over 4, KV heads repeat and some MLPs split unevenly.
MOE_FAMILIES = {
    "qwen3_moe": _config("qwen3_moe", 56, 92, 12, 2, 223, head_dim=10, num_hidden_layers=3, mlp_only_layers=[1])
    | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "norm_topk_prob": True},
    "ernie4_5_moe": _config("ernie4_5_moe", 72, 86, 4, 1, 311, num_hidden_layers=3)
    | {"moe_num_experts": 20, "moe_k": 6, "moe_intermediate_size": 22, "moe_num_shared_experts": 2},
    "granitemoe": _config("granitemoe", 48, 28, 8, 4, 149, tie_word_embeddings=True, attention_bias=True)
    | {"num_local_experts": 12, "num_experts_per_tok": 5}
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.25, "residual_multiplier": 0.6, "logits_scaling": 1.5},
    "deepseek_v3": _config("deepseek_v3", 52, 94, 12, 12, 233, num_hidden_layers=3, first_k_dense_replace=1)
    | {"kv_lora_rank": 24, "q_lora_rank": 28, "qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 14}
    | {"n_routed_experts": 20, "n_group": 5, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 18}
    | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "rms_norm_eps": 1e-3},
}


def tiny_model(name, seed=0, **overrides):
    """Its weights are large, so that a wrong rotation, norm or layout moves the logprobs far."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**copy.deepcopy((FAMILIES | MOE_FAMILIES)[name] | overrides))
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
    rng = np.random.default_rng(seed)
    with torch.no_grad():
        for key, parameter in [*model.named_parameters(), *(b for b in model.named_buffers() if "_bias" in b[0])]:
            parameter.copy_(torch.from_numpy(large_weights(rng, key, tuple(parameter.shape), config.hidden_size)))
    return model.eval()


def large_weights(rng, name, shape, hidden_size):
    noise = rng.standard_normal(shape, dtype=np.float32)
    if "correction_bias" in name:
        return noise * 0.05  # like the probabilities, so that it changes some choices and not all
    if len(shape) > 1:
        return noise * 1.5 * hidden_size**-0.5
    return noise * 0.3 + ("norm" in name)


def reference_logprobs(model, prompt_ids, token_ids, temperature=1.0):
    """Row i is the distribution that `token_ids[i]` was drawn from."""
    import torch

    ids = torch.tensor([[int(token) for token in (*prompt_ids, *token_ids)]], device=model.device)
    with torch.no_grad():
        logits = model(input_ids=ids).logits[0, len(prompt_ids) - 1 : -1]
    return torch.log_softmax(logits.float() / temperature, dim=-1).cpu().numpy()
