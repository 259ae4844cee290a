"""Submit prompts at any time, and take samples as they finish."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rollout.checks import listed
from rollout.errors import RequestError, RolloutError
from rollout.guard import Guard, guarded
from rollout.limits import MOST_SAMPLES
from rollout.parallel.solo import LEAVE, Solo
from rollout.requests import Requests
from rollout.results import Rollouts, Sample
from rollout.sampling import SamplingParams
from rollout.scheduling.jobs import FAULTS, Job
from rollout.scheduling.scheduler import Scheduler
from rollout.tags import TagIndex
from rollout.turns import to_sample


class Session:
    """Made by `RolloutEngine.session`. Work advances only while it is iterated or polled."""

    def __init__(
        self,
        requests: Requests,
        scheduler: Scheduler,
        team: Solo,
        guard: Guard,
        advance: Callable[[], None],
        idle: Callable[[], None],
    ) -> None:
        self._requests = requests
        self._scheduler = scheduler
        self._team = team
        self._guard = guard
        self._advance = advance
        self._idle = idle
        self._pending: dict[Job, None] = {}  # in order of arrival
        self._ended: deque[Job] = deque()  # those that are no longer pending are skipped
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
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        attention_mask: Any = None,
        tags: Sequence[Any] | None = None,
    ) -> None:
        """Queue prompts; takes `RolloutEngine.generate`'s arguments. If one is wrong, none is queued."""
        if not self._open:
            raise RolloutError("the session has ended")
        jobs = self._team.same_jobs(lambda: self._requests.jobs(prompts, params, attention_mask, tags, self._ended))
        before = self._requests.calls
        self._requests.count_call(jobs)
        self._counted = before, self._requests.calls
        if any(job.group.resumed and not job.finish_reason for job in jobs):
            self._scheduler.taking_turns.add(self)
        self._tags.add(jobs)
        self._scheduler.add(jobs)
        self._pending.update(dict.fromkeys(jobs))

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
        jobs = [job for job in chosen if job in self._pending]
        with self._team.all_or_none():
            self._scheduler.abort(set(jobs))
        jobs.sort(key=lambda job: (job.group.prompt_index, job.sample_index))
        return Rollouts(self._deliver(jobs))

    def __enter__(self) -> "Session":
        return self

    @guarded("session")
    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        jobs, self._pending, self._open = set(self._pending), {}, False
        self._tags = TagIndex()
        self._scheduler.taking_turns.discard(self)
        with self._team.unwinding(LEAVE, None if isinstance(error, GeneratorExit) else error):
            if jobs:
                self._scheduler.drop(jobs)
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

    def _finished(self) -> list[Job]:
        self._skip_delivered()
        return [job for job in dict.fromkeys(self._ended) if job in self._pending]

    def _skip_delivered(self) -> None:
        while self._ended and self._ended[0] not in self._pending:
            self._ended.popleft()

    def _deliver(self, jobs: list[Job]) -> list[Sample]:
        samples = [to_sample(job, self._requests.tokenizer) for job in jobs]
        for job in jobs:  # last, so that Ctrl-C in the slow part loses none
            self._remove(job)
        return samples

    def _remove(self, job: Job) -> None:
        del self._pending[job]
        self._tags.discard(job)

    def _sound(self, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            if job.finish_reason in FAULTS:
                self._remove(job)
                raise RolloutError(
                    f"the logits for token {len(job.tokens)} of prompt {job.group.prompt_index}, sample "
                    f"{job.sample_index} {FAULTS[job.finish_reason]}"
                )
        return jobs
