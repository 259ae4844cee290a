"""The ops, as launches. They only write a program, which is then compiled, run or captured as a whole."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from triton import cdiv, next_power_of_2

from rollout_kernels.cuda.buffers import KVCache
from rollout_kernels.cuda.communicators import Communicators
from rollout_kernels.cuda.gemm import Gemms, Projected
from rollout_kernels.cuda.inputs import StepInputs
from rollout_kernels.cuda.kernels.embedding import embed
from rollout_kernels.cuda.kernels.mla import cache_latent, multiply_by_head
from rollout_kernels.cuda.kernels.moe import route
from rollout_kernels.cuda.kernels.norm import add_and_norm
from rollout_kernels.cuda.kernels.rope import rotate_and_cache
from rollout_kernels.cuda.moe import HeldExperts, Routed
from rollout_kernels.cuda.runtime import Call, Pointer
from rollout_kernels.cuda.tuning import StepShape
from rollout_kernels.cuda.vision import StepImages
from rollout_kernels.interface.layers import FP8_BLOCK, LayerSpec, Linear, MLAWeights, MoEWeights, Weight
from rollout_kernels.interface.ranks import Shard


@dataclass
class CudaOps:
    """`hidden` is the projection that the next norm still has to add to the float32 residual stream."""

    gemms: Gemms
    cache: KVCache
    step: StepInputs
    communicators: Communicators
    shape: StepShape
    on_cached: Callable[[int], None] | None = None
    images: StepImages | None = None

    def __post_init__(self) -> None:
        gemms, self.runs_last_layer = self.gemms, self.shape.runs_last_layer
        self.tuning, self.work, self.program = gemms.tuning, gemms.work, gemms.program
        self._launch, self._pointer = gemms.launch, gemms.pointer

    @property
    def has_images(self) -> bool:
        return self.images is not None

    def embed(self, table: Weight) -> Projected:
        spec, work = self.tuning.spec, self.work
        for rotary in spec.rotaries:  # each launch writes the same rows, and one rotary's angles
            self._launch(
                embed,
                (self.step.tokens,),
                *(work.residual, work.angles[rotary], work.live, self._pointer(table), work.frequencies[rotary]),
                *(self.step.fields.token_ids, work.positions),
                HIDDEN=spec.hidden_size,
                HIDDEN_BLOCK=next_power_of_2(spec.hidden_size),
                HALF=len(rotary.frequencies),
                HALF_BLOCK=max(next_power_of_2(len(rotary.frequencies)), 8),
                ROTARY_SCALE=float(rotary.scale),
                SCALE=float(spec.scales.embedding),
                PADDING_IDX=-1 if spec.padding_idx is None else spec.padding_idx,
            )
        return Projected(None, None, 0)

    def place_images(self, hidden: Projected) -> Projected:
        assert self.images
        self.program += self.images.placing
        return hidden

    def project_qkv(
        self, hidden: Projected, norm: Weight, qkv: Linear, head_norms: tuple[Weight, Weight] | None, layer: LayerSpec
    ) -> Pointer:
        spec, work = layer.attention, self.work
        parts, bias, splits = self.gemms.project(self._norm(hidden, norm, layer), qkv, self.step.tokens)
        head_block = 4 if splits > 1 else 16
        self._launch(
            rotate_and_cache,
            (self.step.tokens, cdiv(spec.heads + 2 * spec.kv_heads, head_block)),
            *(work.queries, self.cache.layer(layer.number), parts, bias),
            *(*map(self._pointer, head_norms or (None, None)), work.angles[layer.rotary], work.live, work.cache_slots),
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            HALF=spec.head_dim // 2,
            HALF_BLOCK=max(next_power_of_2(spec.head_dim // 2), 8),
            HEAD_BLOCK=head_block,
            INTERLEAVED=layer.rotary.interleaved,
            QUERY_SCALE=float(self.tuning.spec.scales.attention),
            SPLITS=splits,
            EPS=layer.norm_eps,
        )
        self._cached(layer)
        return work.queries

    def project_mla(self, hidden: Projected, norm: Weight, weights: MLAWeights, layer: LayerSpec) -> Pointer:
        spec, work, count, gemms = layer.attention, self.work, self.step.tokens, self.gemms
        assert spec.mla is not None
        normed, width = self._norm(hidden, norm, layer), weights.down.shape[0]
        queries = work.scratch.cast(self.tuning.spec.dtype)
        if weights.query:
            parts, _, splits = gemms.project(normed, Linear(weights.down), count)
        else:
            parts, splits = gemms.multiply(queries, normed, weights.down, count), 1
        self._launch(
            cache_latent,
            (count,),
            *(work.attended, self.cache.layer(layer.number), parts, self._pointer(weights.query and weights.query[0])),
            *(self._pointer(weights.norm), work.angles[layer.rotary], work.live, work.cache_slots),
            QUERY_WIDTH=width - spec.slot_width,
            RANK=spec.mla.rank,
            HALF=spec.head_dim // 2,
            INTERLEAVED=layer.rotary.interleaved,
            SPLITS=splits,
            EPS=spec.mla.norm_eps,
            warps=8,
        )
        self._cached(layer)
        if weights.query:
            gemms.multiply(queries, work.attended, weights.query[1], count)
            width = weights.query[1].shape[0]
        scale = self.tuning.spec.score_scale * spec.value_width**0.5  # attention divides by that root
        return self._by_head(queries, width, weights.up, work.angles[layer.rotary], scale, layer)

    def expand_values(self, attended: Pointer, up: Weight, layer: LayerSpec) -> Pointer:
        return self._by_head(attended, layer.attention.heads * up.shape[1], up, None, 1.0, layer)

    def attend(self, queries: Pointer, layer: LayerSpec) -> Pointer:
        work, step = self.work, self.step
        parts = work.scratch.cast("float32"), work.lses, step.fields.first_parts
        inputs = queries, self.cache.layer(layer.number), work.page_table
        self.program += step.attention.launches(work.attended, parts, step.items, step.last_items, inputs)
        return work.attended

    def project_gated(self, hidden: Projected, norm: Weight, gate_up: Linear, layer: LayerSpec) -> Pointer:
        return self.gemms.gated(self._norm(hidden, norm, layer), gate_up, self.step.tokens)

    def add_projection(self, hidden: Projected, inputs: Pointer, linear: Linear) -> Projected:
        count, bias, gemms = self.step.tokens, self._pointer(linear.bias), self.gemms
        if self.communicators.tensor:
            out = self.work.scratch.cast(self.tuning.spec.dtype)
            return self._summed_over_ranks(gemms.multiply(out, inputs, linear.weight, count), bias)
        if self.tuning.gemm(count, linear.weight, splittable=True) or self.tuning.spec.scales.residual != 1:
            return gemms.project(inputs, linear, count)
        gemms.multiply(self.work.residual, inputs, linear.weight, count, add=True)
        return Projected(None, bias, 0)

    def add_experts(
        self, hidden: Projected, norm: Weight, experts: MoEWeights, image_experts: MoEWeights | None, layer: LayerSpec
    ) -> Projected:
        space, images = self.work.experts, self.images
        normed = self._norm(hidden, norm, layer, space.unrounded if experts.router.dtype else None)
        if image_experts and images:
            self._mix(space.mixed, experts, images.text_live, layer)
            self._mix(images.mixed, image_experts, images.image_live, layer, first_id=space.moe.experts)
            self.program += images.merging
        else:
            self._mix(space.mixed, experts, self.work.live, layer)
        if not experts.shared:
            return self._summed_over_ranks(space.mixed, None)
        gate_up, down = experts.shared
        gated = self.gemms.gated(normed, gate_up, self.step.tokens)
        self.gemms.multiply(space.mixed, gated, down.weight, self.step.tokens, add=True)
        return self._summed_over_ranks(space.mixed, self._pointer(down.bias))

    def keep_outputs(self, hidden: Projected, norm: Weight) -> None:
        self._norm(hidden, norm, None)

    def _norm(self, hidden: Projected, gain: Weight, layer: LayerSpec | None, exact: Pointer | None = None) -> Pointer:
        """Without a layer it is the last norm, whose result the head reads. `exact` gets a copy in float32."""
        spec, work, out_rows = self.tuning.spec, self.work, None if layer else self.step.fields.outputs
        block, in_fp8 = max(next_power_of_2(spec.hidden_size), FP8_BLOCK), spec.quantization and not out_rows
        quantised = self.gemms.in_fp8(work.quantised_normed, self.step.tokens) if in_fp8 else (None,) * 3
        self._launch(
            add_and_norm,
            (self.step.tokens,),
            *(work.normed, exact, *quantised),
            *(work.residual, hidden.parts, hidden.bias, self._pointer(gain), out_rows),
            HIDDEN=spec.hidden_size,
            HIDDEN_BLOCK=block,
            SPLITS=hidden.splits,
            PARTS_SCALE=float(spec.scales.residual),
            SCALE=float(spec.scales.logits if out_rows else 1),
            EPS=(layer or spec).norm_eps,
            warps=min(max(block // 256, 1), 16 if hidden.splits > 1 else 8),
        )
        return work.normed

    def _cached(self, layer: LayerSpec) -> None:
        if self.on_cached:
            self.program.append(Call(functools.partial(self.on_cached, layer.number)))

    def _by_head(
        self, inputs: Pointer, stride: int, up: Weight, angles: Pointer | None, scale: float, layer: LayerSpec
    ) -> Pointer:
        spec, out, tile = layer.attention, self.work.queries, self.tuning.head_gemm(self.step.tokens)
        assert spec.mla is not None
        width = spec.mla.rank if angles else spec.mla.value_dim
        self._launch(
            multiply_by_head,
            (cdiv(width, tile.width), spec.heads, cdiv(self.step.tokens, tile.rows)),
            *(out, inputs, self._pointer(up), angles, self.step.tokens),
            INPUT_STRIDE=stride,
            RANK=spec.mla.rank,
            KEY_DIM=spec.mla.key_dim,
            VALUE_DIM=spec.mla.value_dim,
            HALF=spec.head_dim // 2,
            INTERLEAVED=layer.rotary.interleaved,
            SCALE=scale,
            **tile.launch_options(),
        )
        return out

    def _mix(self, out: Pointer, experts: MoEWeights, live: Pointer, layer: LayerSpec, first_id: int = 0) -> None:
        """Puts the normed rows through the routed experts. Those that are not `live` get zeros."""
        space, exchange = self.work.experts, self.communicators.exchange
        size, vote = self.tuning.spec.hidden_size, self.shape.vote
        total = vote.most_tokens if vote else self.step.tokens
        self._route(experts, live, total, layer, first_id)
        held, top_k = HeldExperts(self.tuning, self.gemms.weights, self.work, experts), space.moe.top_k
        all_decoding = (
            vote is not None and not (vote.any_prefilling or vote.any_images) and total <= space.rows_per_rank
        )
        for first in range(0, total, space.rows_per_rank):
            chosen = space.choices.plus(first * top_k), space.weights.plus(first * top_k)
            count = min(total - first, space.rows_per_rank)
            routed = Routed(count, self.work.normed.plus(first * size), *chosen, out.plus(first * size))
            self.program += exchange.mix(routed, held, all_decoding) if exchange else held.run(routed)

    def _route(self, experts: MoEWeights, live: Pointer, total: int, layer: LayerSpec, first_id: int) -> None:
        space, count, moe = self.work.experts, self.step.tokens, self.work.experts.moe
        inputs = space.unrounded if experts.router.dtype else self.work.normed
        logits, _, splits = self.gemms.project(inputs, Linear(experts.router), count, exact=True)
        sharers = self.communicators.ranks.tensor if self.communicators.exchange else Shard()
        self._launch(
            route,
            (total,),
            *(space.choices, space.weights, space.routes, logits, self._pointer(experts.choice_bias), live),
            *(count, *sharers, layer.moe_index, first_id),
            LAYERS=moe.layers,
            EXPERTS=moe.experts,
            EXPERT_BLOCK=next_power_of_2(moe.experts),
            TOP_K=moe.top_k,
            CHOICE_BLOCK=next_power_of_2(moe.top_k),
            SIGMOID=moe.sigmoid,
            GROUPS=moe.groups,
            TOP_GROUPS=moe.top_groups,
            LEAST_SUM=moe.least_sum if moe.normalize else None,
            SCALE=float(moe.scale),
            SPLITS=splits,
            warps=1,
        )

    def _summed_over_ranks(self, part: Pointer, bias: Pointer | None) -> Projected:
        if self.communicators.tensor:
            self.program.append(
                self.communicators.tensor.all_reduce(part, self.step.tokens * self.tuning.spec.hidden_size)
            )
        return Projected(part, bias, 1)
