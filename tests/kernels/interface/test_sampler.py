"""Each backend's sampler, driven through the `Backend` protocol, against a float64 statement of its definition."""

import numpy as np
import pytest
from bare_backend import batch_of, open_backend, write_weights

from rollout_kernels.interface.batch import PREVIOUS_TOKEN
from rollout_kernels.interface.layers import AttentionSpec, LayerSpec, Rotary, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import (
    BROKEN,
    FINISHED,
    GOLDEN_GAMMA,
    MIXERS,
    SAMPLING_BLOCK,
    SEQUENCE,
    noise,
)

ROWS = 16


class Head:
    """A model with no layers, whose token i gives row i of the logits."""

    def __init__(self, options, logits, limit, rows=ROWS):
        self.logits, self.limit = logits.astype(np.float32), limit
        vocab = logits.shape[1]
        table, norm, head = Weight("table", (vocab, ROWS)), Weight("norm", (ROWS,)), Weight("head", (vocab, ROWS))
        layer = LayerSpec(0, AttentionSpec(1, 1, 16), Rotary(np.ones(8, np.float32), 1.0, False), 1e-20)
        spec = ModelSpec(
            dtype="float32",
            layers=[layer],
            hidden_size=ROWS,
            intermediate_size=16,
            vocab_size=vocab,
            vocab_limit=limit,
            max_pages=1,
            norm_eps=1e-20,
            weights=[table, norm, head],
            forward=lambda ops: ops.keep_outputs(ops.embed(table), norm),
            head=head,
        )
        # The norm turns a one-hot row into 4 times that.
        self.backend = open_backend(options, spec, [np.eye(vocab, ROWS), np.ones(ROWS), self.logits.T / 4], rows)
        self.norm, self.rows = norm, rows

    def draw(self, token_ids=None, id_lists=(), seed=0, **settings):
        """With `token_ids`, the sequences of the last draw go on."""
        slots = np.arange(self.rows, dtype=np.int32)
        if token_ids is None:
            self.sequences, self.id_lists = np.zeros(self.rows, SEQUENCE), np.array(id_lists, np.int32)
            keys = np.random.default_rng(seed).integers(2**64, size=self.rows, dtype=np.uint64)
            for name, values in ({"temperature": 1, "top_p": 1, "key": keys} | settings).items():
                self.sequences[name] = values
            self.sequences["stop_end"] = np.maximum(self.sequences["stop_end"], self.sequences["stop_start"])
        rows = [(slot, 1, length, True) for slot, length in zip(slots, self.sequences["length"], strict=True)]
        new, token_ids = (slots, slots % ROWS) if token_ids is None else ([], slots * 0 + token_ids)
        drawn = self.backend.run(batch_of(token_ids, rows, self.sequences, new, slots[:, None], self.id_lists))()
        self.sequences["length"] += 1
        return drawn

    def check(self, **settings):
        drawn = self.draw(**settings)
        for row, token in enumerate(drawn.token_ids):
            sequence = self.sequences[row : row + 1]
            logprobs, kept = distributions(self.logits[row], sequence[0], self.id_lists, self.limit)
            assert kept[token] > 0
            assert drawn.logprobs[row] == pytest.approx(logprobs[token], abs=2e-5, rel=1e-5)
            assert drawn.sampling_logprobs[row] == pytest.approx(np.log(kept[token]), abs=5e-5, rel=1e-5)
            blocks = np.pad(kept, (0, -len(kept) % SAMPLING_BLOCK)).reshape(-1, SAMPLING_BLOCK)
            block, place = divmod(token, SAMPLING_BLOCK)
            races = blocks.sum(1) / noise(sequence, -1 - np.arange(len(blocks)))[0]
            assert races[block] > 0.999 * races.max()
            races = blocks[block] / noise(sequence, token - place + np.arange(SAMPLING_BLOCK))[0]
            assert races[place] > 0.999 * races.max()
        return drawn


def distributions(logits, asked, id_lists, limit):
    scores = logits.astype(np.float64) / (asked["temperature"] or 1)
    logprobs = scores - np.logaddexp.reduce(scores)
    scores[limit:] = scores[id_lists[asked["ban_start"] : asked["stop_start"]]] = -np.inf
    scores -= scores.max()
    mass = np.exp(scores)
    if asked["temperature"] == 0:
        return logprobs, (np.arange(len(mass)) == mass.argmax()).astype(float)
    if asked["top_k"]:
        mass[scores < np.sort(scores)[-min(asked["top_k"], len(mass))]] = 0
    if asked["top_p"] < 1:
        falling = np.argsort(-scores)
        mass[scores < scores[falling[np.searchsorted(mass[falling].cumsum(), asked["top_p"] * mass.sum())]]] = 0
    mass[mass < asked["min_p"]] = 0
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
    head.check(**MIXED, id_lists=likeliest, ban_start=3, stop_start=np.resize([3, len(likeliest), 40], ROWS))


