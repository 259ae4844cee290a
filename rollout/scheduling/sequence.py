"""A sample in the making."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rollout.inputs.images import PromptImages
from rollout.inputs.stop_strings import StopStrings
from rollout.sampling import SamplingParams
from rollout_kernels.interface.layers import MoEConfig
from rollout_kernels.interface.sequence_table import Ints, pages_for

TOKEN = np.dtype([("id", "i4"), ("logprob", "f4"), ("sampling_logprob", "f4"), ("version", "i8")])
FAULTS = {
    "broken": "are not finite: the activations overflow the engine's dtype",
    "beyond_limit": "favour an id that the model's saved tokenizer lacks. If tokens were added, pass the trainer's "
    "tokenizer= to the engine. If those rows are only padding, pass vocab_limit=",
}  # what is wrong with a sequence's logits
_NO_TOKENS = np.empty(0, TOKEN)


def no_routes(moe: MoEConfig) -> np.ndarray:
    return np.empty((0, moe.layers, moe.top_k), np.int16)


class IdRules(NamedTuple):
    """Distinct ids, ordered so that both the banned and the stopping ones are one slice."""

    suppressed: tuple[int, ...]
    stopping: tuple[int, ...]


@dataclass(eq=False)
class SequenceGroup:
    """One prompt and what its samples have in common.

    The *prefix* is the prompt less its last token. Prefill caches it once; each sample then decodes from that last
    token, so prefill needs no logits and a sample can start at any time.
    """

    prompt_ids: Ints
    prompt_index: int
    tag: Any
    params: SamplingParams
    rules: IdRules
    stop_strings: StopStrings | None
    outbox: "deque[Sequence]"  # where its samples go when they end
    pages: list[int] = field(default_factory=list)  # the prefix's, while any of its samples is admitted
    admitted: int = 0
    resumed: bool = False  # the prompt was a sample
    counted: bool = False  # its random numbers depend on the engine's count of calls
    images: PromptImages | None = None

    @property
    def prefix(self) -> Ints:
        return self.prompt_ids[:-1]

    @cached_property
    def cache_keys(self) -> np.ndarray:
        """What the cache knows the prompt's tokens by: their ids, and an image's pixels."""
        return self.images.cache_keys(self.prompt_ids) if self.images else self.prompt_ids.astype(np.int64)

    @cached_property
    def cache_bytes(self) -> bytes:
        return self.cache_keys.tobytes()


@dataclass(eq=False)
class Sequence:
    group: SequenceGroup
    sample_index: int
    budget: int  # the most tokens that it may have, earlier turns included
    key: int
    routes: np.ndarray | None  # by position, as far as they are known, if they were asked for
    tokens: np.ndarray = field(default_factory=lambda: _NO_TOKENS)  # of TOKEN; up to date unless it is running
    turn_start: int = 0
    stop_reason: int | str | None = None
    finish_reason: str | None = None  # a sample's, or a key of FAULTS

    @property
    def root(self) -> int:
        """Of its prefixes. Pages computed without recording their routing cannot serve a sequence that wants it."""
        return -1 if self.routes is None else -2

    @property
    def own_root(self) -> tuple[int, bytes]:
        """Of its own pages. The same tokens lie in other slots if the prompt ends elsewhere among them."""
        return self.root, self.group.cache_bytes

    def token_ids_from(self, index: int) -> Ints:
        """Of its prompt and response together. The last is the next one to decode from."""
        prompt_ids = self.group.prompt_ids
        return np.concatenate([prompt_ids[index:], self.tokens["id"][max(index - len(prompt_ids), 0) :]])

    def own_cached_ids(self) -> Ints:
        """The tokens that belong in its own pages: all after the prefix but the next one to decode from."""
        return self.token_ids_from(len(self.group.prefix))[:-1]

    def own_pages_after(self, steps: int) -> int:
        return pages_for(min(len(self.tokens) + steps, self.budget))

    def parked_lengths(self) -> list[int]:
        """How many tokens it may have had when it last ran: all, or all but those that were appended since."""
        return [len(self.tokens), *(np.flatnonzero(self.tokens["version"] >= 0)[-1:] + 1).tolist()]
