"""Samples for PPO and GRPO, generated inside the trainer's own process."""

from rollout.engine import RolloutEngine
from rollout.errors import DeviceMemoryError, PeerError, RequestError, RolloutError, WeightsError
from rollout.results import Rollouts, Sample
from rollout.sampling import SamplingParams
from rollout.session import Session
from rollout.weights.transfer import receive_weights, send_weights

__all__ = [
    "DeviceMemoryError",
    "PeerError",
    "RequestError",
    "RolloutEngine",
    "RolloutError",
    "Rollouts",
    "Sample",
    "SamplingParams",
    "Session",
    "WeightsError",
    "receive_weights",
    "send_weights",
]
