"""Which heads, MLP channels and experts of a model one rank holds."""

from collections.abc import Mapping
from typing import NamedTuple

from rollout.errors import RolloutError
from rollout.models.config import ModelConfig
from rollout_kernels.interface.ranks import Ranks, Shard


class ShardRange(NamedTuple):
    """A rank's `size` adjacent heads, channels or experts, out of the whole model's `total`."""

    total: int
    first: int
    size: int

    @property
    def end(self) -> int:
        return self.first + self.size

    def times(self, width: int) -> "ShardRange":
        return ShardRange(self.total * width, self.first * width, self.size * width)


class ShardSpec(NamedTuple):
    """Which rows, columns and experts of the whole model's tensors a rank's weight has."""

    rows: Mapping[str, ShardRange]  # by module, in the order that the weight stacks them
    columns: ShardRange | None = None  # None for a vector
    experts: ShardRange | None = None  # the rows repeat for each

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(part.size for part in self.rows.values()) * (self.experts.size if self.experts else 1)
        return (rows, self.columns.size) if self.columns else (rows,)


def whole(total: int) -> ShardRange:
    return ShardRange(total, 0, total)


def local_heads(config: ModelConfig, tensor: Shard) -> tuple[ShardRange, ShardRange]:
    """Query heads, and the KV heads that they attend with. Ranks repeat a KV head if there are too few."""
    heads, kv_heads = config.heads, config.kv_heads
    if heads % tensor.size:
        raise RolloutError(f"tensor_parallel={tensor.size} must divide the model's {heads} attention heads")
    if kv_heads % tensor.size and tensor.size % kv_heads:
        raise RolloutError(f"tensor_parallel={tensor.size} must divide, or be a multiple of, the {kv_heads} KV heads")
    keys = _share(kv_heads, tensor)
    return _share(heads, tensor), keys._replace(size=max(keys.size, 1))


def local_channels(size: int, tensor: Shard) -> ShardRange:
    """This rank's channels of an MLP. Ranks' shares differ by one at most."""
    if size < tensor.size:
        raise RolloutError(f"tensor_parallel={tensor.size} is more than the {size} channels of an MLP")
    return _share(size, tensor)


def local_experts(config: ModelConfig, ranks: Ranks) -> ShardRange:
    """This rank's experts, of which a dense model has none."""
    moe, size = config.moe, ranks.expert.size
    if moe is None:
        if size > 1:
            raise RolloutError(f"expert_parallel={size} needs a mixture of experts, but this {config.family} is dense")
        return whole(0)
    if moe.experts % size:
        raise RolloutError(f"expert_parallel={size} must divide the model's {moe.experts} experts")
    return _share(moe.experts, ranks.expert)


def _share(total: int, shard: Shard) -> ShardRange:
    first = total * shard.rank // shard.size
    return ShardRange(total, first, total * (shard.rank + 1) // shard.size - first)
