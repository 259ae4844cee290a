"""How far the engine's logprobs are from the trainer's: the check that a run is on-policy."""

from typing import Any

import numpy as np

from rollout import RequestError
from rollout_kernels.frameworks import on_host


def logprob_gap(rollout_logprobs: Any, trainer_logprobs: Any, mask: Any = None) -> dict[str, float]:
    """Figures for a logger, over the tokens where `mask` is not 0. Takes NumPy, Paddle or PyTorch arrays."""
    rollout, trainer = (np.asarray(on_host(values), np.float64) for values in (rollout_logprobs, trainer_logprobs))
    sampled = np.ones(rollout.shape, bool) if mask is None else np.asarray(on_host(mask)) != 0
    if not rollout.shape == trainer.shape == sampled.shape:
        raise RequestError(f"the shapes differ: rollout {rollout.shape}, trainer {trainer.shape}, mask {sampled.shape}")
    if not sampled.any():
        raise RequestError("the mask selects no token")
    rollout, trainer = rollout[sampled], trainer[sampled]
    gap = trainer - rollout
    return {
        "logprob_gap_mean": float(np.abs(gap).mean()),
        "logprob_gap_max": float(np.abs(gap).max()),
        "probability_gap_mean": float(np.abs(np.exp(trainer) - np.exp(rollout)).mean()),
        "importance_ratio_mean": float(np.exp(gap).mean()),
        "kl": float((np.expm1(gap) - gap).mean()),  # of the engine's policy from the trainer's; never negative
    }
