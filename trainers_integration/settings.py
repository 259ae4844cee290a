"""From a trainer's generation settings, which transformers and PaddleNLP name alike, to `SamplingParams`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout import RequestError, SamplingParams

_FIELDS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "stop_strings": "stop",
    "suppress_tokens": "suppress_token_ids",
}
_NO_EFFECT_ON_SAMPLES = {"bos_token_id", "pad_token_id", "cache_implementation", "use_cache"}
# What the engine lacks, with the value that turns it off.
_OFF = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "num_return_sequences": 1}


def sampling_params(settings: Mapping[str, Any], **fields: Any) -> SamplingParams:
    """Refuses a setting that the engine lacks: ignoring it would train on samples from another policy."""
    given = {name: value for name, value in settings.items() if value is not None}
    do_sample, ends = given.pop("do_sample", True), given.pop("eos_token_id", ())
    fields |= {"max_tokens": None, "stop_token_ids": np.ravel(ends).tolist()}
    for name, value in given.items():
        if name in _FIELDS:
            fields[_FIELDS[name]] = value
        elif name not in _NO_EFFECT_ON_SAMPLES and not (name in _OFF and value == _OFF[name]):
            advice = f"set it to {_OFF[name]}" if name in _OFF else "leave it out"
            raise RequestError(f"the engine does not implement {name}={value!r:.80}: {advice}")
    if not do_sample:
        fields |= {"temperature": 0.0, "top_p": 1.0}
    return SamplingParams(**fields)


class StepSeeds:
    """A seed for each call, from the optimiser step. So a resumed run does not replay its first random numbers, with
    nothing added to its checkpoints, and an evaluation does not disturb training."""

    def __init__(self) -> None:
        self._step = -1
        self._calls: Counter[bool] = Counter()  # in that step, to train and to evaluate

    def draw(self, seed: int, step: int, training: bool) -> int:
        if step != self._step:
            self._step, self._calls = step, Counter()
        self._calls[training] += 1
        entropy = [seed, step, int(training), self._calls[training]]
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> np.uint64(1))
