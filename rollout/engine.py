"""The engine that users build and call."""

import functools
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rollout.core import EngineCore
from rollout.disaggregation.prefiller import Prefiller
from rollout.disaggregation.server import EngineCallbacks, PrefillServer
from rollout.errors import RequestError, RolloutError
from rollout.guard import Guard, guarded
from rollout.inputs.requests import Requests
from rollout.inputs.turns import to_sample
from rollout.inputs.validation import integer
from rollout.models.decoder import Decoder
from rollout.models.loader import checkpoint_folder, read_model
from rollout.parallel.start import join
from rollout.parallel.transport import Endpoint, Key, has_keys
from rollout.placement import place
from rollout.results import Rollouts, Sample
from rollout.sampling import SamplingParams
from rollout.session import Session
from rollout_kernels.interface.backend import Memory
from rollout_kernels.interface.sequence_table import pages_for

STATE_FORMAT = 1


class RolloutEngine:
    """Generates samples on the trainer's device. Reads the config only: it holds no memory until it has weights.

    `model` is a hub id, a folder, a config dict, or a Paddle or PyTorch model or its config. docs/api.md describes
    the options.
    """

    def __init__(
        self,
        model: Any,
        *,
        device: Any = None,
        backend: str | None = None,
        dtype: Any = None,
        quantization: str | None = None,
        seed: int | None = None,
        tokenizer: Any = None,
        eos_token_ids: Sequence[int] | None = None,
        vocab_limit: int | None = None,
        max_model_len: int | None = None,
        max_memory: int | None = None,
        tensor_parallel: int = 1,
        expert_parallel: int = 1,
        deep_ep: bool = True,
        group: Any = None,
        prefill: str | Sequence[str] | None = None,
        secret_key: Key = None,
        peer_key: Key = None,
        timeout: float = 600,
    ) -> None:
        if prefill is not None:
            _check_alone("prefill=", tensor_parallel, expert_parallel)
        if has_keys(secret_key, peer_key):
            _check_alone("secret_key=, which is for prefill= and serve_prefill,", tensor_parallel, expert_parallel)
        self._endpoint = functools.partial(Endpoint, timeout=timeout, secret_key=secret_key, peer_key=peer_key)
        endpoints = [self._endpoint(address) for address in _addresses(prefill)]
        self._coordinator = coordinator = join(model, tensor_parallel, expert_parallel, deep_ep, group, timeout)
        self._server: PrefillServer | None = None
        self._guard = Guard()
        with coordinator.starting():
            info = read_model(model, tokenizer, eos_token_ids, vocab_limit)
            config = info.config
            self._placement = place(info, device, backend, dtype)
            if max_model_len is None:
                max_model_len = config.max_positions
            decoder = Decoder(config, coordinator.ranks, quantization)
            self._requests = requests = Requests(
                tokenizer=info.tokenizer,
                eos_token_ids=info.eos_token_ids,
                vocab_size=config.vocab_size,
                vocab_limit=info.vocab_limit,
                max_model_len=integer("max_model_len", max_model_len, RolloutError, 2, config.max_positions),
                seed=secrets.randbits(48) if seed is None else integer("seed", seed, RolloutError),
                replica=lambda: coordinator.replica,
                moe=decoder.moe,
                vision=config.vision,
            )
            max_pages = pages_for(requests.max_model_len) + 1  # the gap can cost a page
            self._spec = spec = decoder.spec(self.dtype, info.vocab_limit, max_pages, info.vocab_limit_is_guess)
            if max_memory is not None:
                max_memory = integer("max_memory", max_memory, RolloutError, 1)
            self._backend = self._placement.open(spec, max_memory, coordinator.ranks)
            self._core = EngineCore(decoder, spec, self._backend, self.backend, coordinator, endpoints)
            self._scheduler = self._core.scheduler
            settings = {"model": config, "backend": self.backend, "dtype": self.dtype, "quantization": quantization}
            settings |= {name: getattr(requests, name) for name in ("vocab_limit", "max_model_len", "eos_token_ids")}
            requests.seed = coordinator.start(self._core.hooks, settings, requests.seed)

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **options: Any) -> "RolloutEngine":
        """An engine with the weights of a safetensors checkpoint, from the hub or a folder."""
        folder = checkpoint_folder(model)
        engine = cls(folder, **options)
        engine.update_weights(folder)
        return engine

    @property
    def seed(self) -> int:
        return self._requests.seed

    @property
    def version(self) -> int:
        """That of the last weights given; 0 before any."""
        return self._scheduler.version

    @property
    def device(self) -> str:
        return str(self._placement.device)

    @property
    def backend(self) -> str:
        return self._placement.backend

    @property
    def dtype(self) -> str:
        return self._placement.dtype

    @guarded("update_weights")
    def update_weights(
        self,
        source: Any,
        *,
        version: int | None = None,
        partial: bool = False,
        layout: str | None = None,
        ignore: Sequence[str] = (),
    ) -> int:
        """Copy weights from a model, a state dict, `(name, tensor)` pairs or safetensors files. Starts a phase.

        Samples under way go on under the new weights. A wrong name or shape in a source that can be inspected leaves
        the old version serving; any later failure leaves the engine without weights.
        """
        return self._core.update(source, version, partial, layout, ignore)

    def generate(
        self,
        prompts: Any,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        attention_mask: Any = None,
        tags: Sequence[Any] | None = None,
    ) -> Rollouts:
        """Sample for each prompt: token ids, text (no special tokens are added), or a `Sample` to go on with.

        Returns the samples prompt by prompt, each prompt's `n` adjacent. An error that comes once they are queued
        has them in `.samples`, finished or not.
        """
        from tqdm import tqdm

        self._core.check_weights()
        session, sequences = self.session(), []
        try:
            with session:
                session.submit(prompts, params, attention_mask=attention_mask, tags=tags)
                sequences = list(session._pending)
                samples = list(tqdm(session, "rollout", len(sequences), leave=False, unit="sample", disable=None))
        except BaseException as error:
            if sequences and not isinstance(error, RequestError):
                vars(error)["samples"] = Rollouts(
                    to_sample(sequence, self._requests.tokenizer) for sequence in sequences
                )
            else:
                session._uncount()  # or a rank whose own prompts were accepted would be one ahead
            raise
        return _in_order(samples)

    @guarded("session")
    def session(self) -> Session:
        """A context manager in which prompts are submitted at any time. Leaving it drops what is still pending."""
        self._core.check_open()
        self._coordinator.meet("the start of a session")
        advance = functools.partial(self._core.advance, self._scheduler.step)
        return Session(self._requests, self._scheduler, self._coordinator, self._guard, advance, self._core.idle)

    @guarded("sleep")
    def sleep(self, keep_weights: bool = False) -> None:
        """Give the device's memory back. Samples under way are suspended whole."""
        self._core.sleep(keep_weights)

    @contextmanager
    def generating(self, source: Any, **options: Any) -> Iterator["RolloutEngine"]:
        """`update_weights(source, **options)` on entry, `sleep()` on any exit."""
        try:
            self.update_weights(source, **options)
            del source
            yield self
        finally:
            self.sleep()

    def serve_prefill(
        self,
        address: str,
        *,
        keep_weights: bool = True,
        partial: bool = False,
        layout: str | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        """Prefill for engines built with `prefill=address`, until `close` is called from a thread or signal handler.

        Calls `sleep(keep_weights)` once they all sleep. What `send_weights(source, address)` sends goes to
        `update_weights`, with the other options.
        """
        server = None

        def start() -> None:
            nonlocal server
            self._core.check_open()
            _check_alone("serve_prefill", self._coordinator.ranks.tensor.size, self._coordinator.ranks.expert.size)
            if self._core.clients:
                raise RolloutError("an engine that was built with prefill= cannot serve_prefill")
            self._scheduler.suspend()  # the cache is the server's from here on
            callbacks = EngineCallbacks(
                self._spec,
                self._requests.vision,
                self._core.transport(),
                self._core.identity,
                functools.partial(Prefiller, self._backend, self._spec, self._core.stats),
                self._core.advance,
                lambda source: self._core.update(source, None, partial, layout, ignore),
                functools.partial(self._core.sleep, keep_weights),
            )
            server = PrefillServer(self._endpoint(address), callbacks)
            self._server, self._guard.serving = server, True

        try:
            self._guard.run("serve_prefill", start)
            assert server
            server.run(then=self._core.close)
        finally:
            if server:
                self._server, self._guard.serving = None, False

    def memory(self) -> Memory:
        return self._backend.memory()

    def stats(self) -> dict[str, Any]:
        """Figures for the last phase, which began with `update_weights`, or with generating after `sleep`."""
        self._core.note_peak()
        figures: dict[str, Any] = self._core.stats.as_dict()
        if self._coordinator.ranks.expert.size > 1:
            figures |= self._core.stats.steps()
        if self._backend.exchange:
            figures["expert_exchange"] = self._backend.exchange
        return figures

    def state_dict(self) -> dict[str, int]:
        """What a restarted run needs so as not to replay its random numbers. JSON values."""
        return {"format": STATE_FORMAT, "seed": self.seed, "calls": self._requests.calls, "version": self.version}

    @guarded("load_state_dict")
    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise RolloutError(f"expected a state_dict() of format {STATE_FORMAT}, not {state!r:.200}")
        seed, calls, version = (integer(key, state.get(key), RolloutError) for key in ("seed", "calls", "version"))
        self._requests.seed, self._requests.calls, self._scheduler.version = seed, calls, version

    def close(self) -> None:
        """Free everything, graphs included. The engine cannot be used again."""
        if self._guard.forked:
            return  # nothing here is this process's
        with self._guard.lock:
            if server := self._server:
                server.stop()  # its thread closes the engine, once it has left its step
            else:
                self._guard.run("close", self._core.close)


def _in_order(samples: list[Sample]) -> Rollouts:
    return Rollouts(sorted(samples, key=lambda sample: (sample.prompt_index, sample.sample_index)))


def _addresses(prefill: Any) -> Sequence[Any]:
    if prefill is None:
        return []
    return prefill if isinstance(prefill, list | tuple) and prefill else [prefill]


def _check_alone(feature: str, tensor_parallel: int, expert_parallel: int) -> None:
    for name, size in (("tensor_parallel", tensor_parallel), ("expert_parallel", expert_parallel)):
        if size != 1:
            raise RolloutError(f"{feature} needs engines of one rank each, not {name}={size}")
