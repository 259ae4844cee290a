"""What a model computes with besides its tensors, as JSON values. A source of weights must have the engine's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout.errors import WeightsError
from rollout.models.config import ModelConfig

Hyperparameters = Mapping[str, Any]

_LAST_BITS = 1e-5  # libraries and processors round differently in float32
_HALF_PRECISION = 2**-8, 2**-24  # bfloat16's relative error, and float16's smallest step
_FREQUENCIES = "rotary frequencies (inv_freq, from rope_theta and rope scaling)"


def hyperparameters_of(config: ModelConfig) -> dict[str, Any]:
    rotary, scales = config.rotary, config.scales
    values = {
        "padding_idx": config.padding_idx,
        "tied": config.tied_embeddings,
        "vocab_size": config.vocab_size,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "rms_norm_eps": config.norm_eps,
        _FREQUENCIES: rotary.frequencies.tolist(),
        "rotary attention_scaling": rotary.scale,
        "interleaving of rotary channels": rotary.interleaved,
        "attention scale, relative to the usual one": scales.attention,
        "embedding_multiplier": scales.embedding,
        "residual_multiplier": scales.residual,
        "logits_scaling": 1 / scales.logits,
    }
    if moe := config.moe:
        values |= {"num_experts_per_tok": moe.top_k, "norm_topk_prob": moe.normalize}
        values |= {"n_group": moe.groups, "topk_group": moe.top_groups, "routed_scaling_factor": moe.scale}
    for part, section in ("latent attention's", config.mla), ("vision", config.vision):
        for name, value in section._asdict().items() if section else ():
            values[f"{part} {name}"] = np.asarray(value).tolist()
    return values


def check_hyperparameters(ours: Hyperparameters, theirs: Hyperparameters) -> None:
    """Raises `WeightsError` if one that the source of weights shows, in `theirs`, differs from the engine's."""
    saved = theirs.get("saved")
    source = "the checkpoint" if saved else "the model"
    advice = (
        "Build the engine from it, or pass its .safetensors or index file to take the tensors alone"
        if saved
        else "Build the engine from the model as it is now: RolloutEngine(model)"
    )
    for name, value in ours.items():
        if (other := theirs.get(name, value)) == value:
            continue
        # No file records that a cast of the trainer's model rounded its frequencies.
        rounded = saved and "frequencies" in name and not (np.float32(value).view(np.uint32) % 2**13).any()
        if agree(value, other, *(_HALF_PRECISION if rounded else ())) or (name == "tied" and not value):
            continue
        raise WeightsError(f"{_difference(name, value, other, source)}, so their logprobs would differ. {advice}")


def agree(ours: Any, theirs: Any, relative: float = _LAST_BITS, absolute: float = 0) -> bool:
    """Whether two values are equal but for rounding. `theirs` may be any JSON value, from another process."""
    if not isinstance(ours, float | list):
        return bool(ours == theirs)
    try:
        values = np.asarray(theirs, np.float64)
    except (TypeError, ValueError, OverflowError):
        return False
    expected = np.asarray(ours)
    if values.shape != expected.shape:
        return False
    relative = relative if expected.dtype.kind == "f" else 0
    return bool((abs(values - expected) <= relative * abs(expected) + absolute).all())


def _difference(name: str, ours: Any, theirs: Any, source: str) -> str:
    if name == "padding_idx":
        model, engine = ("no token" if token is None else f"token {token!s:.20}" for token in (theirs, ours))
        return f"{source} embeds {model} as zeros (a Paddle embedding's padding_idx) and the engine {engine}"
    if name == "tied":
        return f"{source} has an lm_head apart from its embed_tokens, and the engine ties them (tie_word_embeddings)"
    if "frequencies" in name and agree(ours, theirs, *_HALF_PRECISION):
        return f"{source} and the engine differ in their {name} by rounding, as after model.to(bfloat16) or half()"
    return f"{source} and the engine differ in their {name}: {theirs!r:.80} against {ours!r:.80}"
