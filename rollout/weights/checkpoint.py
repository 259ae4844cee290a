"""Safetensors checkpoints: one file, or a folder of shards with its config and any adapter."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollout.errors import WeightsError
from rollout.models.config import ModelConfig
from rollout.models.hub import ADAPTER_CONFIG, ADAPTER_FILE, ALL_FILES, INDEX_FILE, base_folder, read_json
from rollout.models.hyperparameters import Hyperparameters, hyperparameters_of
from rollout.models.registry import parse_config
from rollout.weights.names import EMBEDDING, HEAD, canonical_name
from rollout.weights.safetensors_file import SavedTensor, open_file
from rollout.weights.saved_lora import check_adapter, with_adapter
from rollout.weights.sources import NamedTensors, reading, scaled_entry, with_scales
from rollout_kernels.frameworks.views import FLOAT_BYTES
from rollout_kernels.interface.copies import Scaled

SINGLE_FILE = "model.safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pdparams", ".ckpt")
_COMPARED_ROWS = 256


def open_checkpoint(path: Path) -> list[SavedTensor]:
    """The tensors of a file or a folder, of which only the headers are read yet."""
    if not (path / ADAPTER_CONFIG).exists():
        return _open_shards(path)
    with reading("the saved adapter"):
        config = read_json(path / ADAPTER_CONFIG)
        check_adapter(config)
        if not (path / ADAPTER_FILE).exists():
            raise WeightsError(f"{path} has {ADAPTER_CONFIG} but no {ADAPTER_FILE}, and pickles are never read")
        base = _open_shards(base_folder(path, ALL_FILES))
        return with_adapter(base, open_file(path / ADAPTER_FILE), config)


def saved_config(folder: Path, raw: Mapping[str, Any]) -> ModelConfig:
    """`raw` is the folder's config.json. As in transformers, a saved head that differs from the embedding unties."""
    config = parse_config(raw)
    with suppress(WeightsError):  # an engine needs no weights to be built, and an update reports what they lack
        if config.tied_embeddings and _has_own_head(open_checkpoint(folder)):
            return replace(config, tied_embeddings=False)
    return config


def checkpoint_traits(path: Path) -> Hyperparameters:
    """The hyperparameters that a folder's config.json shows. Empty for a single file, or without a config."""
    with reading(f"the config of {path}"):
        raw = read_json(base_folder(path) / "config.json") if path.is_dir() else {}
        if "model_type" not in raw:
            return {}
        values = hyperparameters_of(saved_config(path, raw))
    del values["padding_idx"], values["vocab_size"]  # no config shows a padding_idx, and the tensors show the size
    return values | {"saved": True}


def _has_own_head(tensors: list[SavedTensor]) -> bool:
    ends = [saved for saved in tensors if canonical_name(saved.entry.name) in (EMBEDDING, HEAD)]
    if len(ends) != 2 or not all(end.entry.dtype in FLOAT_BYTES for end in ends):
        return False
    if not all(isinstance(end.data, np.ndarray) for end in ends):
        return True
    first, second = (end.read() for end in ends)
    if first.dtype == second.dtype:  # integers compare far faster than 16-bit floats
        first, second = (matrix.view(f"u{matrix.itemsize}") for matrix in (first, second))
    second = second if second.shape == first.shape else second.T
    runs = (slice(row, row + _COMPARED_ROWS) for row in range(0, len(first), _COMPARED_ROWS))
    return not all(np.array_equal(first[rows], second[rows]) for rows in runs)


def _open_shards(path: Path) -> list[SavedTensor]:
    tensors = []
    for shard, listed in _shards(path).items():
        found = open_file(shard)
        if absent := set(listed) - {saved.entry.name for saved in found}:
            raise WeightsError(f"{shard} lacks {min(absent)}, which {INDEX_FILE} places in it")
        tensors += found
    paired = with_scales(NamedTensors([saved.entry.name for saved in tensors], tensors)).tensors
    return [SavedTensor(scaled_entry(*(p.entry for p in t)), t) if isinstance(t, Scaled) else t for t in paired]


def _shards(path: Path) -> dict[Path, list[str]]:
    """The files to read, with the names that an index promises in each."""
    if not path.exists():
        raise WeightsError(f"there is no file or folder {path}")
    if path.name == INDEX_FILE or (path / INDEX_FILE).exists():
        return _indexed_shards(path if path.is_dir() else path.parent)
    files = sorted(set(path.iterdir()) - {path / ADAPTER_FILE}) if path.is_dir() else [path]
    if path / SINGLE_FILE in files:
        files = [path / SINGLE_FILE]
    pickles = [file for file in files if file.suffix in PICKLE_SUFFIXES]
    readable = [file for file in files if file.suffix == ".safetensors" or (file == path and not pickles)]
    if readable:
        return {file: [] for file in readable}
    found = f"{pickles[0]} is a pickle, which can run code when read" if pickles else f"{path} has no safetensors files"
    raise WeightsError(f"{found}: save the weights as safetensors, or load the model and pass that")


def _indexed_shards(folder: Path) -> dict[Path, list[str]]:
    if (folder / SINGLE_FILE).exists():
        raise WeightsError(f"{folder} has both {SINGLE_FILE} and {INDEX_FILE}: remove the one from an earlier save")
    with reading("the index"):
        weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise WeightsError(f"{folder / INDEX_FILE} has no weight_map")
    shards: dict[Path, list[str]] = {}
    for name, file in weight_map.items():
        shards.setdefault(folder / str(file), []).append(name)
    for shard, names in shards.items():
        if not shard.is_file():
            raise WeightsError(f"the shard {shard}, which holds {names[0]}, is missing")
    return shards
