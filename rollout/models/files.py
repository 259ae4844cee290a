"""A model's files, from a folder or from the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE)


def find_folder(where: str | os.PathLike[str], files: Sequence[str] = SMALL_FILES, revision: str | None = None) -> Path:
    """The folder itself, or for a hub id a cached one into which `files` have been downloaded."""
    folder = Path(where).expanduser()
    if where and os.path.isdir(folder):
        return folder
    missing = f"{os.fspath(where)!r} is not a folder"
    if not isinstance(where, str):
        raise RolloutError(missing)

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    try:
        return Path(snapshot_download(where, allow_patterns=list(files), revision=revision))
    except HFValidationError:
        raise RolloutError(missing) from None
    except OSError as error:
        raise RolloutError(f"{missing}, and no model of that name could be fetched from the hub: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RolloutError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(values, dict):
        raise RolloutError(f"{path} must hold a JSON object")
    return values
