"""What comes before and after latent attention. A page of one layer is [token, latent and then rotated channels]."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.overlap import start_next, wait_for_inputs
from rollout_kernels.cuda.kernels.rows import projected


@triton.jit
def _rotary(angles: tl.tensor, HALF: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """For each rotated channel: itself, its partner, and the factors of the two."""
    channel = tl.arange(0, triton.next_power_of_2(2 * HALF))[None, :]
    pair, second = (channel // 2, channel % 2) if INTERLEAVED else (channel % HALF, channel // HALF % 2)
    partner = channel + (1 - 2 * second) * (1 if INTERLEAVED else HALF)
    cos, sin = tl.load(angles + pair, channel < 2 * HALF, 0.0), tl.load(angles + HALF + pair, channel < 2 * HALF, 0.0)
    return channel, partner, cos, sin * (2 * second - 1)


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
    channel, partner, cos, sin = _rotary(angles + row * 2 * HALF, HALF, INTERLEAVED)
    key, inside = parts + QUERY_WIDTH + RANK, channel < 2 * HALF
    rotated = projected(key, None, channel, inside, rows, WIDTH, SPLITS) * cos
    rotated += projected(key, None, partner, inside, rows, WIDTH, SPLITS) * sin
    tl.store(cached + RANK + channel, rotated, inside & running)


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
            channel, partner, cos, sin = _rotary(angles + tl.minimum(m, rows - 1) * ROTATED, HALF, INTERLEAVED)
            inside = (m < rows) & (channel < ROTATED)
            own, other = tl.load(inputs + DEPTH + channel, inside, 0.0), tl.load(inputs + DEPTH + partner, inside, 0.0)
            tl.store(out + WIDTH + channel, (own.to(tl.float32) * cos + other.to(tl.float32) * sin) * SCALE, inside)
