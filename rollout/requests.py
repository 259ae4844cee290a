"""Checks a call's arguments against the model and turns them into jobs, and ended jobs into samples."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rollout.errors import RequestError
from rollout.prompts import read_prompts
from rollout.results import Sample
from rollout.sampling import SamplingParams
from rollout.scheduling.jobs import Group, IdRules, Job
from rollout.scheduling.streams import stream_key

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
    replica: int
    calls: int = 0

    def jobs(self, prompts: Any, params: Any, attention_mask: Any, tags: Any, outbox: deque[Job]) -> list[Job]:
        all_ids = read_prompts(prompts, attention_mask, self.tokenizer, self.vocab_size)
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(all_ids)
        params = _one_per_prompt("params", params, len(all_ids))
        tags = [None] * len(all_ids) if tags is None else _one_per_prompt("tags", tags, len(all_ids))
        jobs = []
        rules: dict[int, IdRules] = {}
        for index, (ids, asked, tag) in enumerate(zip(all_ids, params, tags, strict=True)):
            if not isinstance(asked, SamplingParams):
                raise RequestError(f"params[{index}] must be SamplingParams, not {type(asked).__name__}")
            room = self.max_model_len - len(ids)
            if room < 1:
                raise RequestError(
                    f"prompt {index} has {len(ids)} tokens, which leaves no room in max_model_len={self.max_model_len}"
                )
            if id(asked) not in rules:
                rules[id(asked)] = self._rules(asked)
            group = Group(ids, index, tag, asked, rules[id(asked)], outbox)
            stream = (self.seed, self.calls) if asked.seed is None else (asked.seed, None)
            jobs += [
                Job(group, sample, min(asked.budget(sample), room), stream_key(*stream, self.replica, index, sample))
                for sample in range(asked.n)
            ]
        return jobs

    def count_call(self, jobs: list[Job]) -> None:
        """Once its jobs are accepted, so that the next call draws other numbers."""
        self.calls += any(job.group.params.seed is None for job in jobs)

    def sample(self, job: Job) -> Sample:
        group, token_ids = job.group, job.tokens["id"].tolist()
        stopped = job.finish_reason == "stop"
        spoken = token_ids[:-1] if stopped else token_ids
        return Sample(
            prompt_index=group.prompt_index,
            sample_index=job.sample_index,
            tag=group.tag,
            params=group.params,
            prompt_ids=group.prompt_ids.tolist(),
            token_ids=token_ids,
            text=None if self.tokenizer is None else self.tokenizer.decode(spoken, skip_special_tokens=False),
            logprobs=job.tokens["logprob"].copy(),
            sampling_logprobs=job.tokens["sampling_logprob"].copy(),
            versions=job.tokens["version"].copy(),
            response_mask=np.ones(len(token_ids), np.int64),
            finish_reason=job.finish_reason or "abort",
            stop_reason=token_ids[-1] if stopped else None,
        )

    def _rules(self, params: SamplingParams) -> IdRules:
        for name in ("stop_token_ids", "suppress_token_ids"):
            highest = max(getattr(params, name) or [0])
            if highest >= self.vocab_size:
                raise RequestError(f"{name} has {highest}, outside the model's vocabulary of {self.vocab_size}")
        if not (self.eos_token_ids or params.stop_token_ids or params.ignore_eos):
            raise RequestError("the model names no end token: pass eos_token_ids, stop_token_ids or ignore_eos=True")
        ends = {*params.stop_token_ids, *(() if params.ignore_eos else self.eos_token_ids)}
        suppressed = {token for token in params.suppress_token_ids or () if token < self.vocab_limit}
        stopping = {token for token in ends - suppressed if token < self.vocab_limit}
        if len(suppressed) + (len(stopping) if params.min_tokens else 0) == self.vocab_limit:
            raise RequestError("suppress_token_ids and min_tokens leave no token to sample")
        return IdRules(tuple(sorted(suppressed)), tuple(sorted(stopping)))


def _one_per_prompt(name: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise RequestError(f"{name} must be a list with one entry per prompt, not {type(values).__name__}")
    values = list(values)
    if len(values) != count:
        raise RequestError(f"{name} has {len(values)} entries, but there are {count} prompts")
    return values
