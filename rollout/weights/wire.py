"""The ZeroMQ connection between a sender of weights and a receiver. They take turns, a frame at a time.

The receiver binds. A sender knocks until it is answered, so a knock that reaches a closing socket costs nothing, and
a second sender waits for the next update.
"""

import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from rollout.checks import number
from rollout.errors import PeerError, RolloutError, WeightsError

MESSAGE_BYTES = 16 << 20
TICK_MS = 100  # how often a waiting side knocks, or checks that its peer is still connected
LAST_WORDS_MS = 1000  # for a message under way when its side closes

_KNOCK, _PROBE = b"rollout weights", b""
_LOCAL = re.compile(r"ipc://.+|tcp://(?:localhost|127(?:\.\d{1,3}){3}|\[::1\]):\d+")
_AUTHENTICATOR = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether a key may connect


@dataclass(frozen=True)
class Endpoint:
    address: str
    timeout: float
    secret_key: str | bytes | None = field(repr=False)
    peer_key: str | bytes | None

    def __post_init__(self) -> None:
        number("timeout", self.timeout, RolloutError)
        if not isinstance(self.address, str) or not self.address.startswith(("tcp://", "ipc://")):
            raise RolloutError(f"address must be like tcp://127.0.0.1:5555 or ipc:///path, not {self.address!r}")
        if self.secret_key is not None or self.peer_key is not None:
            _key(self.secret_key), _key(self.peer_key)
        elif not _LOCAL.fullmatch(self.address):
            raise RolloutError(
                f"{self.address} reaches beyond this host, so it needs CURVE keys: pass secret_key= and peer_key="
            )


def _key(key: str | bytes | None) -> bytes:
    text = key.encode() if isinstance(key, str) else key
    if not isinstance(text, bytes) or len(text) != 40 or not set(text) <= set(z85.Z85CHARS):
        raise RolloutError("secret_key and peer_key must both be keys of 40 characters, from zmq.curve_keypair()")
    return text


