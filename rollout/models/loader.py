"""All that the engine takes from its `model` argument: the config, the tokenizer, the end tokens, dtype and device."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollout.errors import RolloutError
from rollout.inputs.limits import LARGEST_SIZE
from rollout.inputs.validation import integer, is_integer, is_list, listed
from rollout.models.config import Fields, ModelConfig
from rollout.models.hub import ALL_FILES, base_folder, find_folder, read_json
from rollout.models.live import LiveModel, fields_of
from rollout.models.registry import parse_config
from rollout.models.tokenizer import find_saved_tokens, given_tokenizer, read_saved_tokens
from rollout.weights.checkpoint import saved_config
from rollout.weights.sources import is_model
from rollout_kernels.interface.device import Device

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_SMALLEST_PADDING = 8  # embeddings are padded to a multiple of it, for tensor cores


@dataclass(frozen=True)
class ModelInfo:
    config: ModelConfig
    tokenizer: "Tokenizer | None"
    eos_token_ids: tuple[int, ...]
    vocab_limit: int  # ids from here up are never sampled
    vocab_limit_is_guess: bool  # it is the size of a tokenizer that was found, which the trainer's may have outgrown
    dtype: str | None  # of a live model's weights, else the config's
    device: Device | None  # of a live model


def read_model(
    model: Any, tokenizer: Any = None, eos_token_ids: int | Iterable[int] | None = None, vocab_limit: int | None = None
) -> ModelInfo:
    """`model` is a hub id, a folder, a config dict, or a Paddle or PyTorch model or its config."""
    live = LiveModel(model) if is_model(model) else None
    generation_config = getattr(live.model, "generation_config", None) if live else None
    wanted = tokenizer is None, eos_token_ids is None and generation_config is None
    if isinstance(model, str | os.PathLike):
        folder = find_folder(model)
        raw: Mapping[str, Any] = read_json(base_folder(folder) / "config.json")
        if not raw:
            raise RolloutError(f"{os.fspath(model)!r} has no config.json")
        config, saved = saved_config(folder, raw), read_saved_tokens(folder, *wanted)
    else:
        stated, kind = live.config_object if live else model, type(model).__name__
        if live and stated is None:
            raise RolloutError(f"{kind} has no config: build the engine from a config dict or a folder")
        if not (isinstance(stated, Mapping) or hasattr(stated, "to_dict")):
            raise RolloutError(f"model must be a hub id, a folder, a config, or a Paddle or PyTorch model, not {kind}")
        raw = fields_of(stated)
        config, saved = live.config() if live else parse_config(raw), find_saved_tokens(stated, *wanted)
    is_guess = tokenizer is None and vocab_limit is None
    tokenizer, tokenizer_eos = saved[:2] if tokenizer is None else given_tokenizer(tokenizer)

    if eos_token_ids is None:
        named = {
            "the config's eos_token_id": raw.get("eos_token_id"),
            "the text config's eos_token_id": Fields(raw).section("text_config").get("eos_token_id"),
            "the generation config's eos_token_id": getattr(generation_config, "eos_token_id", saved.generation_eos),
            "the tokenizer's end token": tokenizer_eos,
        }
        ends = {token: field for field in named for token in _ids(named[field], field) if token >= 0}
        if tokenizer is None:  # a library's default end token lies outside a toy model's vocabulary
            ends = {token: field for token, field in ends.items() if token < config.vocab_size}
    else:
        ends = dict.fromkeys(_ids(eos_token_ids, "eos_token_ids"), "eos_token_ids")

    if vocab_limit is None:
        ids = tokenizer.get_vocab(with_added_tokens=True).values() if tokenizer else ()
        vocab_limit = min(max(ids, default=config.vocab_size) + 1, config.vocab_size)
    if is_guess:
        vocab_limit = _with_added_tokens(vocab_limit, config.vocab_size, saved.vocab_size, ends)
    vocab_limit = integer("vocab_limit", vocab_limit, RolloutError, 1, config.vocab_size)
    for token, field in ends.items():
        if not 0 <= token < vocab_limit:
            raise RolloutError(
                f"the end token {token} ({field}) can never be sampled: ids run from 0 to {vocab_limit - 1}, of the "
                f"model's {config.vocab_size}. Pass the trainer's tokenizer=, or vocab_limit=, or other eos_token_ids="
            )

    matrix = live.first_matrix() if live else None
    dtype = matrix.dtype if matrix else str(raw.get("dtype") or raw.get("torch_dtype")).rpartition(".")[2]
    return ModelInfo(
        config=config,
        tokenizer=tokenizer,
        eos_token_ids=tuple(ends),
        vocab_limit=vocab_limit,
        vocab_limit_is_guess=is_guess and vocab_limit < config.vocab_size,
        dtype=dtype if dtype in ("bfloat16", "float16", "float32") else None,
        device=matrix.device if matrix else None,
    )


def checkpoint_folder(id_or_folder: str | os.PathLike[str]) -> Path:
    """A folder with the checkpoint's config, tokenizer and safetensors files."""
    folder = find_folder(id_or_folder, ALL_FILES)
    base_folder(folder, ALL_FILES)  # an adapter's base model is fetched too
    return folder


def _with_added_tokens(saved_tokens: int, rows: int, saved_rows: Any, ends: Iterable[int]) -> int:
    """How many tokens the trainer's tokenizer has, by what its model shows. Added tokens take the next free ids."""
    tokens, ends = saved_tokens, [token for token in ends if token < rows]
    if saved_rows not in (None, rows):  # resized: to the tokenizer's length, unless that was padded
        tokens = rows if rows % _SMALLEST_PADDING else max(tokens, max(ends, default=0) + 1)
    while tokens in ends:
        tokens += 1
    if tokens > saved_tokens:
        warnings.warn(
            f"The model has tokens that its saved tokenizer lacks, from id {saved_tokens}. They are sampled, but text "
            "is encoded and decoded without them: pass the trainer's tokenizer=",
            stacklevel=4,
        )
    return tokens


def _ids(value: Any, field: str) -> list[int]:
    single = [] if value is None else [value]
    ids = listed(field, value, RolloutError, LARGEST_SIZE) if is_list(value) else single
    if not all(map(is_integer, ids)):
        raise RolloutError(f"{field} must be a token id or a list of them, not {value!r:.80}")
    return [int(token) for token in ids]
