"""Safetensors checkpoints: one file, or a folder of shards."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollout.errors import RolloutError, WeightsError
from rollout.models.files import read_json
from rollout.weights.sources import Entry
from rollout_kernels.frameworks.views import numpy_dtype

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".pdparams", ".ckpt")

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
_LAYOUTS = {"pt": "torch", "np": "paddle", "pd": "paddle"}  # by the `format` in a file's metadata


class Stored(NamedTuple):
    entry: Entry
    file: Any

    def read(self, matrices: slice | None = None) -> np.ndarray:
        """The whole tensor, or only those of a stack."""
        dtype = numpy_dtype(self.entry.dtype)  # first, because safetensors needs NumPy to know bfloat16
        name = self.entry.name
        return (self.file.get_slice(name)[matrices] if matrices else self.file.get_tensor(name)).view(dtype)


def open_checkpoint(path: Path, stack: ExitStack) -> list[Stored]:
    """Reads headers only. The files stay open until `stack` closes."""
    tensors = []
    for shard, listed in _shards(path).items():
        found = _open_file(shard, stack)
        if absent := set(listed) - {stored.entry.name for stored in found}:
            raise WeightsError(f"{shard} lacks {min(absent)}, which {INDEX_FILE} places in it")
        tensors += found
    return tensors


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


def _open_file(path: Path, stack: ExitStack) -> list[Stored]:
    from safetensors import SafetensorError, safe_open

    try:
        file = stack.enter_context(safe_open(path, framework="np"))
    except (SafetensorError, OSError) as error:
        raise WeightsError(f"{path} is truncated or is not a safetensors file: {error}") from error
    layout = _LAYOUTS.get((file.metadata() or {}).get("format", ""))
    # PaddleNLP saves through NumPy, where Paddle stands uint16 in for bfloat16.
    dtypes = _DTYPES | {"U16": "bfloat16"} if layout == "paddle" else _DTYPES
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118, it is not a dict
    return [
        Stored(Entry(name, tuple(header.get_shape()), dtypes.get(header.get_dtype(), header.get_dtype()), layout), file)
        for name, header in headers.items()
    ]
