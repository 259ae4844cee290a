"""Tile shapes and step sizes, worked out from the model's shape and the GPU."""

import bisect
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from rollout_kernels.cuda.runtime import ITEM_BYTES, DeviceProperties
from rollout_kernels.interface.batch import Batch, Vote
from rollout_kernels.interface.layers import FP8_BLOCK, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import PAGE_SIZE

PREFILL_TOKENS = 8192
LOGIT_ROWS = 512  # the head and the sampler take this many rows at a time, which bounds the float32 logits
LOW_LATENCY_TOKENS = 128  # the most that a rank sends through DeepEP's low-latency kernels, which sizes their buffer

TOKEN_BUDGET = 256  # up to here, GEMMs take little longer than reading their weights

# The tokens that graphs are captured for. A step is padded to the next size.
BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 2048, 128))
BUCKETS += tuple(range(2048, 4097, 256))


SKINNY_ROWS = 128  # up to here a GEMM is bound by its weights' bytes, and Triton's starts sooner than cuBLAS's
MOST_SPLITS = 8
ROW_TILES = 16  # go through all the weights together


def padded(tokens: int) -> int:
    return BUCKETS[bisect.bisect_left(BUCKETS, tokens)] if tokens <= BUCKETS[-1] else -(-tokens // 256) * 256


class StepShape(NamedTuple):
    """All that the launches of a forward pass depend on."""

    tokens: int  # padded
    split_kv: bool  # attention in parts that are merged, which suits short rows. Long ones fill the GPU by themselves.
    runs_last_layer: bool
    vote: Vote | None  # with its tokens padded

    @classmethod
    def of(cls, batch: Batch) -> "StepShape":
        vote, tokens = batch.vote, padded(len(batch.token_ids))
        if vote:
            vote = vote._replace(most_tokens=padded(vote.most_tokens))
            tokens = tokens if vote.any_prefilling else vote.most_tokens  # then all ranks run the same graph
        decodes = batch.output_count or (vote and not vote.any_prefilling)
        split_kv = tokens <= (BUCKETS[-1] if decodes else 2 * TOKEN_BUDGET)
        return cls(tokens, split_kv, batch.runs_last_layer or (split_kv and not vote), vote)


class GemmTile(NamedTuple):
    rows: int
    width: int
    depth: int
    splits: int  # of the depth, so that a narrow GEMM still fills the GPU
    stages: int
    warps: int

    def launch_options(self) -> dict[str, int]:
        blocks = {"BLOCK_M": self.rows, "BLOCK_N": self.width, "BLOCK_K": self.depth}
        return blocks | {"warps": self.warps, "stages": self.stages}


class AttentionTile(NamedTuple):
    rows: int  # tokens times the query heads of one group
    slots: int
    warps: int
    stages: int
    items: int  # long spans are cut until there are about this many, enough to fill the GPU
    merged_rows: int = 0  # of partial results, at a time


class Tuning:
    def __init__(self, spec: ModelSpec, properties: DeviceProperties) -> None:
        self.spec, self.properties = spec, properties
        hopper = properties.capability == 90 and spec.dtype != "float32"
        heads, kv_heads, head_dim, mla = spec.attention
        self.hopper_mla = hopper and mla is not None and (mla.rank, head_dim) == (512, 64)
        # Query heads that attend together. Under MLA all could, but registers hold few results.
        divisors = (count for count in range(64 if self.hopper_mla else 16, 0, -1) if heads % count == 0)
        self.ratio = next(divisors) if mla else heads // kv_heads
        self.groups = heads // self.ratio
        self.dim_block = max(next_power_of_2(spec.attention.value_width), 16)
        # What memory delivers in the gap between two GEMMs. A kernel does not end before its prefetches do.
        self.prefetch_bytes = properties.multiprocessors * 32 << 10

    def gemm(self, rows: int, weight: Weight, splittable: bool) -> GemmTile | None:
        """None where cuBLAS is quicker."""
        if weight.scale_rows:
            aligned = weight.shape[0] % 16 == weight.shape[1] % (4 * FP8_BLOCK) == 0
            if self.lays_scales_for_blas(rows) and weight.scale_rows == FP8_BLOCK and aligned:
                return None
            return self._split(self._fp8_tile(rows, splittable), rows, weight, 3 * splittable)
        # Layers that take only microseconds gain from Triton's quicker start for longer.
        most = SKINNY_ROWS if self.spec.hidden_size <= 2048 else SKINNY_ROWS // 2
        if rows > most or (weight.dtype or self.spec.dtype) == "float32":
            return None
        tile_rows = max(next_power_of_2(rows), 16)
        tile_depth = 128 if tile_rows <= 64 else 64
        # A narrow GEMM takes most of the shared memory, or its few programs would start early and crowd together.
        stages = self.properties.shared_memory * (3 if splittable else 2) // 4 // ((64 + tile_rows) * tile_depth * 2)
        tile = GemmTile(tile_rows, 64, tile_depth, 1, min(stages, 6 if splittable else 384 // tile_depth), 4)
        return self._split(tile, rows, weight, splittable)

    def lays_scales_for_blas(self, rows: int) -> bool:
        return self.properties.has_blockwise_blas and rows > SKINNY_ROWS

    def expert_gemm(self, pairs_per_expert: float) -> GemmTile:
        """With room for an expert that is busier than most, so that its weights are still read once."""
        rows = min(max(next_power_of_2(int(1.5 * pairs_per_expert) + 1), 16), 128)
        if self.spec.quantization:
            return GemmTile(min(rows, 64), 64 if rows <= 32 else 128, FP8_BLOCK, 1, 4 if rows == 32 else 3, 4)
        width, depth, stages, warps = (
            (64, 128, 3, 4) if rows <= 32 else (128, 64, 3, 4) if rows == 64 else (128, 64, 3, 8)
        )
        return GemmTile(rows, width, depth * 2 // ITEM_BYTES[self.spec.dtype], 1, stages, warps)

    def head_gemm(self, rows: int) -> GemmTile:
        depth = 128 // ITEM_BYTES[self.spec.dtype]
        return GemmTile(16, 64, depth, 1, 4, 4) if rows <= 32 else GemmTile(64, 128, depth, 1, 3, 4)

    def _fp8_tile(self, rows: int, splittable: bool) -> GemmTile:
        """Small enough that three share a multiprocessor: one multiplies while the others scale their sums."""
        width, stages = (64, 6 if splittable and rows <= 32 else 4) if rows <= SKINNY_ROWS else (128, 3)
        return GemmTile(min(max(next_power_of_2(rows), 16), 64), width, FP8_BLOCK, 1, stages, 4)

    def _split(self, tile: GemmTile, rows: int, weight: Weight, crowding: int) -> GemmTile:
        """Until there are that many programs for each multiprocessor."""
        width, depth = weight.shape
        room = crowding * self.properties.multiprocessors // (cdiv(width, tile.width) * cdiv(rows, tile.rows))
        most = min(MOST_SPLITS * SKINNY_ROWS // max(rows, SKINNY_ROWS), room, depth // 256)
        return tile._replace(splits=1 << max(most, 1).bit_length() - 1)

    def prefill_attention(self) -> AttentionTile:
        return self._attention(128, 64, warps=8, stages=3)

    def partial_attention(self, rows: int) -> AttentionTile:
        """A tall tile reads a group's prompt once, but takes longer to get going."""
        if rows * self.ratio <= 32:
            return self._attention(16, 64, warps=4, stages=3)
        return self._attention(64, 32, warps=4, stages=4)

    def last_attention(self, rows: int) -> AttentionTile:
        """The more programs there are, the smaller each is, so that most are on the GPU at once."""
        crowding = rows * self.groups / self.properties.multiprocessors
        if crowding < 1.5:
            return self._attention(16, 64, warps=2, stages=3)._replace(merged_rows=32)
        tile = self._attention(16, 32 if crowding < 20 else 16, warps=1, stages=3)
        # One warp would be slow on a span far above the mean, so that is cut even though the GPU is full.
        return tile._replace(items=max(tile.items, rows), merged_rows=4)

    def _attention(self, rows: int, slots: int, warps: int, stages: int) -> AttentionTile:
        """Sizes are for 128 channels of 2 bytes, and shrink for larger heads or less shared memory."""
        items = cdiv(2 * self.properties.multiprocessors, self.groups)
        if self.hopper_mla:
            return AttentionTile(64, 64, 8, 1, items)
        if self.spec.attention.mla:
            return AttentionTile(16, 16, 4, 1 if self.spec.dtype == "float32" else 3, items)
        head_bytes = self.dim_block * ITEM_BYTES[self.spec.dtype]
        shrink = max(head_bytes // 256, 1) * (2 if self.properties.shared_memory < 128 << 10 else 1)
        rows = max(rows // shrink, next_power_of_2(self.ratio), 16)
        return AttentionTile(rows, max(slots // shrink, PAGE_SIZE), warps, stages, items)
