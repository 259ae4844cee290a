"""ZeroMQ between processes: the sockets' lifetime and keys, and connections that carry JSON values and raw bytes.

A server serves one client at a time. A client repeats its request for a turn until it is accepted, so a request that
reaches a closing socket costs nothing, and a second client waits.
"""

import json
import re
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, Self, TypeVar

import msgspec
import numpy as np
import zmq
from zmq.auth import Authenticator
from zmq.utils import z85

from rollout.errors import PeerError, RolloutError, WeightsError
from rollout.inputs.validation import number

MESSAGE_BYTES = 16 << 20
TICK_MS = 100  # how often a waiting process checks the clock, and that its peers are still connected
LINGER_MS = 1000  # for messages under way when their sender closes

WEIGHTS, PREFILL = b"rollout weights", b"rollout prefill"  # requests for a turn, which say what it is for
DONE, Done = "done", Literal["done"]  # a server's confirmation, and its type
_PROBE = b""
_ENCODER = json.JSONEncoder(default=msgspec.structs.asdict)  # msgspec's own turns NaN and infinity into null
_LOCAL = re.compile(r"ipc://.+|tcp://(?:localhost|127(?:\.\d{1,3}){3}|\[::1\]):\d+")

Key = str | bytes | None
Result = TypeVar("Result")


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
    """An array's bytes, in pieces that each fit a frame. If it is contiguous, they are its own memory."""
    flat = array.ravel().view(np.uint8).data
    return (flat[start : start + MESSAGE_BYTES] for start in range(0, len(flat), MESSAGE_BYTES))


