"""Checks a call's arguments against the model and turns them into sequences."""

import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from rollout.errors import RequestError
from rollout.inputs.images import images_of
from rollout.inputs.limits import MOST_SAMPLES
from rollout.inputs.prompts import Prompt, PromptReader, integer_vector, rows_of, split_prompts
from rollout.inputs.stop_strings import StopCompiler, StopStrings
from rollout.inputs.turns import to_sequence, turn_params
from rollout.models.vision import VisionConfig
from rollout.results import Sample, check_sample
from rollout.sampling import SamplingParams, stream_key
from rollout.scheduling.sequence import IdRules, Sequence, SequenceGroup, no_routes
from rollout_kernels.interface.layers import MoEConfig

if TYPE_CHECKING:
    from tokenizers import Tokenizer


@dataclass
class Requests:
    tokenizer: "Tokenizer | None"
    eos_token_ids: tuple[int, ...]
    vocab_size: int
    vocab_limit: int
    max_model_len: int
    seed: int
    replica: Callable[[], int | tuple[int, ...]]  # asked at each call, as a process group may have started since
    moe: MoEConfig | None
    vision: VisionConfig | None = None
    calls: int = 0

    def sequences(
        self, prompts: Any, params: Any, attention_mask: Any, tags: Any, outbox: deque[Sequence]
    ) -> list[Sequence]:
        rows = split_prompts([prompts] if isinstance(prompts, Sample) else prompts, attention_mask)
        if params is None or isinstance(params, SamplingParams):
            default = params or SamplingParams()
            params = [params if isinstance(prompt, Sample) else default for prompt, _ in rows]
        given = _one_per_prompt("params", params, len(rows))
        params = list(given)
        tags = [None] * len(rows) if tags is None else _one_per_prompt("tags", tags, len(rows))
        turns: dict[tuple[int, int, str | None], SamplingParams] = {}  # a group's samples go on sharing one object
        for index, (prompt, _) in enumerate(rows):
            if not isinstance(given[index], SamplingParams | None if isinstance(prompt, Sample) else SamplingParams):
                raise RequestError(f"params[{index}] must be SamplingParams, not {type(given[index]).__name__}")
            if isinstance(prompt, Sample):
                check_sample(f"prompt {index}", prompt)
                if (kind := (id(prompt.params), id(given[index]), prompt.finish_reason)) not in turns:
                    turns[kind] = turn_params(f"prompt {index}", prompt, given[index])
                params[index] = turns[kind]
                tags[index] = prompt.tag if tags[index] is None else tags[index]
        count = sum(1 if isinstance(row[0], Sample) else asked.n for row, asked in zip(rows, params, strict=True))
        if count > MOST_SAMPLES:
            raise RequestError(f"the call asks for {count} samples, more than {MOST_SAMPLES}: split it")
        read = [self._read(f"prompt {index}", *row) for index, row in enumerate(rows)]
        images = images_of(read, prompts if isinstance(prompts, Mapping) else {}, self.vision)
        sequences, replica = [], self.replica()
        rules: dict[int, tuple[IdRules, StopStrings | None]] = {}
        seen: set[tuple[int, int]] = set()
        for index, ((prompt, _), asked, tag) in enumerate(zip(rows, params, tags, strict=True)):
            if id(asked) not in rules:
                rules[id(asked)] = self._rules(asked), self._stop_strings(asked)
            group = SequenceGroup(read[index].ids, index, tag, asked, *rules[id(asked)], outbox)
            group.images = images[index]
            name, key = f"prompt {index}", partial(self._new_key, replica, group)
            if isinstance(prompt, Sample):
                sequences.append(self._resumed(name, prompt, group, key, given[index] is not None, seen))
            else:
                sequences += self._fresh(name, group, key)
        return sequences

    def count_call(self, sequences: list[Sequence]) -> None:
        """Once its sequences are accepted, so that the next call draws other numbers."""
        self.calls += any(sequence.group.counted for sequence in sequences)

    def _read(self, name: str, prompt: Any, mask: Any) -> Prompt:
        if isinstance(prompt, Sample):
            if mask is not None and not integer_vector(f"the attention_mask of {name}", mask, "iubf").all():
                raise RequestError(f"{name} is a sample, which has no padding: its attention_mask must be None or ones")
            prompt, mask = {"input_ids": prompt.prompt_ids, **prompt.prompt_inputs}, np.ones(len(prompt.prompt_ids))
        return self._reader.read(name, prompt, mask)

    @cached_property
    def _reader(self) -> PromptReader:
        return PromptReader(self.tokenizer, self.vocab_size, self.max_model_len, self._placeholders)

    def _new_key(self, replica: int | tuple[int, ...], group: SequenceGroup, sample_index: int, *history: int) -> int:
        """`history` keeps the turns of seeded samples apart, as the count of calls does for others."""
        group.counted = group.params.seed is None
        if group.counted:
            return stream_key(self.seed, self.calls, replica, group.prompt_index, sample_index)
        return stream_key(group.params.seed, None, replica, group.prompt_index, sample_index, *history)

    def _fresh(self, name: str, group: SequenceGroup, new_key: Callable[..., int]) -> list[Sequence]:
        params, room = group.params, self._room(name, len(group.prompt_ids))
        routes = self._no_routes(params)
        return [
            Sequence(group, index, min(params.budget(index), room), new_key(index), routes) for index in range(params.n)
        ]

    def _resumed(
        self,
        name: str,
        sample: Sample,
        group: SequenceGroup,
        new_key: Callable[..., int],
        has_params: bool,
        seen: set[tuple[int, int]],
    ) -> Sequence:
        """`seen` identifies the call's earlier samples: of an aborted sample's copies, the first goes on unchanged."""
        ids, routes = self._reader.in_vocabulary(name, integer_vector(name, sample.token_ids)), sample.routed_experts
        if not sample.finished:
            self._room(name, len(group.prompt_ids) + len(ids))
        unrouted = self._no_routes(group.params)
        if routes is not None and unrouted is not None and routes.shape[1:] != unrouted.shape[1:]:
            raise RequestError(f"{name} is a sample whose routed_experts are those of another model")
        if np.isin(ids[sample.versions < 0], self._placeholders).any():
            raise RequestError(f"{name} was extended with image or video placeholders, which only a prompt can have")
        group.resumed, key = True, sample.stream
        checksum = zlib.crc32(ids.data, zlib.crc32(group.cache_bytes))
        if sample.finish_reason is None or (not sample.finished and (key, checksum) in seen):
            # A seed that the call gives makes the call repeat. Under an inherited one each extension is a new try.
            key = new_key(sample.sample_index, checksum if has_params else sample.stream)
        seen.add((sample.stream, checksum))
        return to_sequence(sample, ids, group, self.max_model_len - len(group.prompt_ids), key, unrouted)

    @property
    def _placeholders(self) -> tuple[int, ...]:
        return self.vision.placeholders if self.vision else ()

    def _room(self, name: str, tokens: int) -> int:
        if tokens >= self.max_model_len:
            raise RequestError(
                f"{name} has {tokens} tokens, which leaves no room in max_model_len={self.max_model_len}"
            )
        return self.max_model_len - tokens

    def _no_routes(self, params: SamplingParams) -> np.ndarray | None:
        if not params.return_routing:
            return None
        if self.moe is None:
            raise RequestError("return_routing needs a model with experts")
        return no_routes(self.moe)

    def _stop_strings(self, params: SamplingParams) -> StopStrings | None:
        return self._stop_compiler.compile(tuple(params.stop)) if params.stop else None

    @cached_property
    def _stop_compiler(self) -> StopCompiler:
        if self.tokenizer is None:
            raise RequestError("stop needs a tokenizer: pass tokenizer= to the engine, or use stop_token_ids")
        return StopCompiler(self.tokenizer, self.vocab_size)

    def _rules(self, params: SamplingParams) -> IdRules:
        for name in ("stop_token_ids", "suppress_token_ids"):
            highest = max(getattr(params, name) or [0])
            if highest >= self.vocab_size:
                raise RequestError(f"{name} has {highest}, outside the model's vocabulary of {self.vocab_size}")
        if (highest := max(params.stop_token_ids, default=0)) >= self.vocab_limit:
            raise RequestError(
                f"stop_token_ids has {highest}, which is never drawn with vocab_limit={self.vocab_limit}"
            )
        if not (self.eos_token_ids or params.stop_token_ids or params.stop or params.ignore_eos):
            raise RequestError("the model names no end token: pass eos_token_ids, stop_token_ids or ignore_eos=True")
        ends = {*params.stop_token_ids, *(() if params.ignore_eos else self.eos_token_ids)}
        unwanted = self._placeholders if params.suppress_token_ids is None else params.suppress_token_ids
        suppressed = {token for token in unwanted if token < self.vocab_limit}
        stopping = {token for token in ends - suppressed if token < self.vocab_limit}
        if len(suppressed) + (len(stopping) if params.min_tokens else 0) == self.vocab_limit:
            raise RequestError("suppress_token_ids and min_tokens leave no token to sample")
        return IdRules(tuple(sorted(suppressed)), tuple(sorted(stopping)))


def _one_per_prompt(name: str, values: Any, count: int) -> list[Any]:
    values = rows_of(name, values)
    if len(values) != count:
        raise RequestError(f"{name} has {len(values)} entries, but there are {count} prompts")
    return values
