"""The tensors of one safetensors file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollout.errors import WeightsError
from rollout.weights.sources import Entry
from rollout_kernels.frameworks.views import FP8, numpy_dtype
from rollout_kernels.interface.copies import Adapted, Scaled

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "F8_E4M3": FP8}
_LAYOUTS = {"pt": "torch", "np": "paddle", "pd": "paddle"}  # by the `format` in a file's metadata


class SavedTensor(NamedTuple):
    entry: Entry
    # Bytes that are mapped and not read yet, or else `SavedTensor` parts: an FP8 tensor's, or one with its adapter.
    data: np.ndarray | Scaled | Adapted

    def named(self, name: str) -> "SavedTensor":
        return self._replace(entry=self.entry._replace(name=name))

    def read(self, matrices: slice = slice(None)) -> Any:
        """The whole tensor, or only these matrices of a stack."""
        if isinstance(self.data, Adapted):
            return self.data._replace(base=self.data.base.read())
        if isinstance(self.data, Scaled):
            return self.data.with_parts(part.read(matrices) for part in self.data)
        return self.data.view(numpy_dtype(self.entry.dtype)).reshape(self.entry.shape or 1)[matrices]


def open_file(path: Path) -> list[SavedTensor]:
    """safetensors checks the file. It is mapped here, because that library cannot give FP8 to NumPy."""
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
        SavedTensor(
            Entry(name, tuple(header["shape"]), dtypes.get(header["dtype"], header["dtype"]), layout),
            content[start:][slice(*header["data_offsets"])],
        )
        for name, header in sorted(json.loads(content[8:start].tobytes()).items())
        if name != "__metadata__"
    ]
