"""The ops, as launches. They only write a program, which is then compiled, run or captured as a whole."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from rollout_kernels.batch import SAMPLING_BLOCK, Vote
from rollout_kernels.cuda.buffers import Cache, Weights, Workspace
from rollout_kernels.cuda.experts import HeldExperts, Routed
from rollout_kernels.cuda.inputs import Fields, StepInputs
from rollout_kernels.cuda.kernels import attention, matmul, rows, sampling
from rollout_kernels.cuda.kernels.experts import route
from rollout_kernels.cuda.links import Links
from rollout_kernels.cuda.runtime import Call, Launch, Pointer, Product, launch
from rollout_kernels.cuda.tuning import LOGIT_ROWS, AttentionTile, ProductTile, Tuning
from rollout_kernels.model import Experts, Linear, Weight
from rollout_kernels.ranks import Shard


class Projected(NamedTuple):
    """A product whose partial sums and bias are left for the kernel that reads it to add up."""

    parts: Pointer | None
    bias: Pointer | None
    splits: int


@dataclass
class CudaOps:
    """`hidden` is the projection that the next norm still has to add to the float32 residual stream."""

    tuning: Tuning
    weights: Weights
    cache: Cache
    work: Workspace
    results: Pointer
    step: StepInputs
    links: Links
    vote: Vote | None
    runs_last_layer: bool = True
    on_cached: Callable[[int], None] | None = None
    mixtures: Iterator[int] = field(default_factory=itertools.count)
    program: list[Launch | Product | Call] = field(default_factory=list)

    @property
    def decoding(self) -> bool:
        return self.step.decoding

    def embed(self, table: Weight) -> Projected:
        spec, work, fields = self.tuning.spec, self.work, self.step.fields
        self._launch(
            rows.embed,
            (self.step.rows,),
            *(work.residual, work.angles, work.live, self._pointer(table), work.frequencies, work.last_tokens),
            *(fields.token_ids, fields.positions, fields.seats),
            HIDDEN=spec.hidden_size,
            HIDDEN_BLOCK=next_power_of_2(spec.hidden_size),
            HALF=spec.head_dim // 2,
            HALF_BLOCK=self.tuning.dim_block // 2,
            ROTARY_SCALE=float(spec.rotary.scale),
            SCALE=float(spec.scales.embedding),
            BLANK=-1 if spec.blank_token is None else spec.blank_token,
        )
        return Projected(None, None, 0)

    def project_qkv(
        self, hidden: Projected, norm: Weight, qkv: Linear, head_norms: tuple[Weight, Weight] | None, layer: int
    ) -> Pointer:
        spec, work = self.tuning.spec, self.work
        parts, bias, splits = self._project(self._norm(hidden, norm), qkv)
        head_block = 4 if splits > 1 else 16
        self._launch(
            rows.rotate_and_cache,
            (self.step.rows, cdiv(spec.heads + 2 * spec.kv_heads, head_block)),
            *(work.queries, self.cache.layer(layer), parts, bias, *map(self._pointer, head_norms or (None, None))),
            *(work.angles, work.live, self.step.fields.cache_slots),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HALF=spec.head_dim // 2,
            HALF_BLOCK=self.tuning.dim_block // 2,
            HEAD_BLOCK=head_block,
            INTERLEAVED=spec.rotary.interleaved,
            QUERY_SCALE=float(spec.scales.attention),
            SPLITS=splits,
            EPS=spec.norm_eps,
        )
        if self.on_cached:
            self.program.append(Call(functools.partial(self.on_cached, layer)))
        return work.queries

    def attend(self, queries: Pointer, layer: int) -> Pointer:
        work, step = self.work, self.step
        if not step.decoding:
            results = work.attended, None, None
            self._attend(attention.attend, max(step.item_count, 1), step.tile, layer, *results, step.items, queries)
            return work.attended
        parts = work.scratch.cast("float32"), work.log_masses, step.fields.first_parts
        self._attend(attention.attend, step.tile.items, step.tile, layer, *parts, step.items, queries)
        ratio_block = next_power_of_2(self.tuning.ratio)
        self._attend(
            attention.attend_and_merge,
            step.rows,
            step.last_tile,
            layer,
            work.attended,
            *parts,
            step.last_items,
            queries,
            RATIO_BLOCK=ratio_block,
            PART_BLOCK=max(step.last_tile.merged_rows // ratio_block, 1),
        )
        return work.attended

    def project_gated(self, hidden: Projected, norm: Weight, gate_up: Linear) -> Pointer:
        return self._gated(self._norm(hidden, norm), gate_up)

    def add_projection(self, hidden: Projected, inputs: Pointer, linear: Linear) -> Projected:
        count, bias = self.step.rows, self._pointer(linear.bias)
        width, depth = linear.weight.shape
        if self.links.tensor:
            out = self.work.scratch.cast(inputs.dtype)
            self._multiply(
                out, inputs, linear.weight, count, self.tuning.product(count, width, depth, splittable=False)
            )
            return self._summed_over_ranks(out, bias)
        if self.tuning.product(count, width, depth, splittable=True) or self.tuning.spec.scales.residual != 1:
            return self._project(inputs, linear)
        self._multiply(self.work.residual, inputs, linear.weight, count, None, add=True)
        return Projected(None, bias, 0)

    def add_experts(self, hidden: Projected, norm: Weight, experts: Experts) -> Projected:
        space, exchange, size = self.work.experts, self.links.exchange, self.tuning.spec.hidden_size
        unrounded = space.unrounded if experts.router.dtype else None
        normed = self._norm(hidden, norm, unrounded)
        total = self.vote.most_tokens if self.vote else self.step.rows
        self._route(unrounded or normed, experts, total)
        held, top_k = HeldExperts(self.tuning, self.weights, space, experts), space.routing.top_k
        all_decoding = self.vote is not None and not self.vote.any_prefilling and total <= space.rows_per_rank
        for first in range(0, total, space.rows_per_rank):
            routing = space.choices.plus(first * top_k), space.weights.plus(first * top_k)
            count = min(total - first, space.rows_per_rank)
            routed = Routed(count, normed.plus(first * size), *routing, space.mixed.plus(first * size))
            self.program += exchange.mix(routed, held, all_decoding) if exchange else held.run(routed)
        if not experts.shared:
            return self._summed_over_ranks(space.mixed, None)
        gate_up, down = experts.shared
        self._multiply(space.mixed, self._gated(normed, gate_up), down.weight, self.step.rows, None, add=True)
        return self._summed_over_ranks(space.mixed, self._pointer(down.bias))

    def sample(self, hidden: Projected, norm: Weight, head: Weight) -> None:
        spec, work = self.tuning.spec, self.work
        normed, logits = self._norm(hidden, norm, scale=spec.scales.logits), work.scratch.cast("float32")
        vocabulary: dict[str, Any] = {"VOCAB": spec.vocab_size, "LIMIT": spec.vocab_limit}
        for first in range(0, self.step.rows, LOGIT_ROWS):
            count = min(self.step.rows - first, LOGIT_ROWS)
            fields = Fields._make(pointer.plus(first) for pointer in self.step.fields)
            tile = self.tuning.product(count, spec.vocab_size, spec.hidden_size, splittable=False)
            self._multiply(logits, normed.plus(first * spec.hidden_size), head, count, tile)
            self._launch(
                sampling.remove_banned,
                (count,),
                *(work.banned, logits, work.id_lists, fields.temperature, fields.ban_start, fields.ban_end),
                **vocabulary,
            )
            self._launch(
                sampling.summarise_blocks,
                (cdiv(spec.vocab_limit, 4 * SAMPLING_BLOCK), count),
                *(work.block_tops, work.block_masses, logits, fields.temperature),
                **vocabulary,
                BLOCKS=work.blocks,
                GROUP=4,
            )
            self._launch(
                sampling.draw,
                (count,),
                *(self.results, work.last_tokens, logits, work.block_tops, work.block_masses, work.gathered),
                *(work.banned, work.id_lists, work.live.plus(first), fields.seats, fields.result_rows),
                *(fields.temperature, fields.top_p, fields.min_p, fields.block_draw, fields.token_draw, fields.top_k),
                *(fields.stop_start, fields.stop_end),
                **vocabulary,
                BLOCKS=work.blocks,
                warps=SAMPLING_BLOCK // 32,  # a thread for each column of a block
            )

    def _norm(self, hidden: Projected, gain: Weight, unrounded: Pointer | None = None, scale: float = 1) -> Pointer:
        spec, work = self.tuning.spec, self.work
        block = next_power_of_2(spec.hidden_size)
        self._launch(
            rows.add_and_norm,
            (self.step.rows,),
            *(work.normed, unrounded, work.residual, hidden.parts, hidden.bias, self._pointer(gain)),
            HIDDEN=spec.hidden_size,
            HIDDEN_BLOCK=block,
            SPLITS=hidden.splits,
            PARTS_SCALE=float(spec.scales.residual),
            SCALE=float(scale),
            EPS=spec.norm_eps,
            warps=min(max(block // 256, 1), 16 if hidden.splits > 1 else 8),
        )
        return work.normed

    def _gated(self, normed: Pointer, gate_up: Linear) -> Pointer:
        out = self.work.gated
        width, depth = gate_up.weight.shape
        tile = self.tuning.product(self.step.rows, width, depth, splittable=False)
        if tile and not gate_up.bias:
            self._skinny(out, normed, gate_up.weight, self.step.rows, tile, gated=True)
        else:
            parts, bias, splits = self._project(normed, gate_up)
            grid = self.step.rows, cdiv(width // 2, 2048)
            self._launch(rows.gate, grid, out, parts, bias, WIDTH=width // 2, BLOCK=2048, SPLITS=splits)
        return out

    def _route(self, inputs: Pointer, experts: Experts, total: int) -> None:
        space, count, logits = self.work.experts, self.step.rows, self.work.scratch.cast("float32")
        routing, (width, depth) = space.routing, experts.router.shape
        tile = None if experts.router.dtype else self.tuning.product(count, width, depth, splittable=True)
        self._multiply(logits, inputs, experts.router, count, tile)
        sharers = self.links.ranks.tensor if self.links.exchange else Shard()
        self._launch(
            route,
            (total,),
            *(space.choices, space.weights, space.routes, logits, self._pointer(experts.choice_bias), self.work.live),
            *(count, *sharers, next(self.mixtures)),
            LAYERS=routing.layers,
            EXPERTS=routing.experts,
            EXPERT_BLOCK=next_power_of_2(routing.experts),
            TOP_K=routing.top_k,
            CHOICE_BLOCK=next_power_of_2(routing.top_k),
            NORMALIZE=routing.normalize,
            SPLITS=tile.splits if tile else 1,
            warps=1,
        )

    def _summed_over_ranks(self, part: Pointer, bias: Pointer | None) -> Projected:
        if self.links.tensor:
            self.program.append(self.links.tensor.all_reduce(part, self.step.rows * self.tuning.spec.hidden_size))
        return Projected(part, bias, 1)

    def _project(self, inputs: Pointer, linear: Linear) -> Projected:
        width, depth = linear.weight.shape
        tile = self.tuning.product(self.step.rows, width, depth, splittable=True)
        out = self.work.scratch.cast("float32" if tile else inputs.dtype)
        self._multiply(out, inputs, linear.weight, self.step.rows, tile)
        return Projected(out, self._pointer(linear.bias), tile.splits if tile else 1)

    def _multiply(
        self, out: Pointer, inputs: Pointer, weight: Weight, count: int, tile: ProductTile | None, add: bool = False
    ) -> None:
        if tile:
            self._skinny(out, inputs, weight, count, tile, gated=False)
        else:
            width, depth = weight.shape
            pointer = self.weights.pointers[weight]
            self.program.append(Product(out, inputs, pointer, count, width, depth, self.work.product_scratch, add))

    def _skinny(
        self, out: Pointer, inputs: Pointer, weight: Weight, count: int, tile: ProductTile, gated: bool
    ) -> None:
        stacked, depth = weight.shape
        width = stacked // 2 if gated else stacked
        width_unit, depth_unit = math.gcd(width, 16), math.gcd(depth, tile.depth)
        grid = cdiv(stacked, tile.width), tile.splits
        pointer = self.weights.pointers[weight]
        upcoming = pointer.plus(stacked * depth)  # weights are stored in the order of their use
        stored_after = self.weights.arena.address + self.weights.size - upcoming.address
        split_tiles = cdiv(depth, tile.depth * tile.splits)
        self._launch(
            matmul.skinny_product,
            grid,
            *(out, inputs, pointer, count, width // width_unit, depth // depth_unit, split_tiles),
            self.tuning.prefetch_bytes // (stacked * tile.splits) // 128 * 128,
            min(self.tuning.prefetch_bytes // 2, stored_after) // (math.prod(grid) * tile.warps) // 128 * 128,
            WIDTH_UNIT=width_unit,
            DEPTH_UNIT=depth_unit,
            GATED=gated,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.width,
            BLOCK_K=tile.depth,
            WARPS=tile.warps,
            warps=tile.warps,
            stages=tile.stages,
        )

    def _attend(
        self, kernel: Any, programs: int, tile: AttentionTile, layer: int, *args: Pointer | int | None, **constants: Any
    ) -> None:
        spec = self.tuning.spec
        self._launch(
            kernel,
            (spec.kv_heads, programs),
            *(*args, self.cache.layer(layer), self.work.page_table, spec.max_pages),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            DIM_BLOCK=self.tuning.dim_block,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.slots,
            **constants,
            warps=tile.warps,
            stages=tile.stages,
        )

    def _pointer(self, weight: Weight | None) -> Pointer | None:
        return None if weight is None else self.weights.pointers[weight]

    def _launch(self, kernel: Any, grid: tuple[int, ...], *args: Pointer | int | None, **options: Any) -> None:
        self.program.append(launch(kernel, grid, *args, **options))
