"""The launches that put tokens through this rank's experts, and the interface of what brings them from other ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from triton import cdiv, next_power_of_2

from rollout_kernels.cuda.buffers import ExpertSpace, Weights
from rollout_kernels.cuda.kernels import experts as kernels
from rollout_kernels.cuda.runtime import Launch, Pointer, Program, launch
from rollout_kernels.cuda.tuning import Tuning
from rollout_kernels.model import Experts


class Routed(NamedTuple):
    """Tokens with their int64 choices and float32 weights, and where their weighted results go."""

    rows: int
    tokens: Pointer
    choices: Pointer
    weights: Pointer
    out: Pointer  # may be `tokens`


@dataclass
class HeldExperts:
    """One layer's."""

    tuning: Tuning
    weights: Weights
    space: ExpertSpace
    experts: Experts

    def run(self, routed: Routed, first_held: int = 0) -> Program:
        """Choices count from `first_held`. Those of other ranks' experts add nothing."""
        space, held, hidden = self.space, self.space.held, self.tuning.spec.hidden_size
        top_k = space.routing.top_k
        pairs = routed.rows * top_k
        listing = space.counts, space.lists, routed.choices, pairs, first_held, space.rows
        summing = routed.out, space.results, routed.choices, routed.weights, first_held
        grid = routed.rows, cdiv(hidden, 1024)
        return [
            launch(kernels.clear_counts, (1,), space.counts, HELD_BLOCK=next_power_of_2(held)),
            launch(kernels.list_pairs, (cdiv(pairs, 256),), *listing, HELD=held, BLOCK=256),
            *self._products(routed.tokens, space.counts, space.lists, space.rows, pairs),
            launch(kernels.sum_pairs, grid, *summing, HELD=held, TOP_K=top_k, HIDDEN=hidden, BLOCK=1024),
        ]

    def run_sorted(self, tokens: Pointer, counts: Pointer, capacity: int, pairs: int) -> Program:
        """For at most `pairs` tokens laid out [expert, capacity]. `space.results` gets theirs, unweighted, likewise."""
        return self._products(tokens, counts, None, capacity, pairs)

    def _products(
        self, tokens: Pointer, counts: Pointer, lists: Pointer | None, capacity: int, pairs: int
    ) -> list[Launch]:
        space, hidden, size = self.space, self.tuning.spec.hidden_size, self.space.routing.expert_size
        tile = self.tuning.expert_product(pairs / space.routing.experts)
        tiles = min(space.held, pairs) + pairs // tile.rows
        return [
            launch(
                kernels.expert_product,
                (cdiv(width * (1 + gated), tile.width), tiles),
                *(out, inputs, self.weights.pointers[weight], counts, lists, capacity),
                HELD=space.held,
                HELD_BLOCK=next_power_of_2(space.held),
                WIDTH=width,
                DEPTH=depth,
                PAIRS_PER_INPUT=space.routing.top_k if gated and lists else 1,
                GATED=gated,
                BLOCK_M=tile.rows,
                BLOCK_N=tile.width,
                BLOCK_K=tile.depth,
                warps=tile.warps,
                stages=tile.stages,
            )
            for out, inputs, weight, width, depth, gated in (
                (space.gated, tokens, self.experts.gate_up, size, hidden, True),
                (space.results, space.gated, self.experts.down, hidden, size, False),
            )
        ]


class Exchange(Protocol):
    """Takes tokens to the ranks that hold their experts, and brings back the weighted sums."""

    name: str

    def mix(self, routed: Routed, held: HeldExperts, all_decoding: bool) -> Program:
        """Every rank of the expert shard gives the same number of rows."""

    def graph(self, rows: int, program: Program) -> Callable[[], None]:
        """What runs a step in which every rank decodes that many rows."""
