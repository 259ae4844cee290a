"""Submit prompts at any time, and take samples as they finish."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rollout.errors import RequestError, RolloutError
from rollout.parallel.solo import LEAVE, Solo
from rollout.requests import Requests
from rollout.results import Rollouts, Sample
from rollout.sampling import SamplingParams
from rollout.scheduling.jobs import Job
from rollout.scheduling.scheduler import Scheduler
from rollout.turns import to_sample


class Session:
    """Made by `RolloutEngine.session`. Work advances only while it is iterated or polled."""

    def __init__(
        self,
        requests: Requests,
        scheduler: Scheduler,
        team: Solo,
        advance: Callable[[], None],
        idle: Callable[[], None],
    ) -> None:
        self._requests = requests
        self._scheduler = scheduler
        self._team = team
        self._advance = advance
        self._idle = idle
        self._ended: deque[Job] = deque()
        self._pending = 0
        self._open = True

    @property
    def pending(self) -> int:
        """Samples submitted and not yet delivered."""
        return self._pending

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
        self._requests.count_call(jobs)
        self._scheduler.add([job for job in jobs if not job.finish_reason])
        self._ended.extend(job for job in jobs if job.finish_reason)
        self._pending += len(jobs)

    def poll(self) -> list[Sample]:
        """Advance one step and return the samples that have finished, often none."""
        if self._pending > len(self._ended):
            self._advance()
        elif self._open:
            self._idle()
        self._raise_if_broken()
        return [self._deliver(self._ended.popleft()) for _ in range(len(self._ended))]

    def __iter__(self) -> Iterator[Sample]:
        """Samples as they finish, until none is pending."""
        while self._pending:
            if not self._ended:
                self._advance()
            elif self._ended[0].finish_reason == "broken":
                self._raise_if_broken()
            else:
                yield self._deliver(self._ended.popleft())

    def abort(self, tags: Iterable[Any] | None = None) -> Rollouts:
        """Return the pending samples with these tags, or all of them, finished or not. The session stays open."""
        if isinstance(tags, str) or not isinstance(tags, Iterable | None):
            raise RequestError(f"tags must be a list of tags, not {tags!r}")
        chosen = None if tags is None else list(tags)
        with self._team.all_or_none():
            jobs = self._withdraw(lambda job: chosen is None or job.group.tag in chosen)
        jobs.sort(key=lambda job: (job.group.prompt_index, job.sample_index))
        return Rollouts(self._deliver(job) for job in jobs)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._open = False
        with self._team.unwinding(LEAVE, None if isinstance(error, GeneratorExit) else error):
            if self._pending:
                self._pending = 0
                self._withdraw(lambda _: True)

    def _withdraw(self, wanted: Callable[[Job], bool]) -> list[Job]:
        jobs = self._scheduler.withdraw(lambda job: job.group.outbox is self._ended and wanted(job))
        ended = list(self._ended)
        self._ended.clear()
        for job in ended:
            (jobs if wanted(job) else self._ended).append(job)
        return jobs

    def _deliver(self, job: Job) -> Sample:
        self._pending -= 1
        if job.finish_reason == "broken":  # only `abort` gets here: the tokens before the fault are sound
            job.finish_reason = None
        return to_sample(job, self._requests.tokenizer)

    def _raise_if_broken(self) -> None:
        for job in self._ended:
            if job.finish_reason == "broken":
                self._ended.remove(job)
                self._pending -= 1
                raise RolloutError(
                    f"the logits for token {len(job.tokens)} of prompt {job.group.prompt_index}, sample "
                    f"{job.sample_index} are not finite: the activations overflow the engine's dtype"
                )
