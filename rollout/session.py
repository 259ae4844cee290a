"""Submit prompts at any time, and take samples as they finish."""

from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rollout.errors import RequestError, RolloutError
from rollout.guard import Guard, guarded
from rollout.inputs.limits import MOST_SAMPLES
from rollout.inputs.requests import Requests
from rollout.inputs.tags import TagIndex
from rollout.inputs.turns import to_sample
from rollout.inputs.validation import listed
from rollout.parallel.coordinator import LEAVE, Coordinator
from rollout.results import Rollouts, Sample
from rollout.sampling import SamplingParams
from rollout.scheduling.scheduler import Scheduler
from rollout.scheduling.sequence import FAULTS, Sequence


class Session:
    """Made by `RolloutEngine.session`. Work advances only while it is iterated or polled."""

    def __init__(
        self,
        requests: Requests,
        scheduler: Scheduler,
        coordinator: Coordinator,
        guard: Guard,
        advance: Callable[[], None],
        idle: Callable[[], None],
    ) -> None:
        self._requests = requests
        self._scheduler = scheduler
        self._coordinator = coordinator
        self._guard = guard
        self._advance = advance
        self._idle = idle
        self._pending: dict[Sequence, None] = {}  # in order of arrival
        self._ended: deque[Sequence] = deque()  # those that are no longer pending are skipped
        self._tags = TagIndex()
        self._counted = 0, 0  # the engine's count of calls, before and after the last `submit`
        self._open = True

    @property
    def pending(self) -> int:
        """Samples submitted and not yet delivered."""
        return len(self._pending)

    @guarded("submit")
    def submit(
        self,
        prompts: Any,
        params: SamplingParams | abc.Sequence[SamplingParams] | None = None,
        *,
        attention_mask: Any = None,
        tags: abc.Sequence[Any] | None = None,
    ) -> None:
        """Queue prompts; takes `RolloutEngine.generate`'s arguments. If one is wrong, none is queued."""
        if not self._open:
            raise RolloutError("the session has ended")
        sequences = self._coordinator.same_sequences(
            lambda: self._requests.sequences(prompts, params, attention_mask, tags, self._ended)
        )
        before = self._requests.calls
        self._requests.count_call(sequences)
        self._counted = before, self._requests.calls
        if any(sequence.group.resumed and not sequence.finish_reason for sequence in sequences):
            self._scheduler.taking_turns.add(self)
        self._tags.add(sequences)
        self._scheduler.add(sequences)
        self._pending.update(dict.fromkeys(sequences))

    @guarded("poll")
    def poll(self) -> list[Sample]:
        """Advance one step and return the samples that have finished, often none."""
        if len(self._pending) > len(self._finished()):
            self._advance()
        elif self._open:
            self._idle()
        return self._deliver(self._sound(self._finished()))

    def __iter__(self) -> Iterator[Sample]:
        """Samples as they finish, until none is pending."""
        while self._pending:
            yield from self._next()

    @guarded("abort")
    def abort(self, tags: Iterable[Any] | None = None) -> Rollouts:
        """Return the pending samples with these tags, or all of them, finished or not. The session stays open."""
        chosen = self._pending if tags is None else self._tags.find(listed("tags", tags, RequestError, MOST_SAMPLES))
        sequences = [sequence for sequence in chosen if sequence in self._pending]
        with self._coordinator.all_or_none():
            self._scheduler.abort(set(sequences))
        sequences.sort(key=lambda sequence: (sequence.group.prompt_index, sequence.sample_index))
        return Rollouts(self._deliver(sequences))

    def __enter__(self) -> "Session":
        return self

    @guarded("session")
    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        sequences, self._pending, self._open = set(self._pending), {}, False
        self._tags = TagIndex()
        self._scheduler.taking_turns.discard(self)
        with self._coordinator.unwinding(LEAVE, None if isinstance(error, GeneratorExit) else error):
            if sequences:
                self._scheduler.drop(sequences)
        self._ended.clear()

    def __del__(self) -> None:
        if self._pending:
            self._scheduler.abandoned.append(self._pending)

    def _uncount(self) -> None:
        """Give the last `submit`'s random numbers back, unless later ones have been used."""
        with self._guard.lock:
            if self._requests.calls == self._counted[1]:
                self._requests.calls = self._counted[0]

    @guarded("next")
    def _next(self) -> list[Sample]:
        self._skip_delivered()
        if self._ended:
            return self._deliver(self._sound([self._ended[0]]))
        if self._pending:
            self._advance()
        return []

    def _finished(self) -> list[Sequence]:
        self._skip_delivered()
        return [sequence for sequence in dict.fromkeys(self._ended) if sequence in self._pending]

    def _skip_delivered(self) -> None:
        while self._ended and self._ended[0] not in self._pending:
            self._ended.popleft()

    def _deliver(self, sequences: list[Sequence]) -> list[Sample]:
        samples = [to_sample(sequence, self._requests.tokenizer) for sequence in sequences]
        for sequence in sequences:  # last, so that Ctrl-C in the slow part loses none
            self._remove(sequence)
        return samples

    def _remove(self, sequence: Sequence) -> None:
        del self._pending[sequence]
        self._tags.discard(sequence)

    def _sound(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            if sequence.finish_reason in FAULTS:
                self._remove(sequence)
                raise RolloutError(
                    f"the logits for token {len(sequence.tokens)} of prompt {sequence.group.prompt_index}, sample "
                    f"{sequence.sample_index} {FAULTS[sequence.finish_reason]}"
                )
        return sequences
