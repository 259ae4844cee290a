"""The engine: its phases, and who holds the device's memory in each."""

import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rollout.checks import integer
from rollout.errors import DeviceMemoryError, RolloutError, WeightsError
from rollout.models.decoder import Decoder
from rollout.models.origin import checkpoint_folder, read_model
from rollout.placement import launcher_rank, place
from rollout.requests import Requests
from rollout.results import Rollouts
from rollout.sampling import SamplingParams
from rollout.scheduling.scheduler import Scheduler
from rollout.session import Session
from rollout.stats import Stats
from rollout.weights.updater import WeightUpdater
from rollout_kernels.backend import Memory, ModelSpec
from rollout_kernels.batch import pages_for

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
        seed: int | None = None,
        tokenizer: Any = None,
        eos_token_ids: Sequence[int] | None = None,
        vocab_limit: int | None = None,
        max_model_len: int | None = None,
        max_memory: int | None = None,
    ) -> None:
        origin = read_model(model, tokenizer, eos_token_ids)
        config = origin.config
        self._placement = place(origin, device, backend, dtype)
        if vocab_limit is None:
            ids = origin.tokenizer.get_vocab(with_added_tokens=True).values() if origin.tokenizer else ()
            vocab_limit = min(max(ids, default=config.vocab_size) + 1, config.vocab_size)
        if max_model_len is None:
            max_model_len = config.max_positions
        self._requests = Requests(
            tokenizer=origin.tokenizer,
            eos_token_ids=origin.eos_token_ids,
            vocab_size=config.vocab_size,
            vocab_limit=integer("vocab_limit", vocab_limit, RolloutError, 1, config.vocab_size),
            max_model_len=integer("max_model_len", max_model_len, RolloutError, 2, config.max_positions),
            seed=secrets.randbits(48) if seed is None else integer("seed", seed, RolloutError),
            replica=launcher_rank(),
        )
        decoder = Decoder(config)
        spec = ModelSpec(
            dtype=self.dtype,
            layers=config.layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            vocab_size=config.vocab_size,
            vocab_limit=self._requests.vocab_limit,
            max_pages=pages_for(self._requests.max_model_len) + 1,  # the gap can cost a page
            norm_eps=config.norm_eps,
            rotary=config.rotary,
            weights=decoder.weights,
            forward=decoder.forward,
        )
        if max_memory is not None:
            max_memory = integer("max_memory", max_memory, RolloutError, 1)
        self._backend = self._placement.open(spec, max_memory)
        self._updater = WeightUpdater(decoder, self._backend)
        self._stats = Stats()
        self._scheduler = Scheduler(self._backend, spec.max_pages, self._stats)
        self._without_weights: str | None = "none were given yet"
        self._awake = False
        self._closed = False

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
        self._check_open()
        version = self.version + 1 if version is None else integer("version", version, WeightsError, 0, 2**63 - 1)
        if partial and self._without_weights:
            raise WeightsError(f"a partial update needs the other weights, but {self._without_weights}: send them all")
        start = time.perf_counter()

        def before_write() -> None:
            self._scheduler.suspend()
            self._backend.acquire_weights()
            self._without_weights = "the last update failed"

        try:
            with _memory_errors():
                self._updater.update(source, partial=partial, layout=layout, ignore=ignore, before_write=before_write)
        except BaseException:
            if self._without_weights:
                self._release(keep_weights=False)
            raise
        self._without_weights, self._scheduler.version = None, version
        self._stats.reset()
        self._stats.update_seconds = time.perf_counter() - start
        self._awake = True
        return version

    def generate(
        self,
        prompts: Any,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        attention_mask: Any = None,
        tags: Sequence[Any] | None = None,
    ) -> Rollouts:
        """Sample for each prompt: token ids, or text, to which no special tokens are added.

        Returns the samples prompt by prompt, each prompt's `n` adjacent.
        """
        from tqdm import tqdm

        self._check_weights()
        with self.session() as session:
            session.submit(prompts, params, attention_mask=attention_mask, tags=tags)
            samples = list(tqdm(session, "rollout", session.pending, leave=False, unit="sample", disable=None))
        return Rollouts(sorted(samples, key=lambda sample: (sample.prompt_index, sample.sample_index)))

    def session(self) -> Session:
        """A context manager in which prompts are submitted at any time. Leaving it drops what is still pending."""
        self._check_open()
        return Session(self._requests, self._scheduler, self._advance)

    def sleep(self, keep_weights: bool = False) -> None:
        """Give the device's memory back. Samples under way are suspended whole."""
        start = time.perf_counter()
        try:
            self._scheduler.suspend()
        finally:
            if not keep_weights:
                self._without_weights = self._without_weights or "sleep() dropped them"
            self._release(keep_weights)
        self._stats.sleep_seconds += time.perf_counter() - start

    @contextmanager
    def generating(self, source: Any, **options: Any) -> Iterator["RolloutEngine"]:
        """`update_weights(source, **options)` on entry, `sleep()` on any exit."""
        try:
            self.update_weights(source, **options)
            del source
            yield self
        finally:
            self.sleep()

    def memory(self) -> Memory:
        return self._backend.memory()

    def stats(self) -> dict[str, float]:
        """Figures for the last phase, which began with `update_weights`, or with generating after `sleep`."""
        self._note_peak()
        return self._stats.as_dict()

    def state_dict(self) -> dict[str, int]:
        """What a restarted run needs so as not to replay its random numbers. JSON values."""
        return {"format": STATE_FORMAT, "seed": self.seed, "calls": self._requests.calls, "version": self.version}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping) or state.get("format") != STATE_FORMAT:
            raise RolloutError(f"expected a state_dict() of format {STATE_FORMAT}, not {state!r:.200}")
        seed, calls, version = (integer(key, state.get(key), RolloutError) for key in ("seed", "calls", "version"))
        self._requests.seed, self._requests.calls, self._scheduler.version = seed, calls, version

    def close(self) -> None:
        """Free everything, graphs included. The engine cannot be used again."""
        if not self._closed:
            self.sleep()
            self._closed = True
            self._backend.close()

    def _advance(self) -> None:
        self._check_weights()
        if not self._awake:
            self._stats.reset()
            self._awake = True
        try:
            with _memory_errors():
                self._backend.acquire_workspace()
                self._scheduler.step()
        except DeviceMemoryError:
            self._release(keep_weights=True)
            raise

    def _release(self, keep_weights: bool) -> None:
        self._note_peak()
        self._scheduler.forget_cache()
        self._backend.release(keep_weights)
        self._awake = False

    def _note_peak(self) -> None:
        # Memory only grows within a phase.
        self._stats.peak_memory_bytes = max(self._stats.peak_memory_bytes, self.memory().total)

    def _check_open(self) -> None:
        if self._closed:
            raise RolloutError("the engine is closed")

    def _check_weights(self) -> None:
        self._check_open()
        if self._without_weights:
            raise WeightsError(f"the engine has no weights ({self._without_weights}): call update_weights")


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise DeviceMemoryError(str(error)) from error
