"""Each backend's sampler, driven through the `Backend` protocol, against a float64 statement of `Sampling`."""

import numpy as np
import pytest
from tiny import FAMILIES

from rollout import RolloutEngine
from rollout_kernels.interface.batch import BROKEN, FINISHED, PREVIOUS_TOKEN, SAMPLING_BLOCK, Batch, Sampling, Spans
from rollout_kernels.interface.copies import Copy
from rollout_kernels.interface.layers import Rotary, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks

ROWS = 16


class Head:
    """A model with no layers, whose token i gives row i of the logits."""

    def __init__(self, options, logits, limit):
        self.logits, self.limit = logits.astype(np.float32), limit
        vocab = logits.shape[1]
        table, norm, head = Weight("table", (vocab, ROWS)), Weight("norm", (ROWS,)), Weight("head", (vocab, ROWS))
        sizes = {"layers": 1, "hidden_size": ROWS, "intermediate_size": 16, "heads": 1, "kv_heads": 1, "head_dim": 16}
        spec = ModelSpec(
            dtype="float32",
            **sizes,
            vocab_size=vocab,
            vocab_limit=limit,
            max_pages=1,
            norm_eps=1e-20,
            rotary=Rotary(np.ones(8, np.float32), 1.0, False),
            weights=[table, norm, head],
            forward=lambda ops: ops.decoding and ops.sample(ops.embed(table), norm, head),
        )
        self.backend = RolloutEngine(FAMILIES["llama"], **options)._placement.open(spec, None, Ranks())
        self.backend.acquire_weights()
        # The norm turns a one-hot row into 4 times that.
        values = [np.eye(vocab, ROWS, dtype=np.float32), np.ones(ROWS, np.float32), self.logits.T / 4]
        self.write(values, spec.weights)
        self.backend.acquire_workspace()
        self.backend.grow_cache(ROWS)
        self.norm = norm

    def write(self, values, weights):
        copies = [Copy(index, False, 0, w.shape[0], w, 0) for index, w in enumerate(weights)]
        assert not self.backend.write_weights(values, copies)

    def draw(self, token_ids=None, id_lists=(), seed=0, **settings):
        rng, rows = np.random.default_rng(seed), np.arange(ROWS, dtype=np.int32)
        floats = {
            "temperature": 1,
            "top_p": 1,
            "min_p": 0,
            "block_draw": rng.random(ROWS),
            "token_draw": rng.random(ROWS),
        }
        self.sampling = Sampling(
            *(
                np.broadcast_to(settings.get(name, floats.get(name, 0)), ROWS).astype("f4" if name in floats else "i4")
                for name in Sampling._fields
            )
        )
        self.id_lists, zero = np.array(id_lists, np.int32), rows * 0
        spans = Spans(rows, zero + 1, rows, zero, zero + 1, zero)
        token_ids = rows if token_ids is None else zero + token_ids
        shared = Spans(*[rows[:0]] * 6)
        batch = Batch(
            token_ids, zero, rows, rows * 16, spans, shared, rows[:, None], rows, self.id_lists, self.sampling
        )
        return self.backend.run(batch)()

    def check(self, **settings):
        drawn = self.draw(**settings)
        for row in range(ROWS):
            asked = Sampling(*(field[row] for field in self.sampling))
            logprobs, kept = distributions(self.logits[row], asked, self.id_lists, self.limit)
            token = drawn.token_ids[row]
            assert kept[token] > 0
            assert drawn.logprobs[row] == pytest.approx(logprobs[token], abs=2e-5, rel=1e-5)
            assert drawn.sampling_logprobs[row] == pytest.approx(np.log(kept[token]), abs=5e-5, rel=1e-5)
            start = token // SAMPLING_BLOCK * SAMPLING_BLOCK
            block = kept[start : start + SAMPLING_BLOCK].sum()
            assert -1e-4 <= asked.block_draw - kept[:start].sum() <= block + 1e-4
            assert -1e-4 <= asked.token_draw - kept[start:token].sum() / block <= kept[token] / block + 2e-3
        return drawn


def distributions(logits, asked, id_lists, limit):
    scores = logits.astype(np.float64) / (asked.temperature or 1)
    logprobs = scores - np.logaddexp.reduce(scores)
    scores[limit:] = scores[id_lists[asked.ban_start : asked.ban_end]] = -np.inf
    scores -= scores.max()
    mass = np.exp(scores)
    if asked.temperature == 0:
        return logprobs, (np.arange(len(mass)) == mass.argmax()).astype(float)
    if asked.top_k:
        mass[scores < np.sort(scores)[-min(asked.top_k, len(mass))]] = 0
    if asked.top_p < 1:
        falling = np.argsort(-scores)
        mass[scores < scores[falling[np.searchsorted(mass[falling].cumsum(), asked.top_p * mass.sum())]]] = 0
    mass[mass < asked.min_p] = 0
    return logprobs, mass / mass.sum()


