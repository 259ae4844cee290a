"""Between a sample, which the user holds, and a job, which the scheduler does."""

from typing import TYPE_CHECKING

import numpy as np

from rollout.results import NOT_ROUTED, Sample
from rollout.scheduling.jobs import TOKEN, Group, Job

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def to_sample(job: Job, tokenizer: "Tokenizer | None") -> Sample:
    group, token_ids = job.group, job.tokens["id"].tolist()
    spoken = token_ids[:-1] if isinstance(job.stop_reason, int) else token_ids
    routes = job.routes
    if routes is not None:
        missing = len(group.prefix) + len(token_ids) - len(routes)
        routes = np.concatenate([routes, np.full((missing, *routes.shape[1:]), NOT_ROUTED, routes.dtype)])
    return Sample(
        prompt_index=group.prompt_index,
        sample_index=job.sample_index,
        tag=group.tag,
        params=group.params,
        prompt_ids=group.prompt_ids.tolist(),
        token_ids=token_ids,
        text=None if tokenizer is None else tokenizer.decode(spoken, skip_special_tokens=False),
        logprobs=job.tokens["logprob"].copy(),
        sampling_logprobs=job.tokens["sampling_logprob"].copy(),
        versions=job.tokens["version"].copy(),
        response_mask=(job.tokens["version"] >= 0).astype(np.int64),
        finish_reason=job.finish_reason or "abort",
        stop_reason=job.stop_reason,
        routed_experts=routes,
        turn_start=job.turn_start,
        stream=job.key,
        prompt_inputs=dict(group.images.inputs) if group.images else {},
    )


def to_job(sample: Sample, group: Group, room: int) -> Job:
    """`room` is how long the response may get. The job of a finished sample has ended already."""
    tokens = np.empty(len(sample.token_ids), TOKEN)
    tokens["id"], tokens["version"] = sample.token_ids, sample.versions
    tokens["logprob"], tokens["sampling_logprob"] = sample.logprobs, sample.sampling_logprobs
    routes = sample.routed_experts
    if routes is not None:
        routes = routes[routes[:, 0, 0] != NOT_ROUTED]
    budget = min(sample.turn_start + sample.params.budget(sample.sample_index), room)
    job = Job(group, sample.sample_index, budget, sample.stream, routes, tokens, sample.turn_start)
    if sample.finished:
        job.finish_reason, job.stop_reason = sample.finish_reason, sample.stop_reason
    elif len(tokens) >= budget:
        job.finish_reason = "length"
    return job
