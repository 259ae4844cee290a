"""A mixture of experts. A *pair* is a token and one of its choices: pair = token * TOP_K + choice."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.matmul import multiply_tiles, store_tile, weight_rows
from rollout_kernels.cuda.kernels.overlap import start_next, wait_for_inputs
from rollout_kernels.cuda.kernels.rows import projected


@triton.jit
def route(
    choices: tl.tensor,
    weights: tl.tensor,
    routes: tl.tensor,
    logits: tl.tensor,
    choice_bias: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    place: tl.tensor,
    sharers: tl.tensor,
    layer: tl.tensor,
    LAYERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row chooses -1 if it is finished, is padding from `rows` up, or is routed by another of the `sharers`.

    `routes` gets every running row's choices all the same.
    """
    row = tl.program_id(0)
    expert, choice = tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOICE_BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    running = tl.load(live + row, row < rows, 0) != 0
    scores = projected(logits, None, expert, (expert < EXPERTS) & running, rows, EXPERTS, SPLITS)
    scores = tl.where(expert < EXPERTS, scores, float("-inf"))
    chances = tl.exp(scores - tl.max(scores))
    chances /= tl.sum(chances)
    merit = chances
    if choice_bias is not None:
        merit += tl.load(choice_bias + expert, expert < EXPERTS, 0.0)
    # A row of NaN must still choose distinct experts; the sampler reports it.
    merit = tl.where(expert < EXPERTS, tl.where(merit > -1e30, merit, -1e30), float("-inf"))
    chosen, weight = tl.zeros((CHOICE_BLOCK,), tl.int32), tl.zeros((CHOICE_BLOCK,), tl.float32)
    for index in range(TOP_K):
        best = tl.argmax(merit, 0)
        chosen = tl.where(choice == index, best, chosen)
        weight = tl.where(choice == index, tl.sum(tl.where(expert == best, chances, 0.0)), weight)
        merit = tl.where(expert == best, float("-inf"), merit)
    if NORMALIZE:
        weight /= tl.maximum(tl.sum(weight), 1e-12)
    tl.store(choices + row * TOP_K + choice, tl.where(running & (row % sharers == place), chosen, -1), choice < TOP_K)
    tl.store(routes + (row * LAYERS + layer) * TOP_K + choice, chosen, choice < TOP_K)
    tl.store(weights + row * TOP_K + choice, weight, choice < TOP_K)


@triton.jit
def clear_counts(counts: tl.tensor, HELD_BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    start_next(PDL)
    wait_for_inputs(PDL)
    tl.store(counts + tl.arange(0, HELD_BLOCK), 0)


@triton.jit
def list_pairs(
    counts: tl.tensor,
    lists: tl.tensor,
    choices: tl.tensor,
    pairs: tl.tensor,
    first_held: tl.tensor,
    capacity: tl.tensor,
    HELD: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each held expert's pairs. Their order varies, but a pair's result does not depend on its place in a tile."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    expert = tl.load(choices + pair, pair < pairs, -1).to(tl.int32) - first_held
    held = (expert >= 0) & (expert < HELD)
    tl.store(lists + expert * capacity + tl.atomic_add(counts + expert, 1, held, sem="relaxed"), pair, held)


@triton.jit
def expert_product(
    out: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    capacity: tl.tensor,
    HELD: tl.constexpr,
    HELD_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row of `out` for each listed pair. Without `lists`, expert e's pairs are those from e * capacity on."""
    experts = tl.arange(0, HELD_BLOCK)
    wait_for_inputs(PDL)
    start_next(PDL)
    sizes = tl.load(counts + experts, experts < HELD, 0)
    tiles = tl.cdiv(sizes, BLOCK_M)
    earlier = tl.cumsum(tiles) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= HELD:
        return
    m = (tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    used = m < tl.load(counts + expert)
    pair = (expert * capacity + m if lists is None else tl.load(lists + expert * capacity + m, used, 0)).to(tl.int64)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = weight + (expert * (2 if GATED else 1) * WIDTH + weight_rows(n, WIDTH, GATED)) * DEPTH
    total = multiply_tiles(
        rows, inputs + pair // PAIRS_PER_INPUT * DEPTH, used, 0, DEPTH, BLOCK_K, DEPTH % BLOCK_K == 0, False
    )
    store_tile(out + pair * WIDTH, used, total, WIDTH, GATED)


@triton.jit
def sum_pairs(
    out: tl.tensor,
    results: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    first_held: tl.tensor,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        expert = tl.load(choices + pair) - first_held
        held = (expert >= 0) & (expert < HELD)
        result = tl.load(results + pair * HIDDEN + column, held & (column < HIDDEN), 0.0)
        total += result.to(tl.float32) * tl.load(weights + pair, held, 0.0)
    tl.store(out + row * HIDDEN + column, total, column < HIDDEN)
