"""Tile shapes and step sizes, worked out from the model's shape and the chip."""

from typing import NamedTuple

from triton import next_power_of_2

from rollout_kernels.backend import ModelSpec
from rollout_kernels.cuda.runtime import ITEM_BYTES, Chip

PREFILL_TOKENS = 8192
LOGIT_ROWS = 512  # the head and the sampler take this many rows at a time, which bounds the float32 logits

# The rows that decode graphs are captured for. A step is padded to the next one.
BUCKETS = (1, 2, 4, 8, 16, 32, 48, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 2048, 128))
BUCKETS += tuple(range(2048, 4097, 256))


class ProductTile(NamedTuple):
    rows: int
    width: int
    depth: int
    splits: int
    stages: int
    warps: int = 4
    own_bytes: int = 0
    upcoming: int = 0
    trigger: int = 0


class AttentionTile(NamedTuple):
    rows: int  # tokens times the query heads of one KV head
    slots: int
    warps: int
    stages: int
    items: int = 0  # long spans are cut until there are about this many, enough to fill the chip
    shortest: int = 0  # but never into parts with fewer slots than this


class Tuning:
    MOST_SPLITS = 8
    MOST_SKINNY_ROWS = 128

    def __init__(self, spec: ModelSpec, chip: Chip) -> None:
        self.spec, self.chip = spec, chip
        self.ratio = spec.heads // spec.kv_heads
        self.dim_block = max(next_power_of_2(spec.head_dim), 16)
        # Tiles hold as many bytes whatever the dtype and head size, so that they fit in shared memory.
        self._slots = min(max(16384 // (self.dim_block * ITEM_BYTES[spec.dtype]), 16), 64)

    def product(self, rows: int, width: int, depth: int, splittable: bool) -> ProductTile | None:
        """None where cuBLAS is quicker."""
        if rows > 64 or self.spec.dtype == "float32":
            return None
        splits = 1
        while (
            splittable
            and splits < self.MOST_SPLITS
            and width // 64 * splits * 2 <= 2 * self.chip.multiprocessors
            and depth // splits >= 512
        ):
            splits *= 2
        return ProductTile(max(next_power_of_2(rows), 16), 64, 128, splits, 4)

    def own_attention(self, rows: int) -> AttentionTile:
        return AttentionTile(max(next_power_of_2(self.ratio), 16), self._slots, 4, 3, self._items(8), 128)

    def shared_attention(self, rows: int) -> AttentionTile:
        return AttentionTile(max(next_power_of_2(self.ratio), 64), self._slots, 4, 3, self._items(2), 256)

    def prefill_attention(self) -> AttentionTile:
        rows = 128 if self._slots == 64 else 64
        return AttentionTile(max(next_power_of_2(self.ratio), rows), self._slots, rows // 16, 3)

    def _items(self, per_multiprocessor: int) -> int:
        return -(-per_multiprocessor * self.chip.multiprocessors // self.spec.kv_heads)
