"""A prefill engine's loop: one caller at a time, be it a decode engine or a sender of weights."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

from rollout.disaggregation.prefiller import Prefiller
from rollout.disaggregation.protocol import BEGIN, DONE, FORMAT, PREFILL, SLEEP, Identity, check_identity, read_prompts
from rollout.errors import PeerError
from rollout.models.vision import Vision
from rollout.parallel import transport
from rollout.weights.transfer import Receiver
from rollout_kernels.interface.backend import Channel, Peer
from rollout_kernels.interface.model import ModelSpec

log = logging.getLogger("rollout")

IDLE_SECONDS = 1.0  # without a call, after which the server checks that its callers are still there


class Served(NamedTuple):
    """What the server asks of its engine."""

    spec: ModelSpec
    vision: Vision | None
    transport: Callable[[Peer, bool], Channel]
    identity: Callable[[], Identity]
    prefiller: Callable[[], Prefiller]  # a new one
    awake: Callable[[Callable[[], None]], None]  # calls its argument, with all that steps need
    update: Callable[[Receiver], Any]
    sleep: Callable[[], None]


class PrefillServer:
    def __init__(self, endpoint: transport.Endpoint, engine: Served) -> None:
        self._engine = engine
        self._link = transport.Listener(endpoint, "a caller", [transport.PREFILL, transport.WEIGHTS])
        self._thread, self._ended = threading.get_ident(), threading.Event()
        self._prefiller: Prefiller | None = None
        self._channels: dict[bytes, Channel] = {}  # by caller
        self._in_phase: set[bytes] = set()  # the callers that have not slept since they used these weights
        self._used = False  # whether any has used them since the engine last slept

    def run(self, then: Callable[[], None]) -> None:
        """Until it is stopped, and `then` is called."""
        try:
            with closing(self):
                while self._serve_one():
                    pass
            then()
        finally:
            self._ended.set()

    def stop(self) -> None:
        """Waits for `run` to return, unless this is a signal handler on its thread."""
        self._link.stopped.set()
        if threading.get_ident() != self._thread:
            self._ended.wait()

    def _serve_one(self) -> bool:
        """What goes wrong with one caller is that caller's error, and a warning here."""
        try:
            caller, purpose = self._link.answer(IDLE_SECONDS)
        except PeerError:  # nobody has come, or it was stopped
            if self._link.stopped.is_set():
                return False
            self._sleep_if_deserted()
            return True
        try:
            if purpose == transport.WEIGHTS:
                self._take_weights()
            else:
                self._take_call(caller)
        except Exception as error:
            log.warning("the prefill engine dropped a call: %s: %s", type(error).__name__, error)
            self._link.report(error)
            self._drop(caller)
        return True

    def close(self) -> None:
        self._link.close()
        for caller in list(self._channels):
            self._drop(caller)

    def _take_weights(self) -> None:
        self._prefiller = None
        self._engine.update(Receiver(lambda: nullcontext(self._link)))
        self._in_phase, self._used = set(), False

    def _take_call(self, caller: bytes) -> None:
        match call := self._link.listen():
            case {"format": version, "call": name, "identity": dict(identity)} if version == FORMAT:
                if name == SLEEP:
                    return self._end_phase(caller)
                if name == BEGIN or (name == PREFILL and caller in self._channels):
                    check_identity(self._engine.identity(), identity)
                    self._in_phase.add(caller)
                    self._used = True
                    return self._begin(caller) if name == BEGIN else self._prefill(caller, call.get("prompts"))
        raise self._link.broken(f"{call!r:.80}, not a call of format {FORMAT} that can be made now")

    def _begin(self, caller: bytes) -> None:
        self._drop_the_departed(self._channels)
        self._link.send(DONE)
        if caller not in self._channels:
            self._channels[caller] = self._engine.transport(self._link, True)

    def _prefill(self, caller: bytes, listed: Any) -> None:
        link, prompts = self._link, read_prompts(self._link, listed, self._engine.spec, self._engine.vision)
        prefiller, self._prefiller = self._prefiller or self._engine.prefiller(), None  # until it has succeeded

        def send() -> None:
            try:
                routes = prefiller.send(prompts, link, self._channels[caller])
            except BaseException:
                self._drop(caller)  # its transfers must end before the engine gives up the cache
                raise
            link.send(DONE)
            for array in routes:
                link.send_array(array)

        self._engine.awake(send)
        self._prefiller = prefiller

    def _end_phase(self, caller: bytes) -> None:
        self._in_phase.discard(caller)
        self._drop_the_departed(self._channels)
        self._sleep_if_deserted()
        self._link.send(DONE)

    def _sleep_if_deserted(self) -> None:
        self._drop_the_departed(self._in_phase)  # not those that sleep, whose unread probes would pile up
        if self._used and not self._in_phase:
            self._prefiller, self._used = None, False
            self._engine.sleep()

    def _drop_the_departed(self, callers: Iterable[bytes]) -> None:
        for caller in [caller for caller in callers if not self._link.reaches(caller)]:
            self._drop(caller)

    def _drop(self, caller: bytes) -> None:
        self._in_phase.discard(caller)
        if channel := self._channels.pop(caller, None):
            channel.close()
