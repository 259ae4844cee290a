"""All that the engine takes from its `model` argument: the config, the tokenizer, the end tokens, dtype and device."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollout.checks import integer, is_integer, is_list, listed
from rollout.errors import RolloutError
from rollout.limits import LARGEST_SIZE
from rollout.models.config import ModelConfig, parse_config
from rollout.models.fields import Fields
from rollout.models.files import SMALL_FILES, WEIGHT_FILES, find_folder, read_json
from rollout.models.tokenizer import given_tokenizer, saved_tokenizer
from rollout_kernels.device import Device
from rollout_kernels.frameworks import Framework, framework_of
from rollout_kernels.frameworks.views import TensorView

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass(frozen=True)
class Origin:
    config: ModelConfig
    tokenizer: "Tokenizer | None"
    eos_token_ids: tuple[int, ...]
    vocab_limit: int  # ids from here up are never sampled
    vocab_limit_is_guess: bool  # it is the size of a tokenizer that was found, which the trainer's may have outgrown
    dtype: str | None  # of a live model's weights, else the config's
    device: Device | None  # of a live model


def read_model(
    model: Any, tokenizer: Any = None, eos_token_ids: int | Iterable[int] | None = None, vocab_limit: int | None = None
) -> Origin:
    """`model` is a hub id, a folder, a config dict, or a Paddle or PyTorch model or its config."""
    framework = framework_of(model)
    matrix = generation_config = blank_token = None
    untied = False
    if framework and framework.is_model(model):
        untied = _has_adapted_ends(model)
        matrix, blank_token = _first_matrix(framework, model), blank_token_of(model)
        model = _unwrap(model)
        generation_config = getattr(model, "generation_config", None)
        model = model.config
    raw, folder = _read_config(model, find_home=tokenizer is None or eos_token_ids is None)
    if untied:
        raw = {**raw, "tie_word_embeddings": False}
    config = replace(parse_config(raw), blank_token=blank_token)
    nothing_given = tokenizer is None and vocab_limit is None
    tokenizer, tokenizer_eos = saved_tokenizer(folder) if tokenizer is None else given_tokenizer(tokenizer)

    if eos_token_ids is None:
        generation = read_json(folder / "generation_config.json") if folder else {}
        generation_eos = getattr(generation_config, "eos_token_id", generation.get("eos_token_id"))
        named = {
            "the config's eos_token_id": raw.get("eos_token_id"),
            "the text config's eos_token_id": Fields(raw).section("text_config").get("eos_token_id"),
            "the generation config's eos_token_id": generation_eos,
            "the tokenizer's end token": tokenizer_eos,
        }
        # A library's default end token can lie outside a small vocabulary, where it is never drawn.
        ends = [token for field in named for token in _ids(named[field], field) if 0 <= token < config.vocab_size]
    else:
        ends = _ids(eos_token_ids, "eos_token_ids")
        if not all(0 <= token < config.vocab_size for token in ends):
            raise RolloutError(f"eos_token_ids must be from 0 to {config.vocab_size - 1}, not {ends}")

    if vocab_limit is None:
        ids = tokenizer.get_vocab(with_added_tokens=True).values() if tokenizer else ()
        vocab_limit = min(max(ids, default=config.vocab_size) + 1, config.vocab_size)
    vocab_limit = integer("vocab_limit", vocab_limit, RolloutError, 1, config.vocab_size)

    stated = matrix.dtype if matrix else str(raw.get("dtype") or raw.get("torch_dtype")).rpartition(".")[2]
    dtype = stated if stated in ("bfloat16", "float16", "float32") else None
    is_guess = nothing_given and vocab_limit < config.vocab_size
    device = matrix.device if matrix else None
    return Origin(config, tokenizer, tuple(dict.fromkeys(ends)), vocab_limit, is_guess, dtype, device)


def checkpoint_folder(id_or_folder: str | os.PathLike[str]) -> Path:
    """A folder with the checkpoint's config, tokenizer and safetensors files."""
    return find_folder(id_or_folder, SMALL_FILES + WEIGHT_FILES)


def blank_token_of(model: Any) -> int | None:
    """The id that a live model embeds as zeros, whatever its row holds. Paddle does so with a `padding_idx`; in
    PyTorch that only stops the row's gradient."""
    layers = model.named_sublayers() if hasattr(model, "named_sublayers") else ()
    embedding: Any = next((layer for name, layer in layers if name.endswith("embed_tokens")), None)
    token = getattr(embedding, "_padding_idx", None)
    return None if token is None else int(token) % embedding.weight.shape[0]


def _has_adapted_ends(model: Any) -> bool:
    """PEFT's adapter on a tied head or embedding, or its trained copy of one, parts the two."""
    modules = model.named_modules() if hasattr(model, "named_modules") else ()
    ends = (module for name, module in modules if name.endswith(("lm_head", "embed_tokens")))
    return any(hasattr(module, "base_layer") or hasattr(module, "modules_to_save") for module in ends)


def _unwrap(model: Any) -> Any:
    """Data-parallel and value-head wrappers hold the model that has the config as their first child."""
    inner = model
    while inner is not None and not hasattr(inner, "config"):
        inner = next(iter(inner.children()), None)
    if inner is None:
        raise RolloutError(f"{type(model).__name__} has no config: build the engine from a config dict or a folder")
    return inner


def _first_matrix(framework: Framework, model: Any) -> TensorView | None:
    """A matrix, because mixed-precision training keeps norms in float32."""
    matrix = next((tensor for tensor in model.parameters() if tensor.ndim == 2), None)
    try:
        return None if matrix is None else framework.view(framework.local_part(matrix))
    except TypeError:  # the weights have no memory yet, as on the meta device
        return None


def _read_config(model: Any, find_home: bool) -> tuple[Mapping[str, Any], Path | None]:
    """The config's fields, and the folder that the model came from."""
    if isinstance(model, str | os.PathLike):
        folder = find_folder(model)
        if not (folder / "config.json").exists():
            raise RolloutError(f"{os.fspath(model)!r} has no config.json")
        return read_json(folder / "config.json"), folder
    if isinstance(model, Mapping):
        return model, None
    if not hasattr(model, "to_dict"):
        raise RolloutError(
            f"model must be a hub id, a folder, a config, or a Paddle or PyTorch model, not {type(model).__name__}"
        )
    home = None
    if find_home and getattr(model, "name_or_path", None):
        try:
            home = find_folder(model.name_or_path, revision=getattr(model, "_commit_hash", None))
        except RolloutError as error:
            warnings.warn(f"The model's saved tokenizer and generation config are not used: {error}", stacklevel=4)
    return model.to_dict(), home


def _ids(value: Any, field: str) -> list[int]:
    single = [] if value is None else [value]
    ids = listed(field, value, RolloutError, LARGEST_SIZE) if is_list(value) else single
    if not all(map(is_integer, ids)):
        raise RolloutError(f"{field} must be a token id or a list of them, not {value!r:.80}")
    return [int(token) for token in ids]
