"""The model runner: the sequence table, which this backend keeps on the host, and the stages of a step."""

from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.interface.batch import PREVIOUS_TOKEN, Batch, SamplerOutput
from rollout_kernels.interface.layers import Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks
from rollout_kernels.interface.sequence_table import FINISHED, SEQUENCE, Ints
from rollout_kernels.paddle.collectives import Collective
from rollout_kernels.paddle.moe import EmptyStep, MoE
from rollout_kernels.paddle.ops import PaddleOps
from rollout_kernels.paddle.runtime.place import Place
from rollout_kernels.paddle.sampler import Sampler, listed_ids

REQUEST_SLOTS = 512


class ModelRunner:
    """Every step has ended before the next is planned, so a batch's lengths are those of the table."""

    def __init__(
        self, spec: ModelSpec, place: Place, weights: Mapping[Weight, Tensor], cache: Sequence[Tensor], ranks: Ranks
    ) -> None:
        self._spec, self._place, self._weights, self._cache = spec, place, weights, cache
        self.features: list[Tensor] = []  # those of the last encoder batch, once there was one
        self.tensor_shard = Collective(ranks.tensor, ranks.peers, place)
        self.expert_shard = Collective(ranks.expert, ranks.peers, place)
        self._moe = spec.moe and MoE(spec.moe, place, weights, ranks.tensor, self.expert_shard)
        self._sampler = Sampler(place, spec.vocab_limit, spec.vocab_limit_is_guess)
        self._sequences = np.zeros(REQUEST_SLOTS, SEQUENCE)

    def run(self, batch: Batch) -> SamplerOutput:
        token_ids = self._prepare(batch)
        if self._moe and not len(token_ids):
            self._spec.forward(EmptyStep(self._moe, batch))
        else:
            held = self._weights, self._cache, self.tensor_shard, self._moe
            self._spec.forward(ops := PaddleOps(self._spec, self._place, *held, batch, token_ids, self.features))
        if not batch.output_count:
            return SamplerOutput(np.empty(0, np.int32), *np.empty((2, 0), np.float32))
        request_slots, id_lists = batch.request_slots[batch.samples], batch.tables.id_lists
        output = self._sampler.draw(self._logits(ops.outputs), self._sequences[request_slots], id_lists)
        self._commit(request_slots, output.token_ids, id_lists)
        return output

    def _prepare(self, batch: Batch) -> Ints:
        """Returns the token ids, with FINISHED for the sequences that have stopped."""
        changed = batch.tables.changed_words
        self._sequences.view(np.int32)[changed] = batch.tables.sequences.view(np.int32)[changed]
        self._sequences["length"][batch.request_slots] += batch.query_lens
        last_tokens = self._sequences["last_token"][batch.token_slots]
        return np.where(batch.token_ids == PREVIOUS_TOKEN, last_tokens, batch.token_ids)

    def _logits(self, hidden: Tensor) -> Tensor:
        spec, place, head = self._spec, self._place, self._weights[self._spec.head]
        if spec.dtype == "float32":
            return place.matmul(hidden, head, transpose=True)
        # Paddle would round the logits to the head's dtype, so the head is widened, a tile at a time.
        rows = max(1, place.tile_bytes // (4 * spec.hidden_size))
        tiles = (head[first : first + rows].astype("float32") for first in range(0, spec.vocab_size, rows))
        return paddle.concat([place.matmul(hidden, tile, transpose=True) for tile in tiles], axis=1)

    def _commit(self, request_slots: Ints, token_ids: Ints, id_lists: Ints) -> None:
        sequences, last_tokens = self._sequences[request_slots], self._sequences["last_token"]
        token_ids[sequences["last_token"] == FINISHED] = FINISHED
        rows, stop_ids = listed_ids(id_lists, sequences["stop_start"], sequences["stop_end"])
        last_tokens[request_slots] = np.maximum(token_ids, FINISHED)
        last_tokens[request_slots[rows[token_ids[rows] == stop_ids]]] = FINISHED
