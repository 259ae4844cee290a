"""Control messages between ranks: small JSON values, in order, with a time limit."""

import json
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import zmq

from rollout.errors import RolloutError
from rollout.parallel.rendezvous import connect_ranks
from rollout.parallel.transport import LINGER_MS, TICK_MS, Sockets
from rollout_kernels.frameworks.groups import ProcessGroup, within

LINK_ERRORS = (ConnectionError, TimeoutError)
_ALARM, _HEARTBEAT, _LOST = "alarm", "alive", "lost"


class Alarm(Exception):
    """Another rank has failed, and waits for this one to call `ControlPlane.regroup`."""


class ControlPlane:
    """Implements `Peers`. Once a rank is found dead or silent, it is `lost` on every rank and for good."""

    def __init__(self, group: ProcessGroup, timeout: float) -> None:
        self.rank, self.size, self.timeout = group.rank, len(group.global_ranks), timeout
        self.lost: str | None = None  # why
        self._group = group
        self._subgroups: dict[int, ProcessGroup | None] = {}
        self._received: list[deque[tuple[str, Any]]] = [deque() for _ in range(self.size)]
        self._last_received = [0.0] * self.size
        self._last_heartbeat = 0.0
        self._alarmed = False
        self._sockets = Sockets(linger=LINGER_MS, rcvtimeo=TICK_MS)
        self._inbox, self._outboxes, self._password = connect_ranks(self._sockets, group, timeout)

    def run_of(self, size: int) -> range:
        first = self.rank - self.rank % size
        return range(first, first + size)

    def gather(self, value: Any, size: int | None = None, topic: str = "the backend's exchange") -> list[Any]:
        """An alarm takes the place of its sender's next value, so all the ranks of a gather raise it or none does."""
        ranks = self.run_of(size or self.size)
        self._send(ranks, topic, value)
        self._wait(ranks, lambda rank: bool(self._received[rank]))
        topics = [self._received[rank][0][0] for rank in ranks]
        if _ALARM in topics:
            raise Alarm
        for rank, other in zip(ranks, topics, strict=True):
            if other != topic:
                raise RolloutError(f"the ranks are out of step: rank {self.rank} is at {topic}, rank {rank} at {other}")
        return [self._received[rank].popleft()[1] for rank in ranks]

    def subgroup(self, size: int) -> Any:
        if size == self.size:
            return self._group.native
        if size not in self._subgroups:
            nonce = self.gather(secrets.randbits(24), topic="a new subgroup")[0]
            self._subgroups[size] = within(self.timeout, lambda: self._group.split(size, nonce, self.timeout))
        subgroup = self._subgroups[size]
        return subgroup and subgroup.native

    def check_in(self) -> None:
        """Between steps that other ranks do not share: raise their alarm, and send a heartbeat for those that wait."""
        if self._alarmed:
            raise Alarm
        if (now := time.monotonic()) > self._last_heartbeat + self.timeout / 4:
            self._last_heartbeat = now
            self._send(self._outboxes, _HEARTBEAT, None)

    def regroup(self, report: Any) -> list[Any]:
        """Raise the alarm, or answer it. Drops all that was under way, and returns every rank's report."""

        def has_answered(rank: int) -> bool:
            received = self._received[rank]
            while received and received[0][0] != _ALARM:
                received.popleft()
            return bool(received)

        self._send(range(self.size), _ALARM, report)
        self._wait(range(self.size), has_answered)
        reports = [received.popleft()[1] for received in self._received]
        self._alarmed = any(topic == _ALARM for received in self._received for topic, _ in received)
        return reports

    def give_up(self, reason: str) -> None:
        if not self.lost:
            self._send(self._outboxes, _LOST, reason)
            self.lost = reason

    def close(self) -> None:
        self.lost = self.lost or "the engine is closed"
        self._sockets.close()
        for subgroup in filter(None, self._subgroups.values()):
            subgroup.destroy()
        self._subgroups.clear()

    def _send(self, ranks: Iterable[int], topic: str, value: Any) -> None:
        if self.lost:
            raise ConnectionError(self.lost)
        message = self._password + json.dumps([self.rank, topic, value]).encode()
        for rank in ranks:
            if rank == self.rank:
                self._deliver(message)
            else:
                with suppress(zmq.Again):  # it is dead, which waiting for it will show
                    self._outboxes[rank].send(message, zmq.NOBLOCK)

    def _wait(self, ranks: Iterable[int], has_arrived: Callable[[int], bool]) -> None:
        start = time.monotonic()
        next_check = start + TICK_MS / 1000
        gone_since: dict[int, float] = {}
        # Even if all have arrived, for one may have given up since.
        while self._inbox.getsockopt(zmq.EVENTS):
            self._deliver(self._inbox.recv())
        while ranks := [rank for rank in ranks if not has_arrived(rank)]:
            with suppress(zmq.Again):
                self._deliver(self._inbox.recv())
            if (now := time.monotonic()) < next_check:
                continue
            next_check = now + TICK_MS / 1000
            for rank in (rank for rank in ranks if not has_arrived(rank)):
                if now > max(start, self._last_received[rank]) + self.timeout:
                    self.give_up(reason := f"rank {rank} did not answer within {self.timeout:g} s")
                    raise TimeoutError(reason)
                connected = self._outboxes[rank].getsockopt(zmq.EVENTS)
                if not connected and now > gone_since.setdefault(rank, now) + LINGER_MS / 1000:
                    self.give_up(reason := f"rank {rank} has died, closed its engine, or cannot be reached")
                    raise ConnectionError(reason)

    def _deliver(self, message: bytes) -> None:
        if not message.startswith(self._password):
            return
        rank, topic, value = json.loads(message[len(self._password) :])
        self._last_received[rank] = time.monotonic()
        if topic == _LOST:
            self.lost = f"rank {rank} gave up: {value}"
            raise ConnectionError(self.lost)
        if topic != _HEARTBEAT:
            self._received[rank].append((topic, value))
            self._alarmed |= topic == _ALARM
