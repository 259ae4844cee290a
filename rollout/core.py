"""The engine's core: its phases, and who holds the device's memory in each."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from rollout.disaggregation.connector import PrefillClient
from rollout.disaggregation.consumer import KVConsumer
from rollout.disaggregation.protocol import Identity, fixed_identity
from rollout.errors import DeviceMemoryError, RolloutError, WeightsError
from rollout.inputs.validation import integer
from rollout.models.decoder import Decoder
from rollout.parallel.coordinator import SLEEP, Coordinator, EngineHooks
from rollout.parallel.transport import Endpoint
from rollout.scheduling.kv_connector import KVConnector
from rollout.scheduling.scheduler import Scheduler
from rollout.stats import Stats
from rollout.weights.updater import WeightUpdater
from rollout_kernels.interface.backend import Backend, Channel, Peer
from rollout_kernels.interface.model import ModelSpec


class EngineCore:
    """Takes checked arguments, one call at a time. `prefill` are the engines that prefill for this one."""

    def __init__(
        self,
        decoder: Decoder,
        spec: ModelSpec,
        backend: Backend,
        backend_name: str,
        coordinator: Coordinator,
        prefill: Sequence[Endpoint],
    ) -> None:
        self._backend, self._backend_name, self._coordinator, self.stats = backend, backend_name, coordinator, Stats()
        self._updater = WeightUpdater(decoder, backend)
        self._without_weights: str | None = "none were given yet"
        self._in_phase = self._has_workspace = self._closed = False
        self._fingerprint: str | None = None  # of the weights, once a peer has needed it
        self._fixed_identity = functools.cache(functools.partial(fixed_identity, decoder.config, spec, backend_name))
        self.clients = [PrefillClient(endpoint, spec, self.transport()) for endpoint in prefill]
        me = weakref.proxy(self)  # for its parts, so that dropping the engine frees them at once
        consumer = KVConsumer(self.clients, lambda: me.identity(), self.stats, backend.limits.prefill_tokens)
        self.scheduler = Scheduler(backend, spec, self.stats, coordinator, consumer if prefill else KVConnector())
        self.hooks = EngineHooks(
            wake=lambda: me.wake(),
            serve=lambda vote: me.scheduler.serve(vote),
            drain=lambda: me.scheduler.drain(),
            reset=lambda: me.release(),
        )

    def update(self, source: Any, version: int | None, partial: bool, layout: str | None, ignore: Sequence[str]) -> int:
        self.check_open()
        self._coordinator.meet("update_weights()")
        start = time.perf_counter()

        @functools.cache
        def before_write() -> None:
            self.scheduler.suspend()
            self._backend.acquire_weights()
            self._coordinator.barrier("checking weights")
            self._without_weights, self._fingerprint = "the last update failed", None

        try:
            with self._coordinator.all_or_none(runs_callers_code=True):
                if version is None:
                    version = self.scheduler.version + 1
                version = integer("version", version, WeightsError, 0, 2**63 - 1)
                if partial and self._without_weights:
                    raise WeightsError(
                        f"a partial update needs the other weights, but {self._without_weights}: send them all"
                    )
                self._updater.update(source, partial=partial, layout=layout, ignore=ignore, before_write=before_write)
                before_write()  # other ranks may write even if this one had nothing to
                self._coordinator.barrier("writing weights")
        except BaseException:
            if self._without_weights and self._backend.memory().weights:
                self.release()
            raise
        self._without_weights, self.scheduler.version = None, version
        self.stats.reset()
        self.stats.update_seconds = time.perf_counter() - start
        self._in_phase = True
        return version

    def sleep(self, keep_weights: bool) -> None:
        start = time.perf_counter()
        with self._coordinator.unwinding(SLEEP):
            try:
                keep_weights = self._coordinator.unanimous(keep_weights)
                self.scheduler.suspend()
            finally:
                if not keep_weights:
                    self._without_weights = self._without_weights or "sleep() dropped them"
                self.release()
        for client in self.clients:
            client.end_phase()
        self.stats.sleep_seconds += time.perf_counter() - start

    def close(self) -> None:
        if self._closed:
            return
        try:
            self.sleep(keep_weights=False)
        finally:
            self._closed = True
            try:
                for client in self.clients:
                    client.close()
                self._backend.close()
            finally:
                self._coordinator.close()

    def advance(self, step: Callable[[], None]) -> None:
        self.check_weights()
        try:
            with self._coordinator.all_or_none():
                if not self._has_workspace:
                    self._coordinator.wake(self.wake)
                step()
        except DeviceMemoryError:
            if self._in_phase:  # several ranks have already released, together
                self.release()
            raise

    def idle(self) -> None:
        if self._coordinator.ranks.expert.size > 1 and not self._without_weights:
            self.advance(self._coordinator.idle)

    def wake(self) -> None:
        if not self._in_phase:
            self.stats.reset()
            self._in_phase = True
        self._backend.acquire_workspace()
        self._coordinator.barrier("taking the workspace")
        self._backend.connect()
        self._has_workspace = True

    def release(self) -> None:
        """All but the weights, and those too unless they are sound."""
        self.note_peak()
        self.scheduler.forget_cache()
        self._in_phase = self._has_workspace = False
        self._backend.release(keep_weights=not self._without_weights)

    def transport(self) -> Callable[[Peer, bool], Channel]:
        try:
            return self._backend.transport()
        except ImportError as error:
            raise RolloutError(
                f"the {self._backend_name} backend cannot move pages between engines: {error}"
            ) from error

    def identity(self) -> Identity:
        self.check_weights()
        self._fingerprint = self._fingerprint or self._backend.fingerprint()[:32]
        return self._fixed_identity() | {"weights": self._fingerprint}

    def note_peak(self) -> None:
        # Memory only grows within a phase.
        self.stats.peak_memory_bytes = max(self.stats.peak_memory_bytes, self._backend.memory().total)

    def check_open(self) -> None:
        if self._closed:
            raise RolloutError("the engine is closed")

    def check_weights(self) -> None:
        self.check_open()
        if self._without_weights:
            raise WeightsError(f"the engine has no weights ({self._without_weights}): call update_weights")
