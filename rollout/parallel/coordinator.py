"""What the engine asks of its fellow ranks, answered for an engine that has none."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from rollout.errors import DeviceMemoryError
from rollout.placement import launcher_rank
from rollout.scheduling.sequence import Sequence
from rollout_kernels.frameworks.groups import world_ranks
from rollout_kernels.interface.batch import Batch, Vote
from rollout_kernels.interface.ranks import Ranks

LEAVE, SLEEP = "the end of a session", "sleep()"


class EngineHooks(NamedTuple):
    """What other ranks can make an engine do, whichever call it is in."""

    wake: Callable[[], None]
    serve: Callable[[Vote], None]  # run an empty batch
    drain: Callable[[], None]
    reset: Callable[[], None]  # after an error: keep nothing but sound weights


class Coordinator:
    """Implements `StepSync`. `DistributedCoordinator` overrides every method."""

    ranks = Ranks()

    def __init__(self) -> None:
        self._launcher_rank, self._group_ranks = launcher_rank(), world_ranks()

    @property
    def replica(self) -> int | tuple[int, ...]:
        """Differs between processes that should draw differently. Either the launcher or a process group may know only
        some of them, as when each of a launcher's processes spawns several, so both count where they disagree."""
        self._group_ranks = self._group_ranks or world_ranks()
        ranks = tuple(rank for rank in dict.fromkeys([self._launcher_rank, *self._group_ranks]) if rank is not None)
        return ranks if len(ranks) > 1 else max(ranks, default=0)

    def starting(self) -> AbstractContextManager[None]:
        """`all_or_none` for the constructor, which ends with `start`."""
        return nullcontext()

    def start(self, hooks: EngineHooks, settings: dict[str, Any], seed: int) -> int:
        """Check that all ranks have these settings. Returns the tensor shard's seed."""
        return seed

    @contextmanager
    def all_or_none(self, *, runs_callers_code: bool = False) -> Iterator[None]:
        """An error in the block resets every rank and raises there too, when it next waits for this one.

        `ConnectionError` and `TimeoutError` mean that a rank is lost, unless they may be the caller's. Not nested.
        """
        try:
            yield
        except MemoryError as error:
            raise DeviceMemoryError(str(error)) from error

    def meet(self, call: str) -> None:
        """Start a collective call: serve the ranks that are still generating, until all have made it."""

    def unwinding(self, call: str, error: BaseException | None = None) -> AbstractContextManager[None]:
        """`meet` for `LEAVE` and `SLEEP`, which also run when an `error` is on its way up. So they outlast errors and
        wait for ranks that are in other calls, and the block runs even if a rank is lost."""
        return nullcontext()

    def barrier(self, stage: str) -> None:
        """Within `all_or_none`: go on only if all ranks got this far."""

    def unanimous(self, choice: bool) -> bool:
        return choice

    def wake(self, wake: Callable[[], None]) -> None:
        """Within `all_or_none`: have every rank wake."""
        wake()

    def idle(self) -> None:
        """Within `all_or_none`: let the ranks that need this one's experts take a step."""

    def same_sequences(self, make: Callable[[], list[Sequence]]) -> list[Sequence]:
        """Raises on the whole tensor shard unless all its ranks make the same."""
        return make()

    def vote(self, batch: Batch) -> Vote | None:
        return None

    def fewest_pages(self, pages: int) -> int:
        return pages

    def close(self) -> None:
        pass