def spread_logits(vocab):
    """From flat to peaked, around offsets of both signs."""
    rng = np.random.default_rng(1)
    return rng.normal(size=(ROWS, vocab)) * np.geomspace(0.3, 12, ROWS)[:, None] + rng.normal(0, 8, (ROWS, 1))


MIXED = {
    "temperature": np.resize([1, 0.6, 1.3, 0, 0.05], ROWS),
    "top_p": np.resize([0.95, 1, 0.5, 0.999, 1e-4, 0.8, 1], ROWS),
    "top_k": np.resize([0, 0, 0, 50, 1, 1500, 0, 10**9], ROWS),
    "min_p": np.resize([0, 0, 0.05], ROWS),
}


def test_filters_and_bans_follow_the_definition(anywhere):
    logits = spread_logits(3000)
    head = Head(anywhere, logits, limit=2900)
    head.check()
    likeliest = np.unique(np.argsort(logits[:, :2900])[:, -90:])
    head.check(**MIXED, id_lists=likeliest, ban_start=3, ban_end=np.resize([3, len(likeliest), 40], ROWS))


def test_a_large_vocabulary_follows_the_definition(native):
    head = Head(native, spread_logits(151936), limit=151669)
    for seed in range(3):
        head.check(seed=seed, top_p=0.95)
        head.check(seed=seed, **{name: np.roll(values, seed) for name, values in MIXED.items()})


@pytest.mark.parametrize("step", [1e-6, 1])
def test_more_candidates_than_a_tile_holds_follow_the_definition(anywhere, step):
    logits = np.round(spread_logits(40000) / 8 / step) * step
    Head(anywhere, logits, limit=40000).check(top_p=np.resize([0.9, 0.3, 1], ROWS), top_k=np.resize([0, 30000], ROWS))


def test_ties_stay_and_extreme_draws_take_a_kept_token(anywhere):
    head = Head(anywhere, np.round(spread_logits(2100) / 4) * 4, limit=2100)
    extreme = np.resize([0, 1 - 2**-24], ROWS)
    head.check(**MIXED, block_draw=extreme, token_draw=extreme)


def test_filters_keep_the_likeliest_at_any_temperature(anywhere):
    """At the hottest all masses are equal in float32, and only the logits still rank the tokens."""
    temperature = np.resize([1e3, 1e9, 1e30, 1e-6], ROWS)
    filters = {"top_k": np.repeat([5, 0, 5, 700], 4), "top_p": np.repeat([1, 0.0101, 0.5, 1], 4)}
    Head(anywhere, spread_logits(1100), limit=1100).check(temperature=temperature, **filters)


def test_a_certain_token_has_logprob_zero(anywhere):
    drawn = Head(anywhere, np.eye(ROWS, 40) * 200, limit=40).check(top_p=np.resize([1, 0.9], ROWS))
    assert drawn.token_ids.tolist() == list(range(ROWS))
    assert not drawn.logprobs.any()
    assert not drawn.sampling_logprobs.any()


def test_a_seat_stays_finished_after_a_stop_id(anywhere):
    head = Head(anywhere, np.roll(np.eye(ROWS), 1, axis=1) * 200, limit=ROWS)  # token i leads to i + 1
    stops = {"id_lists": [9, 2, 5], "stop_start": 1, "stop_end": 3}
    assert head.draw(**stops).token_ids[:6].tolist() == [1, 2, 3, 4, 5, 6]
    assert head.draw(PREVIOUS_TOKEN, **stops).token_ids[:9].tolist() == [2, FINISHED, 4, 5, FINISHED, 7, 8, 9, 10]
    assert head.draw(PREVIOUS_TOKEN, **stops).token_ids[:5].tolist() == [FINISHED, FINISHED, 5, FINISHED, FINISHED]


def test_logits_that_overflow_are_reported(anywhere):
    logits = np.zeros((ROWS, 40))
    logits[3, 7] = logits[5, 39] = 1e38  # the second is in a padding row
    head = Head(anywhere, logits, limit=30)
    head.write([np.full(ROWS, 100, np.float32)], [head.norm])
    assert np.flatnonzero(head.draw(top_p=0.9).token_ids == BROKEN).tolist() == [3, 5]
