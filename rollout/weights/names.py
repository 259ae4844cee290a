"""The names that trainers give to a model's tensors, reduced to one canonical name for each."""

import re

from rollout.models.registry import FAMILIES

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
PADDLENLP_PREFIXES = {family.paddlenlp_prefix for family in FAMILIES.values() if family.paddlenlp_prefix}

# Model classes add the first names; PEFT, data parallelism, torch.compile and activation checkpointing add the others.
_WRAPPERS = re.compile(
    rf"(?<![^.])(?:model|language_model|{'|'.join(PADDLENLP_PREFIXES)}|base_model|module|_layers|_orig_mod|_checkpoint_wrapped_module)\."
)
# The Paddle libraries' names for any family, then each family's own: a sender of weights may know no config.
_RENAMES = {
    "gate_up_fused_proj": "gate_up_proj",
    "up_gate_proj": "gate_up_proj",  # the gates come first, in spite of the name
    "embedding.embed_tokens": "embed_tokens",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "grouped_gemm_experts.weight1": "experts.gate_up_proj",
    "grouped_gemm_experts.weight2": "experts.down_proj",
    **{old: new for family in FAMILIES.values() for old, new in family.renames.items()},
}
_RENAMED = re.compile("|".join(map(re.escape, _RENAMES)))
# The engine computes rotary tables from the config, and runs no multi-token prediction layers.
_ROTARY_BUFFER = r"rotary_emb\.(?:original_)?(?:inv_freq|cos_cached|sin_cached|cos_sin_table)$"
_PREDICTION_LAYER = r"mtp_(?:block|emb_norm|hidden_norm|linear_proj)\."
UNUSED = re.compile(rf"(?:^|\.)(?:{_ROTARY_BUFFER}|{_PREDICTION_LAYER})")


def canonical_name(name: str) -> str:
    name = _RENAMED.sub(lambda match: _RENAMES[match[0]], _WRAPPERS.sub("", name))
    return f"{name}.weight" if name.endswith("_proj") else name  # packed experts are bare parameters
