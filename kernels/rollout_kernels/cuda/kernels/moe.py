"""A mixture of experts. A *pair* is a token and one of its choices: pair = token * TOP_K + choice."""

import triton
import triton.language as tl

from rollout_kernels.cuda.kernels.gemm import multiply_tiles, projected, store_tile
from rollout_kernels.cuda.kernels.pdl import start_next, wait_for_inputs


@triton.jit
def _within_top_groups(merit: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr) -> tl.tensor:
    expert, group = tl.arange(0, merit.shape[0]), tl.arange(0, triton.next_power_of_2(GROUPS))
    member = expert[None, :] // SIZE == group[:, None]
    merits = tl.where(member, merit[None, :], float("-inf"))
    highest, best = tl.max(merits, 1, return_indices=True)
    worth = highest + tl.max(tl.where(expert[None, :] == best[:, None], float("-inf"), merits), 1)
    ahead = (worth[None, :] > worth[:, None]) | ((worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None]))
    return tl.max(tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < TOP, merits, float("-inf")), 0)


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
    first_id: tl.tensor,
    LAYERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    LEAST_SUM: tl.constexpr,
    SCALE: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row chooses -1 if it is finished, is padding from `rows` up, or is routed by another of the `sharers`.

    `routes` gets all running rows' choices, plus `first_id`. Without LEAST_SUM the weights are not normalised.
    """
    row = tl.program_id(0)
    expert, choice = tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOICE_BLOCK)
    start_next(PDL)
    wait_for_inputs(PDL)
    running = tl.load(live + row, row < rows, 0) != 0
    scores = projected(logits, None, expert, (expert < EXPERTS) & running, rows, EXPERTS, SPLITS)
    if SIGMOID:
        chances = tl.sigmoid(scores)
    else:
        scores = tl.where(expert < EXPERTS, scores, float("-inf"))
        chances = tl.exp(scores - tl.max(scores))
        chances /= tl.sum(chances)
    merit = chances
    if choice_bias is not None:
        merit += tl.load(choice_bias + expert, expert < EXPERTS, 0.0)
    # A row of NaN must still choose distinct experts; the sampler reports it.
    merit = tl.where(expert < EXPERTS, tl.where(merit > -1e30, merit, -1e30), float("-inf"))
    if TOP_GROUPS < GROUPS:
        merit = _within_top_groups(merit, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    chosen, weight = tl.zeros((CHOICE_BLOCK,), tl.int32), tl.zeros((CHOICE_BLOCK,), tl.float32)
    for index in range(TOP_K):
        best = tl.argmax(merit, 0)
        chosen = tl.where(choice == index, best, chosen)
        weight = tl.where(choice == index, tl.sum(tl.where(expert == best, chances, 0.0)), weight)
        merit = tl.where(expert == best, float("-inf"), merit)
    if LEAST_SUM is not None:
        weight /= tl.maximum(tl.sum(weight), LEAST_SUM)
    tl.store(choices + row * TOP_K + choice, tl.where(running & (row % sharers == place), chosen, -1), choice < TOP_K)
    tl.store(routes + (row * LAYERS + layer) * TOP_K + choice, first_id + chosen, running & (choice < TOP_K))
    tl.store(weights + row * TOP_K + choice, weight * SCALE, choice < TOP_K)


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
def expert_gemm(
    out: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor,
    scale_stride: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    capacity: tl.tensor,
    HELD: tl.constexpr,
    HELD_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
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
    total = multiply_tiles(
        weight, weight_scales, inputs, input_scales, scale_stride, expert * (1 + GATED) * WIDTH, tl.program_id(0),
        pair // PAIRS_PER_INPUT, used, WIDTH, DEPTH, 0, DEPTH,
        SCALE_ROWS, GATED, BLOCK_N, BLOCK_K, DEPTH % BLOCK_K == 0, False,
    )  # fmt: skip
    store_tile(out + pair * WIDTH, used, total, tl.program_id(0), WIDTH, GATED, False)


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