def test_a_large_vocabulary_follows_the_definition(native):
    head = Head(native, spread_logits(151936), limit=151669)
    for seed in range(3):
        head.check(seed=seed, top_p=0.95)
        head.check(seed=seed, **{name: np.roll(values, seed) for name, values in MIXED.items()})


@pytest.mark.parametrize("step", [1e-6, 1])
def test_more_candidates_than_a_tile_holds_follow_the_definition(anywhere, step):
    logits = np.round(spread_logits(40000) / 8 / step) * step
    Head(anywhere, logits, limit=40000).check(top_p=np.resize([0.9, 0.3, 1], ROWS), top_k=np.resize([0, 30000], ROWS))


def test_ties_stay(anywhere):
    Head(anywhere, np.round(spread_logits(2100) / 4) * 4, limit=2100).check(**MIXED)


def key_with_noise(token, bits):
    """Inverts the generator: the key with which that token's noise, at length 1, comes from these 64 bits."""
    for counter in (token, 1):
        for shift, mixer in zip((31, 27, 30), (*MIXERS[::-1], 1), strict=True):
            bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(mixer, -1, 2**64) % 2**64
        bits = (bits - counter * GOLDEN_GAMMA) % 2**64
    return bits


def test_the_rarest_tokens_are_drawn_when_their_noise_is_as_rare(anywhere):
    """With uniforms of 24 or even 32 bits, a token of probability 2^-40 would never be drawn."""
    logits = np.full((ROWS, 40), -1e4)
    logits[:, 0], logits[:, 7] = 0, -40 * np.log(2)
    exponents = np.resize([8, 12, 34, 44], ROWS).tolist()  # the noise is 2 ** (exponent - 64)
    keys = [key_with_noise(7, 2**exponent + row) for row, exponent in enumerate(exponents)]
    assert Head(anywhere, logits, limit=40).check(key=keys).token_ids.tolist() == [7, 7, 0, 0] * 4
    logits[:, 0] = -1e4  # the only one, with the highest noise
    assert (Head(anywhere, logits, limit=40).check(key=key_with_noise(7, 2**64 - 1)).token_ids == 7).all()


def test_draws_follow_the_distribution_down_to_its_rare_tokens(native):
    """Classes of tokens, spread over the blocks, with a thousandfold range of probability."""
    classes, rows, rounds = np.arange(3000) % 250, 512, 200
    logits = -0.028 * classes
    head, counts = Head(native, np.tile(logits, (ROWS, 1)), limit=3000, rows=rows), np.zeros(3000)
    for seed in range(rounds // 10):
        for turn in range(10):  # other keys, and other positions under one key
            counts += np.bincount(head.draw(0 if turn else None, seed=seed).token_ids, minlength=3000)
    expected = np.exp(logits) / np.exp(logits).sum() * counts.sum()
    for bins in (classes // 10, np.arange(3000) // 125):
        found, due = np.bincount(bins, counts), np.bincount(bins, expected)
        assert due.min() > 20 and ((found - due) ** 2 / due).sum() < 52  # chi-squared with 24 degrees, at 0.1%


def test_nearly_equal_distributions_mostly_draw_the_same_token(native):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(ROWS, 3000))
    first, second = (Head(native, logits + shift * rng.normal(size=logits.shape), 3000, 512) for shift in (0, 0.05))
    assert (first.draw().token_ids == second.draw().token_ids).mean() > 0.9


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


def test_a_sequence_stays_finished_after_a_stop_id(anywhere):
    head = Head(anywhere, np.roll(np.eye(ROWS), 1, axis=1) * 200, limit=ROWS)  # token i leads to i + 1
    stops = {"id_lists": [9, 2, 5], "ban_start": 1, "stop_start": 1, "stop_end": 3}
    assert head.draw(**stops).token_ids[:6].tolist() == [1, 2, 3, 4, 5, 6]
    assert head.draw(PREVIOUS_TOKEN).token_ids[:9].tolist() == [2, FINISHED, 4, 5, FINISHED, 7, 8, 9, 10]
    assert head.draw(PREVIOUS_TOKEN).token_ids[:5].tolist() == [FINISHED, FINISHED, 5, FINISHED, FINISHED]


def test_logits_that_overflow_are_reported(anywhere):
    logits = np.zeros((ROWS, 40))
    logits[3, 7] = logits[5, 39] = 1e38  # the second is in a padding row
    head = Head(anywhere, logits, limit=30)
    write_weights(head.backend, [np.full(ROWS, 100)], [head.norm])
    assert np.flatnonzero(head.draw(top_p=0.9).token_ids == BROKEN).tolist() == [3, 5]
