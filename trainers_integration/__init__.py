"""Thin adapters between trainers and the engine's public API."""

from rollout_trainers.gap import logprob_gap

__all__ = ["logprob_gap"]
