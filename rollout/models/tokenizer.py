"""The engine's own copy of a tokenizer, and the end tokens that were saved with a model."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout.errors import RolloutError
from rollout.models.config import Fields
from rollout.models.hub import base_folder, cached_revisions, find_folder, read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class SavedTokens(NamedTuple):
    """What a model's folder says about its tokens."""

    tokenizer: "Tokenizer | None" = None
    tokenizer_eos: int | None = None
    generation_eos: Any = None
    vocab_size: Any = None  # as saved, so before any resizing; only read with the tokenizer


def read_saved_tokens(folder: Path, tokenizer: bool, generation: bool) -> SavedTokens:
    """Reads only the parts that are asked for. An adapter's folder falls back on its base model's."""
    base = base_folder(folder)

    def folder_with(file: str) -> Path:
        return folder if (folder / file).exists() else base

    saved = SavedTokens()
    if tokenizer:
        config = Fields(read_json(base / "config.json"))
        size = config.section("text_config").get("vocab_size", config.get("vocab_size"))
        saved = SavedTokens(*_read_tokenizer(folder_with("tokenizer.json")), vocab_size=size)
    if generation:
        file = "generation_config.json"
        saved = saved._replace(generation_eos=read_json(folder_with(file) / file).get("eos_token_id"))
    return saved


def find_saved_tokens(config: Any, tokenizer: bool, generation: bool) -> SavedTokens:
    """From where a config object was loaded. Raises `RolloutError` if that may be any of several that differ."""
    name = getattr(config, "name_or_path", None)
    if not name or not (tokenizer or generation):
        return SavedTokens()
    try:
        folders = [find_folder(name, revision=revision) for revision in _revisions(config, name)]
    except RolloutError as error:
        warnings.warn(f"The model's saved tokenizer and generation config are not used: {error}", stacklevel=4)
        return SavedTokens()
    first, *others = (read_saved_tokens(folder, tokenizer, generation) for folder in folders)
    if any(_contents(other) != _contents(first) for other in others):
        needed = " and ".join(["tokenizer="] * tokenizer + ["eos_token_ids="] * generation)
        raise RolloutError(
            f"the model does not record which revision of {name} it is, and the cached ones differ in their tokenizer "
            f"or end tokens ({', '.join(folder.name[:8] for folder in folders)}): pass {needed}"
        )
    return first


def _revisions(config: Any, name: Any) -> list[str | None]:
    """The commits that a config may be from. Newer transformers records none, but left it in the hub's cache."""
    if hasattr(config, "_commit_hash") or not isinstance(name, str) or os.path.isdir(os.path.expanduser(name)):
        return [getattr(config, "_commit_hash", None)]
    if revisions := cached_revisions(name):
        return [*revisions]
    raise RolloutError(f"{name!r} is not a folder, and the hub's cache shows no revision of it: pass tokenizer=")


def _contents(saved: SavedTokens) -> tuple[Any, ...]:
    return saved.tokenizer and saved.tokenizer.to_str(), *saved[1:]


def _read_tokenizer(folder: Path) -> "tuple[Tokenizer | None, int | None]":
    if not (folder / "tokenizer.json").exists():
        return None, None
    from tokenizers import AddedToken, Tokenizer

    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
        path = folder / "tokenizer_config.json"  # transformers also adds the tokens that only this file lists
        added = {int(token): fields for token, fields in (settings.get("added_tokens_decoder") or {}).items()}
        tokenizer.add_tokens([AddedToken(**added[i]) for i in sorted(added) if tokenizer.id_to_token(i) is None])
    except Exception as error:  # the library raises nothing narrower
        raise RolloutError(f"cannot read {path}: {error}") from error
    end = settings.get("eos_token")
    return _prepare(tokenizer, end.get("content") if isinstance(end, dict) else end)


def given_tokenizer(given: Any) -> "tuple[Tokenizer | None, int | None]":
    """From a hub id, a folder, a `tokenizers.Tokenizer`, or a fast tokenizer of transformers or PaddleNLP."""
    if isinstance(given, str | os.PathLike):
        tokenizer, end = _read_tokenizer(find_folder(given))
        if tokenizer is None:
            raise RolloutError(f"tokenizer {os.fspath(given)!r} has no tokenizer.json")
        return tokenizer, end
    from tokenizers import Tokenizer

    backend = getattr(given, "backend_tokenizer", given)
    if not isinstance(backend, Tokenizer):
        raise RolloutError(f"tokenizer must be a hub id, a folder or a fast tokenizer, not {type(given).__name__}")
    return _prepare(Tokenizer.from_str(backend.to_str()), getattr(given, "eos_token", None))


def _prepare(tokenizer: "Tokenizer", end: Any) -> "tuple[Tokenizer, int | None]":
    # A tokenizer keeps, and saves, the truncation and padding of its last call.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    end_id = tokenizer.token_to_id(str(end)) if end else None
    if end and end_id is None:
        warnings.warn(f"The tokenizer's eos_token {end!r} is not in its vocabulary, and ends nothing", stacklevel=5)
    return tokenizer, end_id
