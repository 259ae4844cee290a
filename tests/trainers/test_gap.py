import numpy as np
import pytest
import torch

from rollout import RequestError
from rollout_trainers import logprob_gap


def test_the_gap_is_taken_over_sampled_tokens_only():
    rollout = np.log([[0.5, 0.25, 1.0]])
    trainer = torch.tensor([[0.25, 0.25, float("nan")]], requires_grad=True).log()
    assert logprob_gap(rollout, trainer, torch.tensor([[True, True, False]])) == pytest.approx(
        {
            "logprob_gap_mean": np.log(2) / 2,
            "logprob_gap_max": np.log(2),
            "probability_gap_mean": 0.125,
            "importance_ratio_mean": 0.75,
            "kl": (np.log(2) - 0.5) / 2,
        }
    )


def test_bfloat16_logprobs_are_read_as_numbers():
    paddle = pytest.importorskip("paddle")
    for trainer in (torch.tensor([-1.5]).bfloat16(), paddle.to_tensor([-1.5]).astype("bfloat16")):
        assert logprob_gap([-1.0], trainer)["logprob_gap_max"] == 0.5


def test_arrays_that_do_not_line_up_are_refused():
    with pytest.raises(RequestError, match="shapes differ"):
        logprob_gap(np.zeros((2, 3)), np.zeros((2, 3, 1)))
