"""A prefill engine's loop: one client at a time, be it a decode engine or a sender of weights."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, NamedTuple

from rollout.disaggregation.prefiller import Prefiller
from rollout.disaggregation.protocol import Call, Identity, PromptHeader, check_identity, receive_prompt
from rollout.errors import PeerError
from rollout.models.vision import VisionConfig
from rollout.parallel import transport
from rollout.weights.transfer import Receiver
from rollout_kernels.interface.backend import Channel, Peer
from rollout_kernels.interface.model import ModelSpec

log = logging.getLogger("rollout")

IDLE_SECONDS = 1.0  # without a call, after which the server checks that its clients are still there


class EngineCallbacks(NamedTuple):
    """What the server asks of its engine."""

    spec: ModelSpec
    vision: VisionConfig | None
    transport: Callable[[Peer, bool], Channel]
    identity: Callable[[], Identity]
    prefiller: Callable[[], Prefiller]  # makes a new one
    awake: Callable[[Callable[[], None]], None]  # calls its argument, with all that steps need
    update: Callable[[Receiver], Any]
    sleep: Callable[[], None]


class PrefillServer:
    def __init__(self, endpoint: transport.Endpoint, engine: EngineCallbacks) -> None:
        self._engine = engine
        self._connection = transport.Server(endpoint, "a client", [transport.PREFILL, transport.WEIGHTS])
        self._thread, self._ended = threading.get_ident(), threading.Event()
        self._prefiller: Prefiller | None = None
        self._channels: dict[bytes, Channel] = {}  # by client
        self._in_phase: set[bytes] = set()  # the clients that have not slept since they used these weights
        self._used = False  # whether any has used them since the engine last slept

    def run(self, then: Callable[[], None]) -> None:
        """Serve until `stop` is called, and then call `then`."""
        try:
            with closing(self):
                while not self._connection.stopped.is_set():
                    self._serve_one()
            then()
        finally:
            self._ended.set()

    def stop(self) -> None:
        """Waits for `run` to return, unless this is a signal handler on its thread."""
        self._connection.stopped.set()
        if threading.get_ident() != self._thread:
            self._ended.wait()

    def _serve_one(self) -> None:
        """What goes wrong with one client is that client's error, and a warning here."""
        try:
            client, purpose = self._connection.accept(IDLE_SECONDS)
        except PeerError:  # nobody has come, or it was stopped
            if not self._connection.stopped.is_set():
                self._sleep_if_unused()
            return
        try:
            if purpose == transport.WEIGHTS:
                self._prefiller = None
                self._engine.update(Receiver(self._connection))
                self._in_phase, self._used = set(), False
            else:
                self._serve_call(client, self._connection.receive(Call))
        except Exception as error:
            log.warning("the prefill engine dropped a call: %s: %s", type(error).__name__, error)
            self._connection.report(error)
            self._drop(client)

    def close(self) -> None:
        self._connection.close()
        for client in list(self._channels):
            self._drop(client)

    def _serve_call(self, client: bytes, call: Call) -> None:
        if call.call == "sleep":
            return self._end_phase(client)
        if call.call == "prefill" and not (call.prompts and client in self._channels):
            raise self._connection.malformed("a prefill call with no prompts, or before a begin call")
        check_identity(self._engine.identity(), call.identity)
        self._in_phase.add(client)
        self._used = True
        return self._begin_phase(client) if call.call == "begin" else self._prefill(client, call.prompts)

    def _begin_phase(self, client: bytes) -> None:
        self._drop_disconnected(self._channels)
        self._connection.send(transport.DONE)
        if client not in self._channels:
            self._channels[client] = self._engine.transport(self._connection, True)

    def _prefill(self, client: bytes, headers: list[PromptHeader]) -> None:
        engine, connection = self._engine, self._connection
        prompts = [receive_prompt(connection, header, engine.spec, engine.vision) for header in headers]
        prefiller, self._prefiller = self._prefiller or engine.prefiller(), None  # until it has succeeded

        def send() -> None:
            try:
                routes = prefiller.send(prompts, connection, self._channels[client])
            except BaseException:
                self._drop(client)  # its transfers must end before the engine gives up the cache
                raise
            connection.send(transport.DONE)
            for array in routes:
                connection.send_array(array)

        engine.awake(send)
        self._prefiller = prefiller

    def _end_phase(self, client: bytes) -> None:
        self._in_phase.discard(client)
        self._drop_disconnected(self._channels)
        self._sleep_if_unused()
        self._connection.send(transport.DONE)

    def _sleep_if_unused(self) -> None:
        self._drop_disconnected(self._in_phase)  # not those that sleep, whose unread probes would pile up
        if self._used and not self._in_phase:
            self._prefiller, self._used = None, False
            self._engine.sleep()

    def _drop_disconnected(self, clients: Iterable[bytes]) -> None:
        for client in [client for client in clients if not self._connection.reaches(client)]:
            self._drop(client)

    def _drop(self, client: bytes) -> None:
        self._in_phase.discard(client)
        if channel := self._channels.pop(client, None):
            channel.close()
