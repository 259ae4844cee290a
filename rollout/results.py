"""What was sampled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, overload

import numpy as np
from numpy.typing import NDArray

from rollout.checks import integer
from rollout.errors import RequestError
from rollout.sampling import SamplingParams


@dataclass(eq=False)
class Sample:
    """One response. The arrays have one entry for each of `token_ids`."""

    prompt_index: int
    sample_index: int
    tag: Any
    params: SamplingParams
    prompt_ids: list[int]
    token_ids: list[int]  # with the end token
    text: str | None  # without the end token; None if the engine has no tokenizer
    logprobs: NDArray[np.float32]  # log-softmax of logits / temperature over the whole head, as a trainer computes it
    sampling_logprobs: NDArray[np.float32]  # after top-p, top-k and masks
    versions: NDArray[np.int64]
    response_mask: NDArray[np.int64]
    finish_reason: str  # "stop", "length" or "abort"
    stop_reason: int | None  # the id that stopped it


class PaddedRollouts(TypedDict):
    """Each is [samples, prompt length + response length]; `logprobs[i, t]` scores `input_ids[i, t]`."""

    input_ids: NDArray[np.int64]
    attention_mask: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    response_mask: NDArray[np.int64]
    logprobs: NDArray[np.float32]
    sampling_logprobs: NDArray[np.float32]
    versions: NDArray[np.int64]


class Rollouts(Sequence[Sample]):
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = list(samples)

    def __len__(self) -> int:
        return len(self._samples)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "Rollouts": ...

    def __getitem__(self, index: int | slice) -> "Sample | Rollouts":
        return Rollouts(self._samples[index]) if isinstance(index, slice) else self._samples[index]

    def __repr__(self) -> str:
        return f"Rollouts({len(self)} samples, {sum(len(sample.token_ids) for sample in self)} tokens)"

    def padded(
        self, pad_id: int, prompt_length: int | None = None, response_length: int | None = None
    ) -> PaddedRollouts:
        """Prompts padded on the left and responses on the right. Raises rather than cuts."""
        pad_id = integer("pad_id", pad_id, RequestError, lowest=-(2**63))
        split = _width("prompt_length", prompt_length, [len(sample.prompt_ids) for sample in self])
        shape = len(self), split + _width("response_length", response_length, [len(s.token_ids) for s in self])
        batch = PaddedRollouts(
            input_ids=np.full(shape, pad_id, np.int64),
            attention_mask=np.zeros(shape, np.int64),
            position_ids=np.zeros(shape, np.int64),
            response_mask=np.zeros(shape, np.int64),
            logprobs=np.zeros(shape, np.float32),
            sampling_logprobs=np.zeros(shape, np.float32),
            versions=np.full(shape, -1, np.int64),
        )
        for row, sample in enumerate(self._samples):
            start, end = split - len(sample.prompt_ids), split + len(sample.token_ids)
            batch["input_ids"][row, start:end] = sample.prompt_ids + sample.token_ids
            batch["attention_mask"][row, start:end] = 1
            batch["position_ids"][row, start:end] = np.arange(end - start)
            batch["response_mask"][row, split:end] = sample.response_mask
            batch["logprobs"][row, split:end] = sample.logprobs
            batch["sampling_logprobs"][row, split:end] = sample.sampling_logprobs
            batch["versions"][row, split:end] = sample.versions
        return batch


def _width(name: str, asked: int | None, lengths: list[int]) -> int:
    longest = max(lengths, default=0)
    if asked is None:
        return longest
    if integer(name, asked, RequestError) < longest:
        raise RequestError(f"{name}={asked} is too short for sample {lengths.index(longest)}, which needs {longest}")
    return int(asked)
