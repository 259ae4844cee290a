"""Qwen2 and Qwen2.5."""

from rollout.models.family import Family

QWEN2 = Family(
    {"max_position_embeddings": 32768, "num_key_value_heads": 32}
    | {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    qkv_bias=True,
    unread=(),
    paddlenlp_prefix="qwen2",
)
