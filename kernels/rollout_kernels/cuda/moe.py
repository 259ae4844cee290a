"""The launches that put tokens through this rank's experts, and the interface of what brings them from other ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from triton import cdiv, next_power_of_2

from rollout_kernels.cuda.buffers import ExpertSpace, Weights, Workspace
from rollout_kernels.cuda.gemm import Gemms
from rollout_kernels.cuda.kernels import moe as kernels
from rollout_kernels.cuda.runtime import Pointer, Program, launch
from rollout_kernels.cuda.tuning import Tuning
from rollout_kernels.interface.layers import MoEWeights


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
    work: Workspace
    experts: MoEWeights

    @property
    def space(self) -> ExpertSpace:
        return self.work.experts

    def run(self, routed: Routed, first_held: int = 0) -> Program:
        """Choices count from `first_held`. Those of other ranks' experts add nothing."""
        space, held, hidden = self.space, self.space.held, self.tuning.spec.hidden_size
        top_k = space.moe.top_k
        pairs = routed.rows * top_k
        listing = space.counts, space.lists, routed.choices, pairs, first_held, space.rows
        summing = routed.out, space.results, routed.choices, routed.weights, first_held
        grid = routed.rows, cdiv(hidden, 1024)
        return [
            launch(kernels.clear_counts, (1,), space.counts, HELD_BLOCK=next_power_of_2(held)),
            launch(kernels.list_pairs, (cdiv(pairs, 256),), *listing, HELD=held, BLOCK=256),
            *self._gemms(routed.tokens, space.counts, space.lists, space.rows, pairs),
            launch(kernels.sum_pairs, grid, *summing, HELD=held, TOP_K=top_k, HIDDEN=hidden, BLOCK=1024),
        ]

    def run_sorted(self, tokens: Pointer, counts: Pointer, capacity: int, pairs: int) -> Program:
        """For at most `pairs` tokens laid out [expert, capacity]. `space.results` gets theirs, unweighted, likewise."""
        return self._gemms(tokens, counts, None, capacity, pairs)

    def _gemms(self, tokens: Pointer, counts: Pointer, lists: Pointer | None, capacity: int, pairs: int) -> Program:
        space, gemms = self.space, Gemms(self.tuning, self.weights, self.work)
        tile = self.tuning.expert_gemm(pairs / space.moe.experts)
        tiles = min(space.held, pairs) + pairs // tile.rows
        for out, inputs, weight, gated in (
            (space.gated, tokens, self.experts.gate_up, True),
            (space.results, space.gated, self.experts.down, False),
        ):
            stacked, pairs_per_input = weight.shape[0] // space.held, space.moe.top_k if gated and lists else 1
            rows = pairs // pairs_per_input if lists else space.held * capacity
            gemms.launch(
                kernels.expert_gemm,
                (cdiv(stacked, tile.width), tiles),
                *(out, *gemms.operands(inputs, weight, rows), counts, lists, capacity),
                HELD=space.held,
                HELD_BLOCK=next_power_of_2(space.held),
                WIDTH=stacked // (1 + gated),
                DEPTH=weight.shape[1],
                PAIRS_PER_INPUT=pairs_per_input,
                SCALE_ROWS=weight.scale_rows,
                GATED=gated,
                **tile.launch_options(),
            )
        return gemms.program


class Exchange(Protocol):
    """Takes tokens to the ranks that hold their experts, and brings back the weighted sums."""

    name: str

    def acquire(self) -> None:
        """Take what it holds only while the engine generates. Collective."""

    def release(self) -> None:
        """Give that back. Collective."""

    def mix(self, routed: Routed, held: HeldExperts, all_decoding: bool) -> Program:
        """Every rank of the expert shard gives the same number of rows."""

    def graph(self, rows: int, program: Program) -> Callable[[], None]:
        """What runs a step in which every rank decodes that many rows."""
