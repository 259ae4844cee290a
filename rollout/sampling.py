"""What to sample."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from rollout.errors import RequestError
from rollout.inputs.limits import LARGEST_SIZE, LONGEST_CONTEXT, LONGEST_STOP_STRING, MOST_SAMPLES, MOST_STOP_STRINGS
from rollout.inputs.validation import integer, is_list, listed, number, scalar

# Beyond these, logits / temperature leaves float32's useful range; 0 is the way to ask for the likeliest token.
LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 1e-6, 1e30


@dataclass(frozen=True)
class SamplingParams:
    """How to sample for one prompt. Nothing here is ever filled in from a checkpoint's generation config.

    None stands for a field's default, except that `max_tokens=None` goes on to the end of the context.
    """

    n: int = 1
    max_tokens: int | Sequence[int] | None = 256  # in one turn; or one for each of the `n` samples
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps all
    min_p: float = 0.0
    min_tokens: int = 0  # nothing stops a turn until it has this many
    stop_token_ids: Sequence[int] = ()
    stop: str | Sequence[str] = ()
    suppress_token_ids: Sequence[int] | None = None  # by default a model's image and video placeholders
    ignore_eos: bool = False
    seed: int | None = None  # replaces the engine's seed and call count, and advances neither
    return_routing: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if getattr(self, field.name) is None and field.name != "max_tokens":
                object.__setattr__(self, field.name, field.default)
        n = integer("n", self.n, RequestError, 1, MOST_SAMPLES)
        clean: dict[str, Any] = {
            "n": n,
            "temperature": number("temperature", self.temperature, RequestError, 0, HIGHEST_TEMPERATURE),
            "top_p": number("top_p", self.top_p, RequestError, 0, 1),
            "top_k": max(integer("top_k", self.top_k, RequestError, -1), 0),
            "min_p": number("min_p", self.min_p, RequestError, 0, 1),
            "min_tokens": integer("min_tokens", self.min_tokens, RequestError),
            "stop_token_ids": _integers("stop_token_ids", self.stop_token_ids),
            "stop": _strings(self.stop),
        }
        if is_list(self.max_tokens):
            clean["max_tokens"] = _integers("max_tokens", self.max_tokens, 1)
            if len(clean["max_tokens"]) != n:
                raise RequestError(f"max_tokens has {len(clean['max_tokens'])} values, but n is {n}")
        elif self.max_tokens is not None:
            clean["max_tokens"] = integer("max_tokens", self.max_tokens, RequestError, 1)
        if self.suppress_token_ids is not None:
            clean["suppress_token_ids"] = _integers("suppress_token_ids", self.suppress_token_ids)
        if self.seed is not None:
            seed = integer("seed", self.seed, RequestError, -1)
            clean["seed"] = None if seed == -1 else seed  # as in vLLM
        for name in ("ignore_eos", "return_routing"):
            if not isinstance(flag := scalar(getattr(self, name)), bool):
                raise RequestError(f"{name} must be True or False, not {flag!r}")
            clean[name] = flag
        if 0 < clean["temperature"] < LOWEST_TEMPERATURE:
            raise RequestError(f"temperature must be 0 or at least {LOWEST_TEMPERATURE}, not {self.temperature}")
        if clean["top_p"] == 0:
            raise RequestError("top_p must be above 0; for greedy decoding use temperature=0")
        if clean["min_tokens"] > (least := np.min(clean.get("max_tokens", LONGEST_CONTEXT))):
            raise RequestError(f"min_tokens={self.min_tokens} is above max_tokens={least}")
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    def budget(self, sample_index: int) -> int:
        if self.max_tokens is None:
            return LONGEST_CONTEXT
        return self.max_tokens if isinstance(self.max_tokens, int) else self.max_tokens[sample_index]


def _integers(name: str, values: Any, lowest: int = 0) -> tuple[int, ...]:
    each = f"each of {name}"
    return tuple(
        integer(each, value, RequestError, lowest) for value in listed(name, values, RequestError, LARGEST_SIZE)
    )


def _strings(stop: Any) -> tuple[str, ...]:
    strings = tuple(listed("stop", stop, RequestError, MOST_STOP_STRINGS)) if is_list(stop) else (scalar(stop),)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= LONGEST_STOP_STRING:
            raise RequestError(f"stop takes strings of 1 to {LONGEST_STOP_STRING} characters, not {string!r:.80}")
    return strings


def stream_key(*parts: Any) -> int:
    """A sample's random numbers depend on this key and on their position, and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")
