"""Which heads, MLP channels and experts of a model one rank holds."""

from collections.abc import Mapping
from typing import NamedTuple

from rollout.errors import RolloutError
from rollout.models.config import ModelConfig
from rollout_kernels.ranks import Ranks, Shard


class Held(NamedTuple):
    """A rank's run of `size` things, out of the whole model's `total`."""

    total: int
    first: int
    size: int

    @property
    def end(self) -> int:
        return self.first + self.size

    def times(self, width: int) -> "Held":
        return Held(self.total * width, self.first * width, self.size * width)


class Cut(NamedTuple):
    """How a rank's weight is cut from the whole model's tensors."""

    rows: Mapping[str, Held]  # by module, in the order that the weight stacks them
    columns: Held | None = None  # None for a vector
    experts: Held | None = None  # the rows repeat for each

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(held.size for held in self.rows.values()) * (self.experts.size if self.experts else 1)
        return (rows, self.columns.size) if self.columns else (rows,)


def whole(total: int) -> Held:
    return Held(total, 0, total)


def held_heads(config: ModelConfig, tensor: Shard) -> tuple[Held, Held]:
    """Query heads, and the KV heads that they attend with. Ranks repeat a KV head if there are too few."""
    heads, kv_heads = config.heads, config.kv_heads
    if heads % tensor.size:
        raise RolloutError(f"tensor_parallel={tensor.size} must divide the model's {heads} attention heads")
    if kv_heads % tensor.size and tensor.size % kv_heads:
        raise RolloutError(f"tensor_parallel={tensor.size} must divide, or be a multiple of, the {kv_heads} KV heads")
    keys = _share(kv_heads, tensor)
    return _share(heads, tensor), keys._replace(size=max(keys.size, 1))


def held_channels(size: int, tensor: Shard) -> Held:
    """Of an MLP. Ranks' shares differ by one at most."""
    if size < tensor.size:
        raise RolloutError(f"tensor_parallel={tensor.size} is more than the {size} channels of an MLP")
    return _share(size, tensor)


def held_experts(config: ModelConfig, ranks: Ranks) -> Held:
    """A dense model has none."""
    mixture, size = config.mixture, ranks.expert.size
    if mixture is None:
        if size > 1:
            raise RolloutError(f"expert_parallel={size} needs a mixture of experts, but this {config.family} is dense")
        return whole(0)
    if mixture.experts % size:
        raise RolloutError(f"expert_parallel={size} must divide the model's {mixture.experts} experts")
    return _share(mixture.experts, ranks.expert)


def held_expert_channels(size: int, ranks: Ranks) -> Held:
    return whole(size) if ranks.expert.size > 1 else held_channels(size, ranks.tensor)


def _share(total: int, shard: Shard) -> Held:
    first = total * shard.place // shard.size
    return Held(total, first, total * (shard.place + 1) // shard.size - first)
