"""Opens the control plane's sockets, from every rank to every other.

Addresses go through the store behind the trainer's group. A collective would do too, but on NCCL it needs the
trainer's device and stream, and one that times out ruins the group.
"""

import hashlib
import itertools
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import zmq

from rollout.parallel.transport import Sockets
from rollout_kernels.frameworks.groups import ProcessGroup, within

POLL_SECONDS = 0.005
STORE_GRACE = 1.0  # seconds beyond the time limit, in which a store that still answers says how many came


def connect_ranks(
    sockets: Sockets, group: ProcessGroup, timeout: float
) -> tuple[zmq.Socket, dict[int, zmq.Socket], bytes]:
    """This rank's inbox, an outbox for each other rank, and a password by which they tell each other from strays.

    On one host the sockets are on loopback. Across hosts they are encrypted, with keys that only the group has.
    """
    with closing(within(timeout, lambda: _Rendezvous(group, timeout))) as rendezvous:
        one_host = rendezvous.all_on(host_identity())
        interface, name = ("127.0.0.1", "127.0.0.1") if one_host else _own_address()
        public, secret = (b"", None) if one_host else zmq.curve_keypair()
        inbox = sockets.open(zmq.PULL, f"tcp://{interface}:*", secret)
        port = inbox.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        ranks = rendezvous.all_gather([f"tcp://{name}:{port}", public.decode(), secrets.token_hex(8)])
    outboxes = {  # they do not reconnect, so each stops being writable when its rank dies
        rank: sockets.open(zmq.PUSH, address, secret, key, sndhwm=0, reconnect_ivl=-1)
        for rank, (address, key, _) in enumerate(ranks)
        if rank != group.rank
    }
    return inbox, outboxes, ranks[0][2].encode()


def host_identity() -> str:
    """Equal for processes that share a loopback interface, which containers on one machine need not."""
    identity = socket.gethostname()
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return identity


class _Rendezvous:
    """The store's keys for one attempt to meet. Whoever ends it, in success or not, closes it for all.

    Paddle's store takes tens of milliseconds to answer, so the ranks wait on one counter and not on a key each.
    """

    def __init__(self, group: ProcessGroup, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = group.store, group.rank, len(group.global_ranks), timeout
        self._root = f"rollout/{_short_hash(repr(group.global_ranks))}"
        attempts = (f"{self._root}/{attempt}" for attempt in itertools.count(self._store.add(self._root, 0)))
        self._prefix = next(prefix for prefix in attempts if not self._store.add(f"{prefix}/closed", 0))

    def all_on(self, host: str) -> bool:
        key = f"{self._prefix}/host/{_short_hash(host)}"
        self._barrier("hosts", lambda: self._store.add(key, 1))
        return within(self._timeout, lambda: self._store.add(key, 0)) == self._size

    def all_gather(self, value: Any) -> list[Any]:
        keys = [f"{self._prefix}/value/{rank}" for rank in range(self._size)]
        self._barrier("values", lambda: self._store.set(keys[self._rank], json.dumps(value)))
        return within(self._timeout, lambda: [json.loads(self._store.get(key)) for key in keys])

    def close(self) -> None:
        def mark() -> None:
            if self._store.add(f"{self._prefix}/closed", 1) == 1:
                self._store.add(self._root, 1)  # where later attempts start to look

        with suppress(ConnectionError, TimeoutError):  # the store may have gone with its rank
            within(STORE_GRACE, mark)

    def _barrier(self, stage: str, post: Callable[[], object]) -> None:
        def post_and_wait() -> int:
            post()
            deadline = time.monotonic() + self._timeout
            arrived = self._store.add(f"{self._prefix}/{stage}", 1)
            while arrived < self._size and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                arrived = self._store.add(f"{self._prefix}/{stage}", 0)
            return arrived

        if (arrived := within(self._timeout + STORE_GRACE, post_and_wait)) < self._size:
            raise TimeoutError(f"only {arrived} of {self._size} ranks built their engine within {self._timeout:g} s")


def _short_hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _own_address() -> tuple[str, str]:
    """The interface to listen on, and the name by which other hosts reach it."""
    master = os.environ.get("MASTER_ADDR") or os.environ.get("PADDLE_MASTER", "").partition(":")[0]
    master = master or socket.gethostname()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # sends nothing, but picks the route
        own = probe.getsockname()[0]
    # A host often resolves its own name to loopback, where the others resolve it to an address that works.
    return ("*", master) if own.startswith("127.") and own != master else (own, own)
