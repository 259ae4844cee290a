"""How one model is spread over several processes."""

from typing import Any, NamedTuple, Protocol


class Shard(NamedTuple):
    """This process's rank among `size` adjacent ranks."""

    rank: int = 0
    size: int = 1


class Peers(Protocol):
    """The trainer's process group, borrowed. Each method is collective, and raises `ConnectionError` or
    `TimeoutError` if a rank is dead or silent."""

    rank: int  # within the group
    size: int
    timeout: float  # seconds

    def gather(self, value: Any, size: int | None = None) -> list[Any]:
        """Every rank's JSON value. With `size`, only this rank's run of that many adjacent ranks takes part."""

    def subgroup(self, size: int) -> Any:
        """The framework's own group object for this rank's run of `size` adjacent ranks. None under Paddle's gloo,
        unless that is all of them."""


class Ranks(NamedTuple):
    """Ranks of one tensor shard run the same batches, and each has a slice of the heads and of every MLP.

    The embedding, the head, norms, routers and the biases of `add_projection` are whole on every rank. If the expert
    shard has several ranks, each holds an equal run of whole experts; otherwise experts are sliced like any MLP.
    """

    tensor: Shard = Shard()
    expert: Shard = Shard()
    peers: Peers | None = None  # None if both shards are of one rank
    deep_ep: bool = True  # use it for the experts if it is there and can take the model
