"""Counters for one phase."""

import time
from collections import Counter
from dataclasses import asdict, dataclass, fields

from rollout_kernels.interface.batch import Vote

# By whether any of the ranks that share experts is decoding, and whether any is prefilling.
STEP_KINDS = {(True, False): "decode_only_steps", (True, True): "mixed_steps", (False, True): "prefill_only_steps"}


@dataclass
class Stats:
    samples: int = 0
    generated_tokens: int = 0
    prefill_tokens: int = 0  # computed, again after a preemption too
    remote_prefill_tokens: int = 0  # whose pages came from a prefill engine
    prefix_hit_tokens: int = 0  # prompt tokens that a sample found in the cache
    preemptions: int = 0
    peak_memory_bytes: int = 0
    update_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    sleep_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._steps: Counter[str] = Counter()
        self._clock = 0.0

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    def add_wait(self, seconds: float) -> None:
        """For a prefill engine."""
        self._clock += seconds
        self.prefill_seconds += seconds

    def count_tokens(self, prefill: int, decode: int, generated: int) -> None:
        """Of a step that has just ended. The time since the last is shared between its two kinds of token."""
        before, self._clock = self._clock, time.perf_counter()
        each = (self._clock - before) / max(prefill + decode, 1)
        self.prefill_tokens += prefill
        self.generated_tokens += generated
        self.prefill_seconds += each * prefill
        self.decode_seconds += each * decode

    def count_step(self, vote: Vote) -> None:
        self._steps[STEP_KINDS[vote.any_decoding, vote.any_prefilling]] += 1

    def steps(self) -> dict[str, int]:
        return {kind: self._steps[kind] for kind in STEP_KINDS.values()}

    def reset(self) -> None:
        self._steps.clear()
        for field in fields(self):
            setattr(self, field.name, field.default)

    def as_dict(self) -> dict[str, float]:
        seconds = self.prefill_seconds + self.decode_seconds
        return asdict(self) | {"tokens_per_second": self.generated_tokens / seconds if seconds else 0.0}
