"""Safetensors checkpoints: one file, or a folder of shards."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollout.errors import RolloutError, WeightsError
from rollout.models.files import INDEX_FILE, read_json
from rollout.weights.sources import Entry, Named, scaled_entry, with_scales
from rollout_kernels.copies import Scaled
from rollout_kernels.frameworks.views import FP8, numpy_dtype

SINGLE_FILE = "model.safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pdparams", ".ckpt")

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "F8_E4M3": FP8}
_LAYOUTS = {"pt": "torch", "np": "paddle", "pd": "paddle"}  # by the `format` in a file's metadata


class Stored(NamedTuple):
    entry: Entry
    data: np.ndarray | Scaled  # bytes that are mapped and not read yet, or the two `Stored` parts of an FP8 tensor

    def read(self, matrices: slice = slice(None)) -> Any:
        """The whole tensor, or only those of a stack."""
        if isinstance(self.data, Scaled):
            return self.data.with_parts(part.read(matrices) for part in self.data)
        return self.data.view(numpy_dtype(self.entry.dtype)).reshape(self.entry.shape or 1)[matrices]


def open_checkpoint(path: Path) -> list[Stored]:
    """Reads headers only."""
    tensors = []
    for shard, listed in _shards(path).items():
        found = _open_file(shard)
        if absent := set(listed) - {stored.entry.name for stored in found}:
            raise WeightsError(f"{shard} lacks {min(absent)}, which {INDEX_FILE} places in it")
        tensors += found
    paired = with_scales(Named([stored.entry.name for stored in tensors], tensors)).tensors
    return [Stored(scaled_entry(*(p.entry for p in t)), t) if isinstance(t, Scaled) else t for t in paired]


def _shards(path: Path) -> dict[Path, list[str]]:
    """The files to read, with the names that an index promises in each."""
    if not path.exists():
        raise WeightsError(f"there is no file or folder {path}")
    if (path / INDEX_FILE).exists():
        return _indexed_shards(path)
    files = sorted(path.iterdir()) if path.is_dir() else [path]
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
    try:
        places = read_json(folder / INDEX_FILE).get("weight_map")
    except RolloutError as error:
        raise WeightsError(str(error)) from error
    if not isinstance(places, dict):
        raise WeightsError(f"{folder / INDEX_FILE} has no weight_map")
    shards: dict[Path, list[str]] = {}
    for name, file in places.items():
        shards.setdefault(folder / str(file), []).append(name)
    for shard, names in shards.items():
        if not shard.is_file():
            raise WeightsError(f"the shard {shard}, which holds {names[0]}, is missing")
    return shards


def _open_file(path: Path) -> list[Stored]:
    """The library checks the file. It is mapped here, because the library cannot give FP8 to NumPy."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="np") as file:
            layout = _LAYOUTS.get((file.metadata() or {}).get("format", ""))
        content = np.asarray(np.memmap(path, np.uint8, "r"))
    except (SafetensorError, OSError) as error:
        raise WeightsError(f"{path} is truncated or is not a safetensors file: {error}") from error
    # PaddleNLP saves through NumPy, where Paddle stands uint16 in for bfloat16.
    dtypes = _DTYPES | {"U16": "bfloat16"} if layout == "paddle" else _DTYPES
    start = 8 + int.from_bytes(content[:8], "little")
    return [
        Stored(
            Entry(name, tuple(header["shape"]), dtypes.get(header["dtype"], header["dtype"]), layout),
            content[start:][slice(*header["data_offsets"])],
        )
        for name, header in sorted(json.loads(content[8:start].tobytes()).items())
        if name != "__metadata__"
    ]
