"""A hash of the weights, in one pass at the memory's speed."""

import hashlib
from collections.abc import Sequence

import numpy as np

from rollout_kernels.cuda.kernels.kv_transfer import hash_pieces
from rollout_kernels.cuda.runtime import Pointer, Runtime, launch
from rollout_kernels.cuda.runtime.memory import Arena, DeviceMemory, Layout

PIECE_BYTES = 1 << 20


def fingerprint(runtime: Runtime, memory: DeviceMemory, tables: Arena, stored: Sequence[tuple[Pointer, int]]) -> str:
    """Of these tensors, given with their sizes in bytes."""
    starts = [np.arange(0, size, PIECE_BYTES) for _, size in stored]
    addresses = [pointer.address + start for (pointer, _), start in zip(stored, starts, strict=True)]
    sizes = [np.minimum(size - start, PIECE_BYTES) for (_, size), start in zip(stored, starts, strict=True)]
    pieces = np.stack([np.concatenate(addresses), np.concatenate(sizes)], 1)
    hashes, layout = np.empty(len(pieces), np.int64), Layout(tables.address)
    results, table = layout.take("int64", hashes.size), layout.take("int64", pieces.size)
    memory.require(tables, layout.size, "the tables of the weights' fingerprint")
    runtime.upload(table.address, pieces)
    runtime.run([launch(hash_pieces, (len(pieces),), results, table, BLOCK=4096, warps=8)])
    runtime.download(results.address, hashes)
    return hashlib.sha256(hashes.data).hexdigest()
