"""Between a sample, which the user holds, and a sequence, which the scheduler does."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rollout.errors import RequestError
from rollout.results import NOT_ROUTED, Sample
from rollout.sampling import SamplingParams
from rollout.scheduling.sequence import TOKEN, Sequence, SequenceGroup

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def to_sample(sequence: Sequence, tokenizer: "Tokenizer | None") -> Sample:
    group, token_ids = sequence.group, sequence.tokens["id"].tolist()
    spoken = token_ids[:-1] if isinstance(sequence.stop_reason, int) else token_ids
    routes = sequence.routes
    if routes is not None:
        missing = len(group.prefix) + len(token_ids) - len(routes)
        routes = np.concatenate([routes, np.full((missing, *routes.shape[1:]), NOT_ROUTED, routes.dtype)])
    return Sample(
        prompt_index=group.prompt_index,
        sample_index=sequence.sample_index,
        tag=group.tag,
        params=group.params,
        prompt_ids=group.prompt_ids.tolist(),
        token_ids=token_ids,
        text=None if tokenizer is None else tokenizer.decode(spoken, skip_special_tokens=False),
        logprobs=sequence.tokens["logprob"].copy(),
        sampling_logprobs=sequence.tokens["sampling_logprob"].copy(),
        versions=sequence.tokens["version"].copy(),
        response_mask=(sequence.tokens["version"] >= 0).astype(np.int64),
        finish_reason=sequence.finish_reason if sequence.finish_reason in ("stop", "length") else "abort",
        stop_reason=sequence.stop_reason,
        routed_experts=routes,
        turn_start=sequence.turn_start,
        stream=sequence.key,
        prompt_inputs=dict(group.images.inputs) if group.images else {},
    )


def turn_params(name: str, sample: Sample, asked: SamplingParams | None) -> SamplingParams:
    """The call's govern a new turn, all but `n`. A turn that has begun keeps its own."""
    own = sample.params
    if asked is None or asked is own or sample.finished:
        return own
    if sample.finish_reason == "abort":
        if others := [key for key, value in vars(asked).items() if key != "n" and value != getattr(own, key)]:
            warnings.warn(
                f"An aborted sample ends its turn under its own {', '.join(others)}, not the call's. Pass None as its "
                "params, or sample.extend([]) to start a new turn",
                stacklevel=1,
            )
        return own
    if asked.n == own.n:
        return asked
    if isinstance(asked.max_tokens, tuple) and asked.n > 1:
        raise RequestError(f"max_tokens has {asked.n} values, but {name} is one of {own.n} samples: pass one number")
    return replace(asked, n=own.n, max_tokens=asked.max_tokens and asked.budget(0))


def to_sequence(
    sample: Sample, ids: np.ndarray, group: SequenceGroup, room: int, key: int, no_routes: np.ndarray | None
) -> Sequence:
    """`room` is how long the response, now `ids`, may get. The sequence of a finished sample has ended already."""
    tokens = np.empty(len(ids), TOKEN)
    tokens["id"], tokens["version"] = ids, sample.versions
    tokens["logprob"], tokens["sampling_logprob"] = sample.logprobs, sample.sampling_logprobs
    routes = sample.routed_experts
    routes = no_routes if routes is None or no_routes is None else routes[routes[:, 0, 0] != NOT_ROUTED]
    budget = min(sample.turn_start + group.params.budget(sample.sample_index), room)
    sequence = Sequence(group, sample.sample_index, budget, key, routes, tokens, sample.turn_start)
    if sample.finished:
        sequence.finish_reason, sequence.stop_reason = sample.finish_reason, sample.stop_reason
    elif len(tokens) >= budget:
        sequence.finish_reason = "length"
    return sequence
