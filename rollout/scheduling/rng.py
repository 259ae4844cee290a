"""Counter-based random numbers: a sample's draws depend on its key and position, and on nothing else."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from rollout_kernels.interface.batch import Floats, Ints


def stream_key(*parts: int | tuple[int, ...] | None) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def uniform_pairs(keys: NDArray[np.uint64], counters: Ints) -> tuple[Floats, Floats]:
    """Two independent 24-bit uniforms in [0, 1) from each output of SplitMix64."""
    bits = keys + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    halves = (bits.view(np.uint32) >> np.uint32(8)).astype(np.float32) * np.float32(2**-24)
    return halves[0::2], halves[1::2]
