"""The ranks of one engine: they make its calls together, and fail together."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rollout.errors import DeviceMemoryError, PeerError, RequestError, RolloutError, WeightsError
from rollout.parallel.control_plane import LINK_ERRORS, Alarm, ControlPlane
from rollout.parallel.coordinator import LEAVE, SLEEP, Coordinator, EngineHooks
from rollout.parallel.step_sync import RankStatus, cast, tally
from rollout.scheduling.sequence import Sequence
from rollout_kernels.frameworks.groups import ProcessGroup
from rollout_kernels.interface.batch import Batch, Vote
from rollout_kernels.interface.ranks import Ranks, Shard

WAKE = "waking"
SHARED_ERRORS = {error.__name__: error for error in (RolloutError, WeightsError, RequestError, DeviceMemoryError)}


class DistributedCoordinator(Coordinator):
    def __init__(self, group: ProcessGroup, tensor: int, expert: int, deep_ep: bool, timeout: float) -> None:
        self._control_plane = ControlPlane(group, timeout)
        shards = Shard(group.rank % tensor, tensor), Shard(group.rank % expert, expert)
        self.ranks = Ranks(*shards, self._control_plane, deep_ep)
        self._shard = [group.global_ranks[rank] for rank in self._control_plane.run_of(tensor)]
        self._hooks = EngineHooks(*[lambda *_: None] * len(EngineHooks._fields))  # until `start`

    @property
    def replica(self) -> int:
        replicas = {rank // len(self._shard) for rank in self._shard}
        # A group may skip ranks. Its shards then need numbers that no other has.
        return replicas.pop() if len(replicas) == 1 else -1 - self._shard[0]

    @contextmanager
    def starting(self) -> Iterator[None]:
        try:
            with self.all_or_none(runs_callers_code=True):
                yield
        except BaseException:
            self.close()
            raise

    def start(self, hooks: EngineHooks, settings: dict[str, Any], seed: int) -> int:
        settings = settings | {"tensor_parallel": self.ranks.tensor.size, "expert_parallel": self.ranks.expert.size}
        texts = {name: repr(value) for name, value in settings.items()}
        all_texts, seeds = zip(*self._control_plane.gather([texts, seed], topic="the engine's start"), strict=True)
        for rank, theirs in enumerate(all_texts):
            for name, first in all_texts[0].items():
                if theirs[name] != first:
                    raise RolloutError(f"{name} differs: {first} on rank 0, but {theirs[name]} on rank {rank}")
        self._hooks = hooks
        return seeds[self._control_plane.rank - self.ranks.tensor.rank]

    @contextmanager
    def all_or_none(self, *, runs_callers_code: bool = False) -> Iterator[None]:
        try:
            with super().all_or_none():
                yield
        except Alarm:
            raise _first_error(self._regroup(None)) from None
        except BaseException as error:
            if isinstance(error, LINK_ERRORS) and not runs_callers_code:
                self._control_plane.give_up(str(error))
            self._regroup(_report(error))
            raise

    def meet(self, call: str) -> None:
        with self.all_or_none():
            calls = self._gather_calls(call)
        if set(calls) != {call}:
            raise _other_call(call, calls)

    @contextmanager
    def unwinding(self, call: str, error: BaseException | None = None) -> Iterator[None]:
        if error and not self._control_plane.lost:
            with suppress(PeerError):
                self._regroup(_report(error))
        failure = None
        while not self._control_plane.lost:
            try:
                with self.all_or_none():
                    calls = self._gather_calls(call)
            except Exception as raised:
                failure = failure or raised
                continue
            if set(calls) == {call}:
                break
            if call == SLEEP and LEAVE in calls:  # then this rank is in a session too, and has to leave it first
                raise _other_call(call, calls)
        if self._control_plane.lost:
            with suppress(*LINK_ERRORS):
                yield
        else:
            with self.all_or_none():
                yield
                self.barrier(call)
        if failure and not error:
            raise failure

    def barrier(self, stage: str) -> None:
        self._control_plane.gather(None, topic=stage)

    def unanimous(self, choice: bool) -> bool:
        return all(self._control_plane.gather(bool(choice), topic="a choice"))

    def wake(self, wake: Callable[[], None]) -> None:
        self._gather_calls(WAKE)

    def idle(self) -> None:
        self._serve(RankStatus())

    def same_sequences(self, make: Callable[[], list[Sequence]]) -> list[Sequence]:
        if self.ranks.tensor.size == 1:
            return make()

        def compare(digest: str | None, report: list[str] | None) -> list[Any]:
            with self.all_or_none():
                return self._control_plane.gather([digest, report], self.ranks.tensor.size, "submit()")

        try:
            sequences = make()
        except Exception as error:
            compare(None, _report(error))
            raise
        digests, reports = zip(*compare(_digest(sequences), None), strict=True)
        shard = self._control_plane.run_of(self.ranks.tensor.size)
        if any(reports):
            raise _first_error(list(reports), shard.start)
        if len(set(digests)) > 1:
            raise RequestError(
                f"ranks {shard[0]} to {shard[-1]} form a tensor shard, but differ in prompts, params or state_dict()"
            )
        return sequences

    def vote(self, batch: Batch) -> Vote | None:
        vote = tally(cast(self._control_plane, self.ranks, RankStatus.of(batch)))
        return vote if self.ranks.expert.size > 1 else None

    def fewest_pages(self, pages: int) -> int:
        return min(self._control_plane.gather(pages, self.ranks.tensor.size, "growing the cache"))

    def close(self) -> None:
        self._control_plane.close()

    def _gather_calls(self, call: str) -> list[str]:
        """Which call each rank is in, once all are in one. A rank that needs to wake has the others wake with it."""
        while True:
            while not all(status.meeting for status in self._serve(RankStatus(meeting=True))):
                pass
            self._hooks.drain()
            calls = self._control_plane.gather(call, topic="the start of a call")
            if WAKE in calls:
                self._hooks.wake()
            if call == WAKE or WAKE not in calls:
                return calls

    def _serve(self, status: RankStatus) -> list[RankStatus]:
        statuses = cast(self._control_plane, self.ranks, status)
        if vote := tally(statuses):
            self._hooks.serve(vote)
        return statuses

    def _regroup(self, report: list[str] | None) -> list[Any]:
        """Bring every rank to the same state after an error. Returns their reports."""
        try:
            reports = self._control_plane.regroup(report)
            self._hooks.reset()
        except LINK_ERRORS as error:
            self._control_plane.give_up(str(error))
            with suppress(*LINK_ERRORS):
                self._hooks.reset()
            raise PeerError(str(error)) from error
        return reports


def _report(error: BaseException) -> list[str]:
    return [type(error).__name__, str(error)]


def _first_error(reports: list[Any], first_rank: int = 0) -> RolloutError:
    """Of the same class if it is one of ours, so that one `except` clause serves all ranks."""
    rank, (kind, message) = next((rank, report) for rank, report in enumerate(reports, first_rank) if report)
    if kind in SHARED_ERRORS:
        return SHARED_ERRORS[kind](f"on rank {rank}: {message}")
    return PeerError(f"rank {rank} raised {kind}: {message}")


def _other_call(call: str, calls: list[str]) -> PeerError:
    rank = next(rank for rank, other in enumerate(calls) if other != call)
    return PeerError(f"this rank is at {call}, but rank {rank} is at {calls[rank]}: all must make the same calls")


def _digest(sequences: list[Sequence]) -> str:
    digest = hashlib.blake2b(
        repr([(sequence.key, sequence.tokens["id"].tobytes()) for sequence in sequences]).encode(), digest_size=16
    )
    for group in dict.fromkeys(sequence.group for sequence in sequences):
        digest.update(group.cache_keys.tobytes() + repr(group.params).encode())
    return digest.hexdigest()
