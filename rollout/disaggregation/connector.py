"""A decode engine's client of one prefill engine."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from rollout.disaggregation.protocol import FORMAT, Call, Identity, PrefillRequest, send_prompts
from rollout.errors import PeerError, RolloutError
from rollout.parallel import transport
from rollout_kernels.interface.backend import Channel, Peer
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import Ints

GRACE_SECONDS = 2.0  # for a transfer that is no longer wanted: breaking it off costs the connection

Routes = list[np.ndarray | None]  # for each prompt


class PrefillClient:
    """A thread takes the pages as they come, so the prefill engine never waits for this one's steps or its caller."""

    _connection: transport.Client
    _channel: Channel

    def __init__(
        self, endpoint: transport.Endpoint, spec: ModelSpec, open_channel: Callable[[Peer, bool], Channel]
    ) -> None:
        self._endpoint, self._spec, self._open_channel = endpoint, spec, open_channel
        self._thread = ThreadPoolExecutor(1, "rollout-prefill")
        self._cancels = 0  # a fetch from before the last `cancel` does nothing
        self._idle = threading.Event()
        self._idle.set()
        self._connected = self._in_phase = False

    def begin_phase(self, identity: Identity) -> None:
        """Begin a phase, unless one has begun. Between phases the prefill engine may be replaced."""
        if self._in_phase:
            return
        if self._connected and self._connection.is_gone():
            self._disconnect()
        connection = self._connection if self._connected else transport.Client(self._endpoint, "the prefill engine")
        with _turn(connection, self._disconnect if self._connected else connection.close):
            connection.request(Call(FORMAT, "begin", identity), transport.Done)
            if not self._connected:
                self._channel = self._open_channel(connection, False)
                self._connection, self._connected = connection, True
        self._in_phase = True

    def fetch(self, identity: Identity, prompts: list[PrefillRequest], pages: Ints) -> Future[Routes]:
        """Start filling these pages, which are those that the prompts lack, in order."""
        self._channel.follow()  # steps that are still running may write to them, for their last owners
        return self._thread.submit(self._fetch_unless_cancelled, self._cancels, identity, prompts, pages)

    def store(self) -> None:
        if self._connected:
            self._channel.store()

    def cancel(self) -> None:
        """End all KV transfers, so that nothing more is written to the cache. A failed connection is dropped."""
        self._cancels += 1
        if not self._idle.wait(GRACE_SECONDS):
            self._connection.stopped.set()
            self._idle.wait()
        if self._connected and self._connection.stopped.is_set():
            self._disconnect()
        self.store()

    def end_phase(self) -> None:
        """A prefill engine that is lost needs no sleep, so this does not raise."""
        self.cancel()
        if self._in_phase:
            with suppress(RolloutError), _turn(self._connection, self._disconnect):
                self._connection.request(Call(FORMAT, "sleep", {}), transport.Done)
        self._in_phase = False

    def close(self) -> None:
        self.cancel()
        self._disconnect()
        self._thread.shutdown()

    def _disconnect(self) -> None:
        if self._connected:
            self._connected = self._in_phase = False
            self._abort()

    def _abort(self) -> None:
        """A failed fetch calls this at once, for a stuck transfer would hold up the GPU. `cancel` does the rest."""
        self._connection.stopped.set()
        self._connection.close()
        self._channel.close()

    def _fetch_unless_cancelled(self, cancels: int, *transfer: Any) -> Routes:
        self._idle.clear()
        try:
            return self._fetch(*transfer) if cancels == self._cancels else []
        finally:
            self._idle.set()

    def _fetch(self, identity: Identity, prompts: list[PrefillRequest], pages: Ints) -> Routes:
        connection, channel = self._connection, self._channel
        with _turn(connection, self._abort):
            send_prompts(connection, identity, prompts)
            while len(pages):
                count = connection.receive(Annotated[int, Meta(gt=0, le=len(pages))])
                for layer in range(len(self._spec.layers)):
                    channel.receive(layer, pages[:count])
                pages = pages[count:]
            connection.receive(transport.Done)
            channel.finish()
            return [self._routes(prompt) for prompt in prompts]

    def _routes(self, prompt: PrefillRequest) -> np.ndarray | None:
        if not (prompt.routed and (moe := self._spec.moe)):
            return None
        self._connection.receive_into(routes := np.empty((prompt.wanted_tokens, moe.layers, moe.top_k), np.int16))
        return routes


@contextmanager
def _turn(connection: transport.Client, abort: Callable[[], Any]) -> Iterator[None]:
    """One turn at the server. After an error the two sides may be out of step, so the connection ends."""
    try:
        connection.connect(transport.PREFILL)
        yield
    except BaseException as error:
        abort()
        if isinstance(error, ConnectionError | TimeoutError):
            raise PeerError(f"no pages can come from {connection.peer}: {error}") from error
        raise