class Sockets:
    """A ZeroMQ context and its sockets, which last until `close` or until this object is collected."""

    def __init__(self, **options: int) -> None:
        self.context, self._options = (context := zmq.Context()), options
        # The context refers to its sockets weakly, and would wait for ever for any that were collected before it.
        self.opened: list[zmq.Socket] = []
        self.close = weakref.finalize(self, lambda _: context.destroy(), self.opened)

    def open(self, kind: int, address: str, secret_key: Key, peer_key: Key = None, **options: int) -> zmq.Socket:
        """A ROUTER or PULL socket binds; any other connects. With keys, the traffic is encrypted."""
        self.opened.append(socket := self.context.socket(kind))
        for name, value in (self._options | options | {"ipv6": "[" in address}).items():
            setattr(socket, name, value)
        binds = kind in (zmq.ROUTER, zmq.PULL)
        if secret_key:
            socket.curve_secretkey, socket.curve_server = _key(secret_key), binds
            if not binds:
                socket.curve_publickey, socket.curve_serverkey = zmq.curve_public(_key(secret_key)), _key(peer_key)
        try:
            (socket.bind if binds else socket.connect)(address.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            self.close()
            raise RolloutError(f"cannot use {address}: {error}") from error
        return socket


class Connection:
    """A client's or a server's end. Implements `Peer`. One thread uses it at a time, but any may set `stopped`."""

    _socket: zmq.Socket

    def __init__(self, endpoint: Endpoint, peer: str) -> None:
        self.timeout, self.peer, self._endpoint = endpoint.timeout, f"{peer} at {endpoint.address}", endpoint
        self.stopped = threading.Event()  # makes every wait raise
        largest = MESSAGE_BYTES + 1024  # encryption adds a little
        self._sockets = Sockets(linger=0, maxmsgsize=largest, rcvhwm=8, sndhwm=8, sndtimeo=TICK_MS)
        self.close = self._sockets.close
        self._route: list[bytes] = []  # the accepted client's identity, which precedes each of a server's frames

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error:
                self.report(error)
        finally:
            self.close()

    def send(self, message: Any) -> None:
        """Send a JSON value, a struct or a `memoryview`."""
        frame = message if isinstance(message, memoryview) else _encode(message)
        if len(frame) > MESSAGE_BYTES:
            raise WeightsError(f"the list of tensors takes more than {MESSAGE_BYTES} bytes: send them as a stream")
        self._retry(self.timeout, lambda: self._try_to_send(frame))

    def receive(self, kind: Any = Any) -> Any:
        """The peer's next message, which must be of that type."""
        message = self._decode(self._retry(self.timeout, self._try_to_receive))
        return message if kind is Any else self.validate(message, kind)

    def request(self, message: Any, reply: Any = Any) -> Any:
        self.send(message)
        return self.receive(reply)

    def send_array(self, array: np.ndarray) -> None:
        for chunk in chunks(array):
            self.send(chunk)

    def receive_into(self, array: np.ndarray) -> None:
        """Receive bytes into a contiguous array."""
        for chunk in chunks(array):
            if len(frame := self._retry(self.timeout, self._try_to_receive)) != len(chunk):
                self._decode(frame)  # it may be the peer's error
                raise self.malformed(f"{len(frame)} bytes where {len(chunk)} were due")
            chunk[:] = frame

    def send_last(self, message: Any) -> None:
        """Never waits or raises, for the peer may be gone."""
        self._offer(*self._route, _encode(message))

    def report(self, error: BaseException) -> None:
        """Have the peer raise too."""
        self.send_last({"error": type(error).__name__, "message": str(error)})

    def validate(self, message: Any, kind: Any) -> Any:
        try:
            return msgspec.convert(message, kind)
        except msgspec.ValidationError as error:
            raise self.malformed(f"a malformed message, {message!r:.80}: {error!s:.200}") from error

    def malformed(self, what: str) -> PeerError:
        return PeerError(f"{self.peer} sent {what}")

    def check(self) -> None:
        if self.stopped.is_set() or self.is_gone():
            raise self._ended()

    def is_gone(self) -> bool:
        raise NotImplementedError

    def _next_frame(self, wait_ms: int) -> bytes | None:
        """The peer's next frame, if it comes in that time."""
        raise NotImplementedError

    def _retry(self, timeout: float, attempt: Callable[[], Result | None]) -> Result:
        """The first result that is true. An attempt takes up to a tick."""
        deadline = time.monotonic() + timeout
        while not self.stopped.is_set():
            if result := attempt():
                return result
            if time.monotonic() > deadline:
                keys = ", or the keys do not match" if self._endpoint.secret_key else ""
                raise PeerError(f"{self.peer} did not answer within {timeout:g} s{keys}")
        raise self._ended()

    def _try_to_send(self, frame: bytes | memoryview) -> bool:
        try:
            self._socket.send_multipart([*self._route, frame])
        except zmq.Again:
            self.check()
            return False
        except zmq.ZMQError as error:
            raise self._ended() from error
        return True

    def _try_to_receive(self) -> bytes | None:
        gone = self.is_gone()  # asked first, because its last messages may still be unread
        if (frame := self._next_frame(0 if gone else TICK_MS)) not in (None, WEIGHTS, PREFILL, _PROBE):
            return frame
        if gone and not self._socket.poll(0):
            raise self._ended()
        return None

    def _offer(self, *frames: bytes) -> bool:
        """Send without waiting, or not at all. False if the addressee is gone."""
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno == zmq.EAGAIN
        return True

    def _decode(self, frame: bytes) -> Any:
        try:
            message = json.loads(frame)
        except (ValueError, RecursionError) as error:
            raise self.malformed("a message that is not JSON") from error
        if isinstance(message, dict) and "error" in message:
            self._socket.linger = 0  # nobody is left to receive what is under way
            raised = WeightsError if message["error"] == WeightsError.__name__ else PeerError
            raise raised(f"{self.peer} raised {message['error']}: {message.get('message')}")
        return message

    def _ended(self) -> PeerError:
        closed = self.stopped.is_set()
        return PeerError(f"the connection with {self.peer} was closed" if closed else f"{self.peer} is gone")


class Client(Connection):
    def __init__(self, endpoint: Endpoint, peer: str) -> None:
        super().__init__(endpoint, peer)
        self._socket = self._sockets.open(zmq.DEALER, endpoint.address, endpoint.secret_key, endpoint.peer_key)
        self._disconnects = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._sockets.opened.append(self._disconnects)
        self._accepted = False

    def connect(self, purpose: bytes) -> None:
        """Returns once the server gives this client a turn, in which the client sends first."""

        def ask_for_a_turn() -> bytes | None:
            self.check()
            self._offer(purpose)
            return self._next_frame(TICK_MS)

        self._decode(self._retry(self.timeout, ask_for_a_turn))
        while not self._accepted and self._disconnects.poll(0):  # of earlier servers, which never answered
            self._disconnects.recv_multipart()
        self._accepted, self._socket.linger = True, LINGER_MS

    def is_gone(self) -> bool:
        return self._accepted and bool(self._disconnects.poll(0))

    def _next_frame(self, wait_ms: int) -> bytes | None:
        return self._socket.recv_multipart()[-1] if self._socket.poll(wait_ms) else None


class Server(Connection):
    def __init__(self, endpoint: Endpoint, peer: str, purposes: Collection[bytes]) -> None:
        path = Path(endpoint.address.removeprefix("ipc://"))
        if endpoint.address.startswith("ipc://") and path.exists() and not path.is_socket():
            raise RolloutError(f"{path} is not a socket, and binding to it would delete it")
        super().__init__(endpoint, peer)
        self._purposes, self._next_probe, self._lost = purposes, 0.0, False
        self._waiting: dict[bytes, bytes] = {}  # each client's purpose, in order of arrival
        # Started before the socket binds, for without it ZeroMQ admits any key. Polled here, so it needs no thread.
        self._authenticator = Authenticator(self._sockets.context)
        known = SimpleNamespace(callback=lambda _, key: key == _key(endpoint.peer_key))
        self._authenticator.configure_curve_callback(credentials_provider=known)
        self._authenticator.start()
        self._sockets.opened.append(self._authenticator.zap_socket)
        # With router_mandatory, sending to a client that is gone fails.
        self._socket = self._sockets.open(zmq.ROUTER, endpoint.address, endpoint.secret_key, router_mandatory=True)
        self._poller = zmq.Poller()
        for socket in self._socket, self._authenticator.zap_socket:
            self._poller.register(socket, zmq.POLLIN)

    def accept(self, timeout: float) -> tuple[bytes, bytes]:
        """Give a turn to the client that has waited longest. Returns its identity and its purpose."""
        return self._retry(timeout, self._try_to_accept)

    def reaches(self, client: bytes) -> bool:
        return self._offer(client, _PROBE)

    def is_gone(self) -> bool:
        if not self._lost and (now := time.monotonic()) > self._next_probe:
            self._next_probe, self._lost = now + TICK_MS / 1000, not self.reaches(self._route[0])
        return self._lost

    def _try_to_accept(self) -> tuple[bytes, bytes] | None:
        self._route = []
        if not self._waiting:
            self._next_frame(TICK_MS)
            return None
        purpose = self._waiting.pop(client := next(iter(self._waiting)))
        self._route, self._next_probe, self._lost = [client], time.monotonic() + TICK_MS / 1000, False
        with suppress(PeerError):  # it has stopped waiting
            self.send("ready")
            self._socket.linger = LINGER_MS
            return client, purpose
        return None

    def _next_frame(self, wait_ms: int) -> bytes | None:
        """The accepted client's next frame. Meanwhile other clients are authenticated and queued."""
        ready = dict(self._poller.poll(wait_ms))
        if (handshakes := self._authenticator.zap_socket) in ready:
            with suppress(StopIteration):  # a coroutine, but one that never waits
                self._authenticator.handle_zap_message(handshakes.recv_multipart()).send(None)
        if self._socket not in ready:
            return None
        client, *frames = self._socket.recv_multipart()
        if len(frames) == 1 and [client] == self._route:
            return frames[0]
        if len(frames) == 1 and frames[0] in self._purposes:
            self._waiting[client] = frames[0]
        else:
            self._offer(client, _encode({"error": PeerError.__name__, "message": "that message was not expected here"}))
        return None


def _encode(message: Any) -> bytes:
    return _ENCODER.encode(message).encode()