class Link:
    def __init__(self, context: zmq.Context, endpoint: Endpoint, receiving: bool) -> None:
        self._endpoint, self._receiving = endpoint, receiving
        self._peer = f"the {'sender' if receiving else 'receiver'} of weights at {endpoint.address}"
        self._route: list[bytes] = []  # the chosen sender's, before each of the receiver's frames
        self._socket = socket = context.socket(zmq.ROUTER if receiving else zmq.DEALER)
        self._poller = zmq.Poller()
        self._poller.register(socket, zmq.POLLIN)
        socket.maxmsgsize = MESSAGE_BYTES + 1024  # encryption adds a little
        socket.rcvhwm = socket.sndhwm = 8
        socket.sndtimeo = min(math.ceil(endpoint.timeout * 1000), 2**31 - 1)
        socket.ipv6 = "[" in endpoint.address
        if endpoint.secret_key:
            self._encrypt(context, _key(endpoint.secret_key), _key(endpoint.peer_key))

    def _encrypt(self, context: zmq.Context, secret: bytes, peer: bytes) -> None:
        self._socket.curve_secretkey = secret
        if self._receiving:
            self._socket.curve_server = True
            self._authenticator = context.socket(zmq.REP)
            self._authenticator.bind(_AUTHENTICATOR)
            self._poller.register(self._authenticator, zmq.POLLIN)
        else:
            self._socket.curve_publickey, self._socket.curve_serverkey = zmq.curve_public(secret), peer

    def meet(self) -> None:
        """Afterwards the sender has been answered, and speaks first."""
        address = self._endpoint.address.replace("//localhost:", "//127.0.0.1:")
        path = Path(address.removeprefix("ipc://"))
        if self._receiving and address.startswith("ipc://") and path.exists() and not path.is_socket():
            raise RolloutError(f"{path} is not a socket, and binding to it would delete it")
        try:
            (self._socket.bind if self._receiving else self._socket.connect)(address)
        except zmq.ZMQError as error:
            raise RolloutError(f"cannot use {address}: {error}") from error
        if self._receiving:
            self._socket.router_mandatory = True  # sending to a sender that is gone then fails
            self._route = next(frames[:1] for frames in self._arrivals() if frames[1:] == [_KNOCK])
            self._send("ready")
        else:
            next(self._arrivals(knock=True))
        self._socket.linger = LAST_WORDS_MS

    def ask(self, message: Any) -> Any:
        """Send a JSON value or a `memoryview`, and return the JSON value that answers it."""
        self._send(message)
        return self.listen()

    def listen(self) -> Any:
        return self._parse(self._receive())

    def ask_for_bytes(self, message: Any, size: int) -> bytes:
        self._send(message)
        if len(frame := self._receive()) != size:
            self._parse(frame)
            raise self.broken(f"{len(frame)} bytes where {size} were due")
        return frame

    def say_last(self, message: Any) -> None:
        with suppress(zmq.ZMQError):
            self._socket.send_multipart([*self._route, json.dumps(message).encode()], zmq.NOBLOCK)

    def broken(self, what: str) -> PeerError:
        return PeerError(f"{self._peer} sent {what}")

    def _send(self, message: Any) -> None:
        frame = message if isinstance(message, memoryview) else json.dumps(message).encode()
        if len(frame) > MESSAGE_BYTES:
            raise WeightsError(f"the list of tensors takes more than {MESSAGE_BYTES} bytes: send them as a stream")
        try:
            self._socket.send_multipart([*self._route, frame])
        except zmq.ZMQError as error:
            raise PeerError(f"{self._peer} is gone") from error

    def _receive(self) -> bytes:
        ours = (frames[-1] for frames in self._arrivals() if frames[:-1] == self._route)
        return next(frame for frame in ours if frame not in (_KNOCK, _PROBE))

    def _parse(self, frame: bytes) -> Any:
        try:
            message = json.loads(frame)
        except (ValueError, RecursionError) as error:
            raise self.broken("a message that is not JSON") from error
        if isinstance(message, dict) and "error" in message:
            self._socket.linger = 0  # nobody is left to hear last words
            kind = WeightsError if message["error"] == WeightsError.__name__ else PeerError
            raise kind(f"{self._peer} raised {message['error']}: {message.get('message')}")
        return message

    def _arrivals(self, knock: bool = False) -> Iterator[list[bytes]]:
        """Messages as they come, until the time limit."""
        deadline = time.monotonic() + self._endpoint.timeout
        while True:
            if knock:
                with suppress(zmq.Again):
                    self._socket.send(_KNOCK, zmq.NOBLOCK)
            ready = dict(self._poller.poll(TICK_MS))
            if self._socket in ready:
                yield self._socket.recv_multipart()
            elif self._route:
                self._probe()
            if ready.keys() - {self._socket}:
                self._authenticate()
            if time.monotonic() > deadline:
                keys = ", or the keys do not match" if self._endpoint.secret_key else ""
                raise PeerError(f"{self._peer} did not answer within {self._endpoint.timeout:g} s{keys}")

    def _probe(self) -> None:
        try:
            self._socket.send_multipart([*self._route, _PROBE], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno != zmq.EAGAIN and not self._socket.poll(0):
                raise PeerError(f"{self._peer} is gone") from error

    def _authenticate(self) -> None:
        version, request, *_, key = self._authenticator.recv_multipart()
        known = key == z85.decode(_key(self._endpoint.peer_key))
        self._authenticator.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])


@contextmanager
def connected(endpoint: Endpoint, *, receiving: bool) -> Iterator[Link]:
    """An error in the block is passed on to the peer. Nothing of a connection is left for the next one."""
    context = zmq.Context()
    context.linger = 0
    try:
        link = Link(context, endpoint, receiving)
        link.meet()
        try:
            yield link
        except BaseException as error:
            link.say_last({"error": type(error).__name__, "message": str(error)})
            raise
    finally:
        context.destroy()
