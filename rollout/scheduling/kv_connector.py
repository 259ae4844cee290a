"""How a scheduler's KV cache is filled by another engine, or sent to one."""

from collections.abc import Iterable

from rollout.scheduling.output_processor import OutputProcessor
from rollout.scheduling.request_slots import RequestSlots
from rollout_kernels.interface.batch import Batch


class KVConnector:
    """This one moves nothing. `disaggregation/` has the consumer and the producer."""

    failures: tuple[type[Exception], ...] = ()  # that it raises when the other engine fails

    @property
    def waiting(self) -> set[int]:
        """The request slots that it holds back."""
        return set()

    def reset(self, slots: RequestSlots, outputs: OutputProcessor) -> None:
        """The cache starts empty, with these. Afterwards nothing from before is written to it."""
        self._slots, self._outputs = slots, outputs

    def load(self, admitted: Iterable[int], decoding: bool) -> Iterable[int]:
        """Once a step, with the request slots that it admits. Returns those that can start, with all that they still
        lack left to prefill here. Unless others are `decoding`, it waits for some."""
        return admitted

    def finish_next(self) -> list[int]:
        """Wait for the oldest of those that it holds back."""
        return []

    def save(self, batch: Batch) -> None:
        """Before that step runs."""
