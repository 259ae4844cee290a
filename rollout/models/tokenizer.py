"""The engine's own copy of a tokenizer, with the id of its end token."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollout.errors import RolloutError
from rollout.models.hub import find_folder, read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def saved_tokenizer(folder: Path | None) -> "tuple[Tokenizer | None, int | None]":
    if folder is None or not (folder / "tokenizer.json").exists():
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
        tokenizer, end = saved_tokenizer(find_folder(given))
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
