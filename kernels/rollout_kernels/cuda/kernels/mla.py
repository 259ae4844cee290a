"""What comes before and after MLA.

A page of one layer is [token, channel]: the latent, the first of each rotated pair, and then the second of each.
"""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.gemm import projected
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs


@triton.jit
def _store_rotated(
    out: tl.tensor, wanted: tl.tensor, a: tl.tensor, b: tl.tensor, angles: tl.tensor, HALF: tl.constexpr
) -> None:
    pair = tl.arange(0, a.shape[1])[None, :]
    inside = wanted & (pair < HALF)
    cos, sin = tl.load(angles + pair, inside, 0.0), tl.load(angles + HALF + pair, inside, 0.0)
    tl.store(out + pair, a * cos - b * sin, inside)
    tl.store(out + HALF + pair, b * cos + a * sin, inside)


@triton.jit
def _norm_into(
    out: tl.tensor,
    wanted: tl.tensor,
    parts: tl.tensor,
    gain: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    channel = tl.arange(0, triton.next_power_of_2(SIZE))
    values = projected(parts, None, channel, channel < SIZE, tl.num_programs(0), WIDTH, SPLITS)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + EPS) * tl.load(gain + channel, channel < SIZE, 0.0)
    tl.store(out + channel, values, (channel < SIZE) & wanted)


@triton.jit
def cache_latent(
    query_latents: tl.tensor,
    cache: tl.tensor,
    parts: tl.tensor,
    query_gain: tl.tensor,
    gain: tl.tensor,
    angles: tl.tensor,
    live: tl.tensor,
    cache_slots: tl.tensor,
    QUERY_WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SPLITS: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Norms both latents, rotates the rest of the key, and caches that."""
    WIDTH: tl.constexpr = QUERY_WIDTH + RANK + 2 * HALF
    row, rows = tl.program_id(0), tl.num_programs(0)
    start_next(PDL)
    cached = cache + tl.load(cache_slots + row).to(tl.int64) * (RANK + 2 * HALF)
    wait_for_inputs(PDL)
    running = tl.load(live + row) != 0
    if query_gain is not None:
        _norm_into(query_latents + row * QUERY_WIDTH, True, parts, query_gain, QUERY_WIDTH, WIDTH, SPLITS, EPS)
    _norm_into(cached, running, parts + QUERY_WIDTH, gain, RANK, WIDTH, SPLITS, EPS)
    key, pair = parts + QUERY_WIDTH + RANK, tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    a = projected(key, None, 2 * pair if INTERLEAVED else pair, pair < HALF, rows, WIDTH, SPLITS)
    b = projected(key, None, 2 * pair + 1 if INTERLEAVED else HALF + pair, pair < HALF, rows, WIDTH, SPLITS)
    _store_rotated(cached + RANK, running, a, b, angles + row * 2 * HALF, HALF)


@triton.jit
def multiply_by_head(
    out: tl.tensor,
    inputs: tl.tensor,
    up: tl.tensor,
    angles: tl.tensor,
    rows: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `angles`, takes each head's query to the latent and rotates the rest. Without, its latent to its value."""
    ABSORB: tl.constexpr = angles is not None
    DEPTH: tl.constexpr = KEY_DIM if ABSORB else RANK
    WIDTH: tl.constexpr = RANK if ABSORB else VALUE_DIM
    ROTATED: tl.constexpr = 2 * HALF if ABSORB else 0
    n, head = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :], tl.program_id(1)
    m = (tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    inputs += m * INPUT_STRIDE + head * (DEPTH + ROTATED)
    out += (m * tl.num_programs(1) + head) * (WIDTH + ROTATED)
    up += head * (KEY_DIM + VALUE_DIM) * RANK
    start_next(PDL)
    wait_for_inputs(PDL)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, DEPTH, BLOCK_K):
        k = done + tl.arange(0, BLOCK_K)
        places = up + k[:, None] * RANK + n if ABSORB else up + (KEY_DIM + n) * RANK + k[:, None]
        weights = tl.load(places, (k[:, None] < DEPTH) & (n < WIDTH), 0.0)
        tile = tl.load(inputs + k[None, :], (m < rows) & (k[None, :] < DEPTH), 0.0)
        total = tl.dot(tile, weights, total, input_precision="ieee")
    tl.store(out + n, total * SCALE, (m < rows) & (n < WIDTH))
    if ABSORB:  # noqa: SIM102 (one is settled at compile time)
        if tl.program_id(0) == 0:
            PAIRS: tl.constexpr = triton.next_power_of_2(HALF)
            if INTERLEAVED:  # read whole, because every other channel would be a load of its own
                channel = tl.arange(0, 2 * PAIRS)[None, :]
                both = tl.load(inputs + DEPTH + channel, (m < rows) & (channel < ROTATED), 0.0)
                a, b = tl.split(tl.reshape(both, (BLOCK_M, PAIRS, 2)))
            else:
                pair = tl.arange(0, PAIRS)[None, :]
                a = tl.load(inputs + DEPTH + pair, (m < rows) & (pair < HALF), 0.0)
                b = tl.load(inputs + DEPTH + HALF + pair, (m < rows) & (pair < HALF), 0.0)
            a, b = a.to(tl.float32) * SCALE, b.to(tl.float32) * SCALE
            _store_rotated(out + WIDTH, m < rows, a, b, angles + m * ROTATED, HALF)
