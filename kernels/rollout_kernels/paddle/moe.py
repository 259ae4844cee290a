"""The routed experts of a layer. The host chooses and sorts; the products are the device's."""

from collections.abc import Callable, Mapping

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.interface.batch import Batch, multimodal_of
from rollout_kernels.interface.layers import MoEConfig, MoEWeights, Weight
from rollout_kernels.interface.ranks import Shard
from rollout_kernels.paddle.collectives import Collective
from rollout_kernels.paddle.runtime.place import Place

NONE = -1  # as an expert or a row


class MoE:
    def __init__(
        self, config: MoEConfig, place: Place, weights: Mapping[Weight, Tensor], tensor: Shard, exchange: Collective
    ) -> None:
        self._config, self._place, self._weights = config, place, weights
        self._tensor, self._exchange = tensor, exchange

    def mix(self, inputs: Tensor, live: np.ndarray, experts: MoEWeights) -> tuple[Tensor, np.ndarray]:
        """This rank's term of the tensor shard's sum, and each row's experts. Rows that are not `live` get zeros."""
        chosen, shares = self._route(inputs, experts)
        if self._exchange.shard.size > 1:
            own = live[live % self._tensor.size == self._tensor.rank]
            return self._mix_across_ranks(inputs, chosen, shares, own, experts), chosen
        only_live = np.full_like(chosen, NONE)
        only_live[live] = chosen[live]
        return self._run_held(inputs, only_live, shares, experts), chosen

    def mix_apart(
        self, inputs: Tensor, live: np.ndarray, image_rows: np.ndarray, text: MoEWeights, image: MoEWeights
    ) -> tuple[Tensor, np.ndarray]:
        """`mix`, with each row going to the experts of its modality. The image experts' ids follow the others'."""
        is_image = np.isin(live, image_rows)
        text_term, chosen = self.mix(inputs, live[~is_image], text)
        image_term, image_chosen = self.mix(inputs, live[is_image], image)
        chosen[image_rows] = image_chosen[image_rows] + self._config.experts
        return text_term + image_term, chosen

    def serve(self, experts: MoEWeights) -> None:
        """For a rank with no tokens of its own."""
        self.mix(self._zeros(1, experts.router.shape[1]), np.empty(0, np.int64), experts)

    def _route(self, inputs: Tensor, experts: MoEWeights) -> tuple[np.ndarray, np.ndarray]:
        """Each row's experts and their weights, both [rows, top_k]."""
        config, router = self._config, self._place.cast(self._weights[experts.router], "float32")
        logits = self._place.matmul(inputs, router, transpose=True)
        scores = (logits.sigmoid() if config.sigmoid else paddle.nn.functional.softmax(logits)).numpy()
        merits = scores + self._weights[experts.choice_bias].numpy() if experts.choice_bias else scores
        if config.top_groups < config.groups:
            grouped = merits.reshape(len(merits), config.groups, -1)
            places = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable").argsort()
            merits = np.where(places[..., None] < config.top_groups, grouped, -np.inf).reshape(merits.shape)
        chosen = np.argsort(-merits, axis=1, kind="stable")[:, : config.top_k]
        shares = np.take_along_axis(scores, chosen, axis=1)
        if config.normalize:
            shares /= np.maximum(shares.sum(1, keepdims=True), config.least_sum)
        return chosen, shares * np.float32(config.scale)

    def _mix_across_ranks(
        self, inputs: Tensor, chosen: np.ndarray, shares: np.ndarray, own: np.ndarray, experts: MoEWeights
    ) -> Tensor:
        """Each rank fills its rows of one table, so a sum gathers them. A second sum adds up the experts' results."""
        exchange, (rows, width) = self._exchange, inputs.shape
        counts = exchange.counts(len(own))
        if not sum(counts):
            return self._zeros(rows, width)
        in_table = sum(counts[: exchange.shard.rank]) + np.arange(len(own))
        sources, results = np.full(sum(counts), NONE), np.full(rows, NONE)
        sources[in_table], results[own] = own, in_table

        routes = self._place.upload(np.concatenate([chosen, shares], axis=1, dtype=np.float32))
        table = exchange.sum(self._take(paddle.concat([inputs, routes], axis=1), sources))
        inputs, routes = table.split([width, -1], axis=1)
        chosen, shares = np.split(routes.numpy(), 2, axis=1)
        return self._take(exchange.sum(self._run_held(inputs, chosen.astype(np.int64), shares, experts)), results)

    def _run_held(self, inputs: Tensor, chosen: np.ndarray, shares: np.ndarray, experts: MoEWeights) -> Tensor:
        """The weighted sum over those of each row's experts that this rank holds."""
        place, shard, (rows, top_k) = self._place, self._exchange.shard, chosen.shape
        held = self._config.experts // shard.size
        local = chosen.ravel() - shard.rank * held
        pairs = np.flatnonzero((local >= 0) & (local < held))
        if not len(pairs):
            return self._zeros(*inputs.shape)
        pairs = pairs[np.argsort(local[pairs], kind="stable")]
        counts = np.bincount(local[pairs], minlength=held)
        sorted_inputs = inputs.gather(place.upload(pairs // top_k))
        gate, up = place.grouped_matmul(sorted_inputs, self._weights[experts.gate_up], counts).split(2, axis=1)
        outputs = place.grouped_matmul(paddle.nn.functional.silu(gate) * up, self._weights[experts.down], counts)

        # Gathered rather than scattered, so that the terms are always added in one order.
        positions = np.full(rows * top_k, NONE)
        positions[pairs] = np.arange(len(pairs))
        weights = np.where(positions == NONE, np.float32(0), shares.ravel()).reshape(rows, 1, top_k)
        terms = self._take(outputs, positions).reshape([rows, top_k, -1])
        return place.matmul(place.upload(weights), terms).reshape([rows, -1])

    def _take(self, table: Tensor, rows: np.ndarray) -> Tensor:
        """Zeros for NONE."""
        if (rows == NONE).any():
            table = paddle.concat([table, self._zeros(1, table.shape[1])])
        return table.gather(self._place.upload(rows % table.shape[0]))

    def _zeros(self, rows: int, width: int) -> Tensor:
        return self._place.upload(np.zeros((rows, width), np.float32))


class EmptyStep:
    """Implements `Ops` for a batch of no tokens, in which only the experts have anything to do."""

    def __init__(self, moe: MoE, batch: Batch) -> None:
        self._moe, self.runs_last_layer, self.has_images = moe, batch.runs_last_layer, bool(multimodal_of(batch))

    def add_experts(self, _: None, norm: Weight, experts: MoEWeights, images: MoEWeights | None, layer: object) -> None:
        self._moe.serve(experts)
        if images:
            self._moe.serve(images)

    def __getattr__(self, op: str) -> Callable[..., None]:
        return lambda *_: None
