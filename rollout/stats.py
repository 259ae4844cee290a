"""Counters for one phase."""

from dataclasses import asdict, dataclass, fields


@dataclass
class Stats:
    samples: int = 0
    generated_tokens: int = 0
    prefill_tokens: int = 0  # computed, again after a preemption too
    prefix_hit_tokens: int = 0  # prompt tokens that a sample found in the cache
    preemptions: int = 0
    peak_memory_bytes: int = 0
    update_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    sleep_seconds: float = 0.0

    def reset(self) -> None:
        for field in fields(self):
            setattr(self, field.name, field.default)

    def as_dict(self) -> dict[str, float]:
        seconds = self.prefill_seconds + self.decode_seconds
        return asdict(self) | {"tokens_per_second": self.generated_tokens / seconds if seconds else 0.0}
