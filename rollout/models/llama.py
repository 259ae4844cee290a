"""Llama, and models that are saved as it, such as SmolLM2."""

from rollout.models.family import Family

LLAMA = Family(
    {"max_position_embeddings": 2048},
    qkv_bias="attention_bias",
    output_bias="attention_bias",
    mlp_bias="mlp_bias",
    paddlenlp_rope="llama3",
    paddlenlp_prefix="llama",
)
