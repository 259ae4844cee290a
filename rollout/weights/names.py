"""The names that trainers give to a model's tensors, reduced to one plain name for each."""

import re

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
PADDLENLP_PREFIXES = ("llama", "qwen2", "deepseek_v3")

# Model classes add the first names; PEFT, data parallelism, torch.compile and activation checkpointing add the others.
_WRAPPERS = re.compile(
    rf"(?<![^.])(?:model|language_model|{'|'.join(PADDLENLP_PREFIXES)}|base_model|module|_layers|_orig_mod|_checkpoint_wrapped_module)\."
)
_SYNONYMS = {
    "gate_up_fused_proj": "gate_up_proj",
    "up_gate_proj": "gate_up_proj",  # the gates come first, in spite of the name
    "embedding.embed_tokens": "embed_tokens",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "mlp.moe_statics": "mlp.gate.moe_statics",
    "grouped_gemm_experts.weight1": "experts.gate_up_proj",
    "grouped_gemm_experts.weight2": "experts.down_proj",
    "block_sparse_moe.experts": "mlp.experts",
    "block_sparse_moe.input_linear": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear": "mlp.experts.down_proj",
    "block_sparse_moe.router.weight": "mlp.gate.weight",
    "block_sparse_moe.router.layer": "mlp.gate",
    "vision_model.": "vision_tower.",
    **{
        f"{merger}_linear.{number}.": f"{merger}_linear.{module}."
        for merger in ("spatial", "temporal")
        for number, module in ((0, "fc1"), (2, "fc2"), (3, "ln"))
    },
}
_SYNONYM = re.compile("|".join(map(re.escape, _SYNONYMS)))
_ROTARY_BUFFER = r"rotary_emb\.(?:original_)?(?:inv_freq|cos_cached|sin_cached|cos_sin_table)$"
_PREDICTION_LAYER = r"mtp_(?:block|emb_norm|hidden_norm|linear_proj)\."
_UNUSED = re.compile(rf"(?:^|\.)(?:{_ROTARY_BUFFER}|{_PREDICTION_LAYER})")


def plain_name(name: str) -> str:
    name = _SYNONYM.sub(lambda match: _SYNONYMS[match[0]], _WRAPPERS.sub("", name))
    return f"{name}.weight" if name.endswith("_proj") else name  # packed experts are bare parameters


def is_unused(name: str) -> bool:
    """Rotary tables, which the engine computes from the config, and ERNIE's layers for predicting further tokens."""
    return _UNUSED.search(name) is not None
