"""Shared assertions."""

import numpy as np
from tiny import reference_logprobs


def random_prompts(lengths, vocab_size=100, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, vocab_size, length).tolist() for length in lengths]


def signed_errors(model, samples):
    """`model` may be a dict by version."""
    errors = []
    for sample in samples:
        for version in np.unique(sample.versions[sample.response_mask == 1]):
            policy = model[version] if isinstance(model, dict) else model
            rows = reference_logprobs(policy, sample.prompt_ids, sample.token_ids, sample.params.temperature or 1.0)
            errors.append((sample.logprobs - rows[np.arange(len(rows)), sample.token_ids])[sample.versions == version])
    return np.concatenate(errors)


def logprob_errors(model, samples):
    return np.abs(signed_errors(model, samples))


def assert_on_policy(model, samples, tolerance=1e-3):
    assert logprob_errors(model, samples).max() < tolerance


def tokens(samples):
    return [sample.token_ids for sample in samples]
