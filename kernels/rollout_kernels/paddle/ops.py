"""One step's operations. Activations are float32; only the weights, the cache and the products with weights are in
the model's dtype."""

from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.interface.batch import Batch, multimodal_of
from rollout_kernels.interface.layers import LayerSpec, Linear, MLAWeights, MoEWeights, Rotary, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import Ints
from rollout_kernels.paddle.attention import Attention
from rollout_kernels.paddle.collectives import Collective
from rollout_kernels.paddle.moe import MoE
from rollout_kernels.paddle.runtime.place import Place
from rollout_kernels.paddle.vision import Encoding


class PaddleOps:
    """Implements `Ops`. A negative entry in `token_ids` marks a finished request slot."""

    outputs: Tensor  # set by `keep_outputs`

    def __init__(
        self,
        spec: ModelSpec,
        place: Place,
        weights: Mapping[Weight, Tensor],
        cache: Sequence[Tensor],
        tensor_shard: Collective,
        moe: MoE | None,
        batch: Batch,
        token_ids: Ints,
        features: list[Tensor],
    ) -> None:
        self._spec, self._place, self._weights, self._cache, self._batch = spec, place, weights, cache, batch
        self._tensor_shard, self._moe = tensor_shard, moe
        self._multimodal, self._features = multimodal_of(batch), features
        self._live = live = np.flatnonzero(token_ids >= 0)
        self._token_ids = place.upload(np.maximum(token_ids, 0))
        self._padding = token_ids == spec.padding_idx
        self._live_rows = place.upload(live) if len(live) < len(token_ids) else None
        self._live_slots = place.upload(batch.cache_slots[live])
        self._attention = Attention(spec.attention, place, batch)
        self._rotations = {rotary: self._rotation(rotary) for rotary in spec.rotaries}

    @property
    def runs_last_layer(self) -> bool:
        return self._batch.runs_last_layer

    @property
    def has_images(self) -> bool:
        return self._multimodal is not None

    def embed(self, table: Weight) -> Tensor:
        hidden = self._weights[table].gather(self._token_ids).astype("float32")
        if self._padding.any():
            hidden = hidden * self._place.upload((~self._padding).astype(np.float32)[:, None])
        return _scaled(hidden, self._spec.scales.embedding)

    def place_images(self, hidden: Tensor) -> Tensor:
        tower, place = self._spec.vision, self._place
        assert tower and self._multimodal
        for clips, features, rows in self._multimodal.encoder_batches:
            if clips:
                tower.forward(encoding := Encoding(tower, place, self._weights, self._project, self._norm, clips))
                self._features[:] = [encoding.features]
            hidden.scatter_(place.upload(rows), self._features[0].gather(place.upload(features)))
        return hidden

    def project_qkv(
        self, hidden: Tensor, norm: Weight, qkv: Linear, head_norms: tuple[Weight, Weight] | None, layer: LayerSpec
    ) -> Tensor:
        spec, eps = layer.attention, layer.norm_eps
        heads = self._project(self._norm(hidden, norm, eps), qkv)
        if head_norms:
            by_head = heads.reshape([heads.shape[0], -1, spec.head_dim])
            queries, keys, values = by_head.split([spec.heads, spec.kv_heads, spec.kv_heads], axis=1)
            parts = [self._norm(queries, head_norms[0], eps), self._norm(keys, head_norms[1], eps), values]
            heads = paddle.concat(parts, axis=1).flatten(1)
        queries, entries = self._rotate(heads, layer).split([spec.heads * spec.head_dim, -1], axis=1)
        self._write_cache(entries, layer)
        return queries

    def project_mla(self, hidden: Tensor, norm: Weight, weights: MLAWeights, layer: LayerSpec) -> Tensor:
        spec, mla, rows = layer.attention, layer.attention.mla, hidden.shape[0]
        assert mla is not None
        down = self._multiply(self._norm(hidden, norm, layer.norm_eps), weights.down)
        queries, compressed, key = down.split([-1, mla.rank, spec.head_dim], axis=1)
        if weights.query:
            queries = self._multiply(self._norm(queries, weights.query[0], mla.norm_eps), weights.query[1])
        plain, rotated = queries.reshape([rows, spec.heads, -1]).split([mla.key_dim, -1], axis=2)
        rotated = self._rotate(paddle.concat([rotated.flatten(1), key], axis=1), layer)
        rotated, key = rotated.split([-1, spec.head_dim], axis=1)
        self._write_cache(paddle.concat([self._norm(compressed, weights.norm, mla.norm_eps), key], axis=1), layer)
        absorbed = self._by_head(plain * self._spec.score_scale, weights.up, slice(mla.key_dim), transpose=False)
        return paddle.concat([absorbed, rotated.reshape([rows, spec.heads, -1])], axis=2).flatten(1)

    def attend(self, queries: Tensor, layer: LayerSpec) -> Tensor:
        return self._attention(queries, self._cache[layer.number])

    def expand_values(self, attended: Tensor, up: Weight, layer: LayerSpec) -> Tensor:
        assert layer.attention.mla is not None
        by_head = attended.reshape([attended.shape[0], layer.attention.heads, -1])
        return self._by_head(by_head, up, slice(layer.attention.mla.key_dim, None), transpose=True).flatten(1)

    def project_gated(self, hidden: Tensor, norm: Weight, gate_up: Linear, layer: LayerSpec) -> Tensor:
        return self._gated(self._norm(hidden, norm, layer.norm_eps), gate_up)

    def add_projection(self, hidden: Tensor, inputs: Tensor, linear: Linear) -> Tensor:
        return self._add(hidden, self._multiply(inputs, linear.weight), linear.bias)

    def add_experts(
        self, hidden: Tensor, norm: Weight, experts: MoEWeights, image_experts: MoEWeights | None, layer: LayerSpec
    ) -> Tensor:
        assert self._moe is not None
        inputs = self._norm(hidden, norm, layer.norm_eps)
        if image_experts and self._multimodal:
            term, chosen = self._moe.mix_apart(inputs, self._live, self._multimodal.image_rows, experts, image_experts)
        else:
            term, chosen = self._moe.mix(inputs, self._live, experts)
        if self._batch.routes is not None:
            self._batch.routes[:, layer.moe_index] = chosen
        if experts.shared is None:
            return self._add(hidden, term, None)
        gate_up, down = experts.shared
        return self._add(hidden, term + self._multiply(self._gated(inputs, gate_up), down.weight), down.bias)

    def keep_outputs(self, hidden: Tensor, norm: Weight) -> None:
        batch = self._batch
        if batch.output_count:
            last_tokens = self._place.upload(batch.query_lens.cumsum()[batch.samples] - 1)
            self.outputs = _scaled(self._norm(hidden.gather(last_tokens), norm), self._spec.scales.logits)

    def _write_cache(self, entries: Tensor, layer: LayerSpec) -> None:
        entries = self._place.cast(entries, self._spec.dtype)
        self._cache[layer.number].scatter_(
            self._live_slots, entries if self._live_rows is None else entries.gather(self._live_rows)
        )
        if self._batch.on_cached:
            self._batch.on_cached(layer.number)

    def _by_head(self, inputs: Tensor, weight: Weight, rows: slice, transpose: bool) -> Tensor:
        """[tokens, heads, channels] times those rows of each head's part of the weight."""
        place = self._place
        matrices = self._weights[weight].reshape([inputs.shape[1], -1, weight.shape[1]])[:, rows]
        product = place.matmul(place.cast(inputs, self._spec.dtype).transpose([1, 0, 2]), matrices, transpose)
        return place.cast(product, "float32").transpose([1, 0, 2])

    def _norm(self, inputs: Tensor, weight: Weight, eps: float | None = None) -> Tensor:
        scale = ((inputs * inputs).mean(-1, keepdim=True) + (eps or self._spec.norm_eps)).rsqrt()
        return inputs * scale * self._place.cast(self._weights[weight], "float32")

    def _gated(self, inputs: Tensor, gate_up: Linear) -> Tensor:
        gate, up = self._project(inputs, gate_up).split(2, axis=1)
        return paddle.nn.functional.silu(gate) * up

    def _add(self, hidden: Tensor, term: Tensor, bias: Weight | None) -> Tensor:
        return hidden + _scaled(self._biased(self._tensor_shard.sum(term), bias), self._spec.scales.residual)

    def _project(self, inputs: Tensor, linear: Linear) -> Tensor:
        return self._biased(self._multiply(inputs, linear.weight), linear.bias)

    def _multiply(self, inputs: Tensor, weight: Weight) -> Tensor:
        place = self._place
        product = place.matmul(place.cast(inputs, self._spec.dtype), self._weights[weight], transpose=True)
        return place.cast(product, "float32")

    def _biased(self, values: Tensor, bias: Weight | None) -> Tensor:
        return values + self._weights[bias].astype("float32") if bias else values

    def _rotation(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Factors for each channel and for its partner, repeated for every head: Paddle broadcasts slowly. They also
        scale the queries and pass the values through, which saves ops in every layer."""
        spec, shape = self._spec, self._spec.attention
        positions = self._batch.positions[:, None]
        if self._multimodal and spec.vision:
            pairs = np.arange(len(rotary.frequencies))
            positions = self._multimodal.positions[np.where(pairs < spec.vision.spatial_pairs, 1 + pairs % 2, 0)].T
        angles = positions.astype(np.float32) * rotary.frequencies
        cos, sin = np.cos(angles) * rotary.scale, np.sin(angles) * rotary.scale
        value_heads = 0 if shape.mla else shape.kv_heads
        kinds = self._place.upload(np.repeat(range(3), [shape.heads, shape.kv_heads, value_heads]))

        def spread(first: np.ndarray, second: np.ndarray, value: float) -> Tensor:
            key = np.stack([first, second], axis=-1 if rotary.interleaved else -2).reshape(-1, shape.head_dim)
            factors = np.stack([key * spec.score_scale, key, np.full_like(key, value)], axis=1, dtype=np.float32)
            return self._place.upload(factors).gather(kinds, axis=1).flatten(1)

        return spread(cos, cos, 1), spread(-sin, sin, 0)

    def _rotate(self, heads: Tensor, layer: LayerSpec) -> Tensor:
        cos, sin = self._rotations[layer.rotary]
        distance = 1 if layer.rotary.interleaved else layer.attention.head_dim // 2
        partners = heads.reshape([-1, 2 * distance]).roll(distance, axis=1).reshape(heads.shape)
        return heads * cos + partners * sin


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale
