"""ZeroMQ connections between processes: JSON values and raw bytes, a frame at a time.

One side listens, and holds one conversation at a time. A caller asks until it is answered, so a request that reaches
a closing socket costs nothing, and a second caller waits for its turn.
"""

import json
import math
import re
import threading
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import zmq
from zmq.utils import z85

from rollout.errors import PeerError, RolloutError, WeightsError
from rollout.inputs.validation import number

MESSAGE_BYTES = 16 << 20
TICK_MS = 100  # how often a waiting side connects, or checks that its peer is still connected
LAST_WORDS_MS = 1000  # for a message under way when its side closes

WEIGHTS, PREFILL = b"rollout weights", b"rollout prefill"  # connects, which say what the caller has come for
_PROBE = b""
_LOCAL = re.compile(r"ipc://.+|tcp://(?:localhost|127(?:\.\d{1,3}){3}|\[::1\]):\d+")
_AUTHENTICATOR = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether a key may connect

Key = str | bytes | None


@dataclass(frozen=True)
class Endpoint:
    address: str
    timeout: float
    secret_key: Key = field(repr=False)
    peer_key: Key

    def __post_init__(self) -> None:
        number("timeout", self.timeout, RolloutError)
        if not isinstance(self.address, str) or not self.address.startswith(("tcp://", "ipc://")):
            raise RolloutError(f"address must be like tcp://127.0.0.1:5555 or ipc:///path, not {self.address!r}")
        if not has_keys(self.secret_key, self.peer_key) and not _LOCAL.fullmatch(self.address):
            raise RolloutError(
                f"{self.address} reaches beyond this host, so it needs CURVE keys: pass secret_key= and peer_key="
            )


def has_keys(secret_key: Key, peer_key: Key) -> bool:
    """Raises unless both are keys or neither is given."""
    return (secret_key is not None or peer_key is not None) and bool(_key(secret_key) and _key(peer_key))


def _key(key: Key) -> bytes:
    text = key.encode() if isinstance(key, str) else key
    if not isinstance(text, bytes) or len(text) != 40 or not set(text) <= set(z85.Z85CHARS):
        raise RolloutError("secret_key and peer_key must both be keys of 40 characters, from zmq.curve_keypair()")
    return text


def chunks(array: np.ndarray) -> Iterator[memoryview]:
    """A contiguous array's memory, in pieces that each fit a frame."""
    flat = array.reshape(-1).view(np.uint8).data
    return (flat[start : start + MESSAGE_BYTES] for start in range(0, len(flat), MESSAGE_BYTES))


class Link:
    """One side of a conversation. Implements `Peer`. One thread uses it at a time, but any may set `stopped`."""

    def __init__(self, endpoint: Endpoint, peer: str, kind: int) -> None:
        self.timeout, self.peer = endpoint.timeout, f"{peer} at {endpoint.address}"
        self.stopped = threading.Event()  # makes every wait raise
        self._endpoint, self._address = endpoint, endpoint.address.replace("//localhost:", "//127.0.0.1:")
        self._context = context = zmq.Context()
        context.linger = 0
        self._socket = socket = context.socket(kind)
        # The context refers to its sockets weakly, and would wait for ever for any that were collected with the link.
        self._sockets = [socket]
        self.close = weakref.finalize(self, lambda _: context.destroy(), self._sockets)
        socket.maxmsgsize = MESSAGE_BYTES + 1024  # encryption adds a little
        socket.rcvhwm = socket.sndhwm = 8
        socket.sndtimeo = TICK_MS
        socket.ipv6 = "[" in endpoint.address
        self._route: list[bytes] = []  # the chosen caller's, before each of a listener's frames

    def send(self, message: Any) -> None:
        """Send a JSON value or a `memoryview`."""
        frame = message if isinstance(message, memoryview) else json.dumps(message).encode()
        if len(frame) > MESSAGE_BYTES:
            raise WeightsError(f"the list of tensors takes more than {MESSAGE_BYTES} bytes: send them as a stream")
        for _ in self._ticks(self.timeout):
            try:
                self._socket.send_multipart([*self._route, frame])
                return
            except zmq.Again:
                self.check()
            except zmq.ZMQError as error:
                raise self._gone() from error

    def listen(self) -> Any:
        return self._parse(self._receive())

    def ask(self, message: Any) -> Any:
        self.send(message)
        return self.listen()

    def send_array(self, array: np.ndarray) -> None:
        for chunk in chunks(np.ascontiguousarray(array)):
            self.send(chunk)

    def fill(self, array: np.ndarray) -> None:
        for chunk in chunks(array):
            self.fill_chunk(chunk)

    def fill_chunk(self, chunk: memoryview) -> None:
        if len(frame := self._receive()) != len(chunk):
            self._parse(frame)
            raise self.broken(f"{len(frame)} bytes where {len(chunk)} were due")
        chunk[:] = frame

    def say_last(self, message: Any) -> None:
        self._try_to_send(self._route, message)

    def report(self, error: BaseException) -> None:
        """Have the peer raise too."""
        self.say_last(_report(error))

    def broken(self, what: str) -> PeerError:
        return PeerError(f"{self.peer} sent {what}")

    def check(self) -> None:
        self._check_stopped()
        if self.is_gone():
            raise self._gone()

    def is_gone(self) -> bool:
        raise NotImplementedError

    def _next_frame(self, wait_ms: int) -> bytes | None:
        """The peer's next, if it comes in that time."""
        raise NotImplementedError

    def _open(self, how: Any) -> None:
        try:
            how(self._address)
        except zmq.ZMQError as error:
            self.close()
            raise RolloutError(f"cannot use {self._address}: {error}") from error

    def _receive(self) -> bytes:
        ticks = self._ticks(self.timeout)
        while True:
            next(ticks)
            gone = self.is_gone()  # asked first, because its last words may still be unread
            frame = self._next_frame(0 if gone else TICK_MS)
            if frame not in (None, WEIGHTS, PREFILL, _PROBE):
                return frame
            if gone and not self._socket.poll(0):
                raise self._gone()

    def _parse(self, frame: bytes) -> Any:
        try:
            message = json.loads(frame)
        except (ValueError, RecursionError) as error:
            raise self.broken("a message that is not JSON") from error
        if isinstance(message, dict) and "error" in message:
            self._socket.linger = 0  # nobody is left to hear last words
            kind = WeightsError if message["error"] == WeightsError.__name__ else PeerError
            raise kind(f"{self.peer} raised {message['error']}: {message.get('message')}")
        return message

    def _ticks(self, timeout: float) -> Iterator[None]:
        """Yields until the time is up, and then raises."""
        deadline = time.monotonic() + timeout
        while True:
            self._check_stopped()
            yield
            if time.monotonic() > deadline:
                keys = ", or the keys do not match" if self._endpoint.secret_key else ""
                raise PeerError(f"{self.peer} did not answer within {timeout:g} s{keys}")

    def _try_to_send(self, route: list[bytes], message: Any) -> None:
        with suppress(zmq.ZMQError):
            self._socket.send_multipart([*route, json.dumps(message).encode()], zmq.NOBLOCK)

    def _check_stopped(self) -> None:
        if self.stopped.is_set():
            raise PeerError(f"the connection with {self.peer} was closed")

    def _gone(self) -> PeerError:
        return PeerError(f"{self.peer} is gone")


class Caller(Link):
    def __init__(self, endpoint: Endpoint, peer: str) -> None:
        super().__init__(endpoint, peer, zmq.DEALER)
        if endpoint.secret_key:
            self._socket.curve_secretkey = secret = _key(endpoint.secret_key)
            self._socket.curve_publickey = zmq.curve_public(secret)
            self._socket.curve_serverkey = _key(endpoint.peer_key)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._sockets.append(self._monitor)
        self._met = False
        self._open(self._socket.connect)

    def connect(self, purpose: bytes) -> None:
        """Returns once it is this side's turn, and it speaks first."""
        for _ in self._ticks(self.timeout):
            self.check()
            with suppress(zmq.Again):
                self._socket.send(purpose, zmq.NOBLOCK)
            while (frame := self._next_frame(TICK_MS)) == _PROBE:
                self._check_stopped()
            if frame:
                self._parse(frame)
                break
        while not self._met and self._monitor.poll(0):  # earlier listeners, which never answered
            self._monitor.recv_multipart()
        self._met, self._socket.linger = True, LAST_WORDS_MS

    def is_gone(self) -> bool:
        return self._met and bool(self._monitor.poll(0))

    def _next_frame(self, wait_ms: int) -> bytes | None:
        return self._socket.recv_multipart()[-1] if self._socket.poll(wait_ms) else None


class Listener(Link):
    def __init__(self, endpoint: Endpoint, peer: str, purposes: Collection[bytes]) -> None:
        path = Path(endpoint.address.removeprefix("ipc://"))
        if endpoint.address.startswith("ipc://") and path.exists() and not path.is_socket():
            raise RolloutError(f"{path} is not a socket, and binding to it would delete it")
        super().__init__(endpoint, peer, zmq.ROUTER)
        self._purposes = purposes
        self._connections: dict[bytes, bytes] = {}  # by caller, in order of arrival
        self._next_probe, self._lost = 0.0, False
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._socket.router_mandatory = True  # sending to a caller that is gone then fails
        if endpoint.secret_key:
            self._socket.curve_secretkey, self._socket.curve_server = _key(endpoint.secret_key), True
            self._authenticator = self._context.socket(zmq.REP)
            self._sockets.append(self._authenticator)
            self._authenticator.bind(_AUTHENTICATOR)
            self._poller.register(self._authenticator, zmq.POLLIN)
        self._open(self._socket.bind)

    def answer(self, timeout: float = math.inf) -> tuple[bytes, bytes]:
        """Start a conversation with whoever knocked first. Returns that caller's identity and its purpose."""
        ticks = self._ticks(timeout)
        while True:
            next(ticks)
            self._route = []
            if not self._connections:
                self._next_frame(TICK_MS)
                continue
            caller = next(iter(self._connections))
            purpose, self._route, self._lost = self._connections.pop(caller), [caller], False
            self._next_probe = time.monotonic() + TICK_MS / 1000
            with suppress(PeerError):  # it has stopped waiting
                self.send("ready")
                self._socket.linger = LAST_WORDS_MS
                return caller, purpose

    def reaches(self, caller: bytes) -> bool:
        try:
            self._socket.send_multipart([caller, _PROBE], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN
        return True

    def is_gone(self) -> bool:
        if not self._lost and (now := time.monotonic()) > self._next_probe:
            self._next_probe, self._lost = now + TICK_MS / 1000, not self.reaches(self._route[0])
        return self._lost

    def _next_frame(self, wait_ms: int) -> bytes | None:
        """Deals with the other callers meanwhile."""
        ready = dict(self._poller.poll(wait_ms))
        if ready.keys() - {self._socket}:
            self._authenticate()
        if self._socket not in ready:
            return None
        caller, *frames = self._socket.recv_multipart()
        if len(frames) == 1 and [caller] == self._route:
            return frames[0]
        if len(frames) == 1 and frames[0] in self._purposes:
            self._connections[caller] = frames[0]
        else:
            self._try_to_send([caller], _report(PeerError("that message was not expected here")))
        return None

    def _authenticate(self) -> None:
        version, request, *_, key = self._authenticator.recv_multipart()
        known = key == z85.decode(_key(self._endpoint.peer_key))
        self._authenticator.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])


def _report(error: BaseException) -> dict[str, str]:
    return {"error": type(error).__name__, "message": str(error)}


@contextmanager
def connected(endpoint: Endpoint, *, receiving: bool) -> Iterator[Link]:
    """For one delivery of weights. An error in the block is passed on to the peer, and nothing is left for the next."""
    link = (
        Listener(endpoint, "the sender of weights", [WEIGHTS])
        if receiving
        else Caller(endpoint, "the receiver of weights")
    )
    with closing(link):
        if isinstance(link, Listener):
            link.answer(endpoint.timeout)
        else:
            link.connect(WEIGHTS)
        try:
            yield link
        except BaseException as error:
            link.report(error)
            raise
