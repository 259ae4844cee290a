"""A model's files, from a folder or from the Hugging Face hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollout.errors import RolloutError

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
SMALL_FILES = (
    ADAPTER_CONFIG,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
INDEX_FILE, _SHARDS = "model.safetensors.index.json", "model*.safetensors"
ALL_FILES = (*SMALL_FILES, _SHARDS, INDEX_FILE, ADAPTER_FILE)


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
    except Exception as error:  # those of the hub's HTTP library too
        # Offline, the hub cannot list a commit's files, though transformers has cached them.
        if revision and (_snapshots(where) / revision / "tokenizer.json").exists():
            return _snapshots(where) / revision
        raise RolloutError(f"{missing}, and no model of that name could be fetched from the hub: {error}") from error


def base_folder(folder: Path, files: Sequence[str] = SMALL_FILES) -> Path:
    """The folder itself, or if it holds only a PEFT adapter, that of the model which the adapter names."""
    if (folder / "config.json").exists() or any(folder.glob(_SHARDS)):
        return folder
    adapter = read_json(folder / ADAPTER_CONFIG)
    if not adapter:
        return folder
    base, revision = adapter.get("base_model_name_or_path"), adapter.get("revision")
    if not isinstance(base, str) or not base:
        raise RolloutError(f"{folder} holds only an adapter, and its {ADAPTER_CONFIG} names no base model")
    return find_folder(base, files, str(revision) if revision else None)


def cached_revisions(hub_id: str) -> list[str]:
    """The commits whose config is in the hub's cache."""
    return sorted(file.parent.name for file in _snapshots(hub_id).glob("*/config.json"))


def _snapshots(hub_id: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, "--".join(["models", *hub_id.split("/")]), "snapshots")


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
