"""A decode engine's connection to one prefill engine."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from rollout.disaggregation.protocol import BEGIN, DONE, FORMAT, PREFILL, SLEEP, Identity, PrefillRequest, send_prompts
from rollout.errors import PeerError, RolloutError
from rollout.parallel import transport
from rollout_kernels.interface.backend import Channel, Peer
from rollout_kernels.interface.batch import Ints
from rollout_kernels.interface.model import ModelSpec

GRACE_SECONDS = 2.0  # for a transfer that is no longer wanted: breaking it off costs the connection

Routes = list[np.ndarray | None]  # for each prompt


class PrefillClient:
    """A thread takes the pages as they come, so the prefill engine never waits for this one's steps or its caller."""

    _link: transport.Caller
    _channel: Channel

    def __init__(
        self, endpoint: transport.Endpoint, spec: ModelSpec, open_channel: Callable[[Peer, bool], Channel]
    ) -> None:
        self._endpoint, self._spec, self._open_channel = endpoint, spec, open_channel
        self._thread = ThreadPoolExecutor(1, "rollout-prefill")
        self._round = 0  # a fetch from before the last `cancel` does nothing
        self._idle = threading.Event()
        self._idle.set()
        self._connected = self._in_phase = False

    def begin_phase(self, identity: Identity) -> None:
        """Unless it has begun. Between phases the prefill engine may be replaced."""
        if self._in_phase:
            return
        if self._connected and self._link.is_gone():
            self._disconnect()
        link = self._link if self._connected else transport.Caller(self._endpoint, "the prefill engine")
        with _conversation(link, self._disconnect if self._connected else link.close):
            _expect_done(link, link.ask(_call(BEGIN, identity)))
            if not self._connected:
                self._link, self._channel, self._connected = link, self._open_channel(link, False), True
        self._in_phase = True

    def fetch(self, identity: Identity, prompts: list[PrefillRequest], pages: Ints) -> Future[Routes]:
        """Start filling these pages, which are those that the prompts lack, in order."""
        self._channel.follow()  # steps that are still running may write to them, for their last owners
        return self._thread.submit(self._fetch_unless_cancelled, self._round, identity, prompts, pages)

    def store(self) -> None:
        if self._connected:
            self._channel.store()

    def cancel(self) -> None:
        """Afterwards nothing more is written to the cache. A connection that has failed is dropped."""
        self._round += 1
        if not self._idle.wait(GRACE_SECONDS):
            self._link.stopped.set()
            self._idle.wait()
        if self._connected and self._link.stopped.is_set():
            self._disconnect()
        self.store()

    def end_phase(self) -> None:
        """A prefill engine that is lost needs no sleep, so this does not raise."""
        self.cancel()
        if self._in_phase:
            with suppress(RolloutError), _conversation(self._link, self._disconnect):
                _expect_done(self._link, self._link.ask(_call(SLEEP, {})))
        self._in_phase = False

    def close(self) -> None:
        self.cancel()
        self._disconnect()
        self._thread.shutdown()

    def _disconnect(self) -> None:
        if self._connected:
            self._connected = self._in_phase = False
            self._link.close()
            self._channel.close()

    def _hang_up(self) -> None:
        """On the thread, at once: a transfer that is stuck would hold up the GPU. `cancel` does the rest."""
        self._link.stopped.set()
        self._link.close()
        self._channel.close()

    def _fetch_unless_cancelled(self, asked_in: int, *transfer: Any) -> Routes:
        self._idle.clear()
        try:
            return self._fetch(*transfer) if asked_in == self._round else []
        finally:
            self._idle.set()

    def _fetch(self, identity: Identity, prompts: list[PrefillRequest], pages: Ints) -> Routes:
        link, channel = self._link, self._channel
        with _conversation(link, self._hang_up):
            send_prompts(link, _call(PREFILL, identity), prompts)
            while len(pages):
                count = link.listen()
                if type(count) is not int or not 0 < count <= len(pages):
                    raise link.broken(f"{count!r:.80} where a count of up to {len(pages)} pages was due")
                for layer in range(self._spec.layers):
                    channel.receive(layer, pages[:count])
                pages = pages[count:]
            _expect_done(link, link.listen())
            channel.finish()
            return [self._routes(prompt) for prompt in prompts]

    def _routes(self, prompt: PrefillRequest) -> np.ndarray | None:
        if not (prompt.routed and (routing := self._spec.routing)):
            return None
        self._link.fill(routes := np.empty((prompt.wanted_tokens, routing.layers, routing.top_k), np.int16))
        return routes


@contextmanager
def _conversation(link: transport.Caller, hang_up: Callable[[], Any]) -> Iterator[None]:
    """After an error the two sides may be out of step, so the connection ends."""
    try:
        link.connect(transport.PREFILL)
        yield
    except BaseException as error:
        hang_up()
        if isinstance(error, ConnectionError | TimeoutError):
            raise PeerError(f"no pages can come from {link.peer}: {error}") from error
        raise


def _call(name: str, identity: Identity) -> dict[str, Any]:
    return {"format": FORMAT, "call": name, "identity": identity}


def _expect_done(link: transport.Link, answer: Any) -> None:
    if answer != DONE:
        raise link.broken(f"{answer!r:.80}, not a confirmation")
