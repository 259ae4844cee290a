"""The errors that the engine raises."""

from typing import Any


class RolloutError(Exception):
    """The base of all of them. Raised itself for a model or an option that the engine cannot run."""

    samples: Any = None  # the call's `Rollouts`, if `generate` had queued them: finished or not


class WeightsError(RolloutError):
    """A source of weights is wrong, or the engine has no weights."""


class RequestError(RolloutError):
    """A prompt or a sampling parameter is wrong."""


class DeviceMemoryError(RolloutError):
    """The device, or `max_memory`, has too little room."""


class PeerError(RolloutError):
    """Another process failed or did not answer in time."""
