"""The host's GEMMs, by NumPy, in pieces that threads share."""

import functools
import math

import numpy as np

from rollout_kernels.paddle.runtime.threads import Operands, Threads

VECTOR_ROWS = 5  # up to here, a GEMM for each row is quicker than one that first repacks the weights
FEW_ROWS = 32  # up to here, OpenBLAS is quicker with the weights on the left, if the result is cheap to transpose
BLOCK = 32  # outputs whose weights stay in the cache from one row's GEMM to the next
PIECE_BYTES = 1 << 18  # of a result that is cheap to transpose
READ_ROWS = 8  # reading a weight from memory takes about as long as multiplying this many rows by it
HANDOFF = 1 << 19  # multiplications that take about as long as giving another thread a piece
LEAD = 1 << 20  # and as that thread takes to wake. The caller's piece is larger by this, so it seldom has to sleep.


def multiply(threads: Threads, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two matrices, or two stacks of as many."""
    out = np.empty((*first.shape[:-1], second.shape[-1]), np.float32)
    count = _worth(threads, second.size * (first.shape[-2] + READ_ROWS))
    if first.ndim == 2:
        threads.share(_gemm, _pieces(first, second, out, count), count)
    elif count == 1:
        np.matmul(first, second, out)
    else:
        axis = max(range(first.ndim - 2), key=first.shape.__getitem__)
        parts = [(slice(None),) * axis + (part,) for part in _cut(first.shape[axis], count, 1)]
        threads.share(np.matmul, [(first[part], second[part], out[part]) for part in parts], count)
    return out


def multiply_groups(threads: Threads, rows: np.ndarray, matrices: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The first `counts[0]` rows by the first of the [out, in] matrices, and so on."""
    out, ends = np.empty((len(rows), matrices.shape[1]), np.float32), np.cumsum(counts)
    groups, costs = np.flatnonzero(counts), (counts + READ_ROWS * (counts > 0)) * matrices[0].size
    total, pieces = int(costs.sum()), []
    count = _worth(threads, total)
    for group in groups[np.argsort(-counts[groups], kind="stable")]:  # small ones last, to even out the threads
        members = slice(ends[group] - counts[group], ends[group])
        pieces += _pieces(rows[members], matrices[group].T, out[members], math.ceil(count * costs[group] / total))
    threads.share(_gemm, pieces, count)
    return out


def _worth(threads: Threads, multiplications: int) -> int:
    """How many threads. Handoffs take turns at the GIL, so their time grows as each thread's work shrinks."""
    return min(threads.count, math.isqrt(multiplications // HANDOFF)) or 1


def _pieces(first: np.ndarray, second: np.ndarray, out: np.ndarray, count: int) -> list[Operands]:
    """Each piece packs all of the factor that is not cut, so that is the smaller one."""
    rows, width = out.shape
    if rows > max(width, FEW_ROWS):
        return [(first[part], second, out[part]) for part in _cut(rows, count, BLOCK)]
    if rows <= FEW_ROWS:
        count *= 1 + out.nbytes // (count * PIECE_BYTES)
    lead = LEAD // (len(second) * (rows + READ_ROWS))
    return [(first, second[:, part], out[:, part]) for part in _cut(width, count, BLOCK, lead)]


@functools.lru_cache(256)
def _cut(size: int, count: int, unit: int, lead: int = 0) -> list[slice]:
    """At most `count` slices, which begin at multiples of `unit`. The first is longer by about `lead`."""
    lead = min(lead, size // 2) // unit * unit
    step = unit * math.ceil((size - lead) / (unit * count))
    return [slice(start if start > lead else 0, start + step) for start in range(lead, size, step)]


def _gemm(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> None:
    # `matmul` keeps the GIL if its result is small, however long it takes. `dot` never does.
    rows, width = out.shape
    if rows == 1:
        first[0].dot(second, out[0])
    elif rows <= VECTOR_ROWS and width % BLOCK == 0:
        blocks = second.T.reshape(-1, 1, BLOCK, len(second)) @ first[..., None]
        out[:] = blocks.swapaxes(0, 1).reshape(rows, width)
    elif rows <= FEW_ROWS:
        out[:] = second.T.dot(first.T).T
    else:
        np.matmul(first, second, out=out)
