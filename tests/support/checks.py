"""Shared assertions."""

import multiprocessing

import numpy as np
from tiny import reference_logprobs

from rollout import SamplingParams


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


def in_a_fork(action):
    process = multiprocessing.get_context("fork").Process(target=action)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0


def assert_serves(engine, model):
    params = SamplingParams(n=2, max_tokens=4, ignore_eos=True)
    assert_on_policy(model, engine.generate([[5, 17, 3, 40, 22, 9, 31]], params), 1e-4)
