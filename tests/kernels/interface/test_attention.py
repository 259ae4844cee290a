"""Each backend's attention, driven through the `Backend` protocol, against a plain softmax in float64."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from bare_backend import batch_of, open_backend

from rollout_kernels.frameworks.views import numpy_dtype
from rollout_kernels.interface.layers import AttentionSpec, LayerSpec, Linear, MLAConfig, MLAWeights, Rotary, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import SEQUENCE, pages_for

VOCAB, PAGES, MAX_PAGES = 997, 640, 160
GQA = {"heads": 6, "kv_heads": 2, "head_dim": 24}
MLA = {"heads": 5, "kv_heads": 1, "head_dim": 6, "mla": MLAConfig(20, 0, 10, 14, 1e-20)}
HOPPER_MLA = {"heads": 16, "kv_heads": 1, "head_dim": 64, "mla": MLAConfig(512, 0, 32, 32, 1e-20)}


@dataclass
class Sequence:
    slot: int
    pages: list
    token_ids: list
    cached: int


def unit(values):
    return values / np.sqrt((values**2).mean(-1, keepdims=True))


class Layer:
    """Its projection is the identity and nothing rotates, so a token's embedding is its queries, keys and values."""

    def __init__(self, options, dtype, **sizes):
        self.rng, self.mla = np.random.default_rng(0), sizes.get("mla")
        heads, dim = sizes["heads"], sizes["head_dim"]
        width = (heads + 2 * sizes["kv_heads"]) * dim
        if self.mla:
            width = heads * (self.mla.key_dim + dim) + self.mla.rank + dim
        values = {"table": unit(self.rng.normal(size=(VOCAB, width))), "norm": np.ones(width), "qkv": np.eye(width)}
        if self.mla:
            rank, rows = self.mla.rank, heads * (self.mla.key_dim + self.mla.value_dim)
            values |= {"latent_norm": np.ones(rank), "up": self.rng.normal(size=(rows, rank)) * rank**-0.5}
        self.values, self.weights = values, {name: Weight(name, array.shape) for name, array in values.items()}
        self.layer = LayerSpec(0, AttentionSpec(**sizes), Rotary(np.zeros(dim // 2, np.float32), 1.0, False), 1e-20)
        self.spec = ModelSpec(
            dtype=dtype,
            layers=[self.layer],
            hidden_size=width,
            intermediate_size=width,
            vocab_size=VOCAB,
            vocab_limit=VOCAB,
            max_pages=MAX_PAGES,
            norm_eps=1e-20,
            weights=list(self.weights.values()),
            forward=self.forward,
            head=self.weights["table"],
        )
        self.backend = open_backend(options, self.spec, values.values(), PAGES)
        self.free_pages, self.sequences = self.rng.permutation(PAGES).tolist(), []
        self.records, self.new_slots = np.zeros(64, SEQUENCE), []
        self.page_table = np.zeros((64, MAX_PAGES), np.int32)

    def forward(self, ops):
        table, norm, qkv, *mla = self.weights.values()
        hidden = ops.embed(table)
        if mla:
            queries = ops.project_mla(hidden, norm, MLAWeights(qkv, None, *mla), self.layer)
        else:
            queries = ops.project_qkv(hidden, norm, Linear(qkv), None, self.layer)
        self.attended = ops.attend(queries, self.layer)
        ops.keep_outputs(hidden, norm)

    def sequence(self, prefix_len, sibling=None):
        """With a sibling it starts after the prefix, which that one computes, in this step at the latest."""
        pages = sibling.pages[: pages_for(prefix_len)] if sibling else []
        token_ids = sibling.token_ids[:prefix_len] if sibling else self.rng.integers(VOCAB, size=prefix_len).tolist()
        self.sequences.append(sequence := Sequence(len(self.sequences), pages, token_ids, prefix_len * bool(sibling)))
        pages += [self.free_pages.pop() for _ in range(pages_for(prefix_len) - len(pages))]
        self.records[sequence.slot]["prefix_len"], self.records[sequence.slot]["length"] = prefix_len, sequence.cached
        self.new_slots.append(sequence.slot)
        return sequence

    def step(self, rows, samples=True):
        """`rows` are sequences with their query lengths."""
        token_ids, fields, expected = [], [], []
        for sequence, count in rows:
            end, prefix_len = sequence.cached + count, self.records[sequence.slot]["prefix_len"]
            sequence.token_ids += self.rng.integers(VOCAB, size=max(end - len(sequence.token_ids), 0)).tolist()
            while len(sequence.pages) < pages_for(prefix_len) + pages_for(end - prefix_len):
                sequence.pages.append(self.free_pages.pop())
            self.page_table[sequence.slot, : len(sequence.pages)] = sequence.pages
            token_ids += sequence.token_ids[sequence.cached : end]
            expected += [self.reference(sequence.token_ids[: index + 1]) for index in range(sequence.cached, end)]
            fields.append((sequence.slot, count, sequence.cached, samples))
            sequence.cached = end
        self.backend.run(batch_of(token_ids, fields, self.records, self.new_slots, self.page_table))()
        self.new_slots = []
        tolerance = 2e-5 if self.spec.dtype == "float32" else 1e-2
        np.testing.assert_allclose(self.result(len(token_ids)), expected, atol=tolerance, rtol=tolerance)

    def result(self, tokens):
        if hasattr(self.attended, "numpy"):
            return self.attended.numpy()
        array = np.empty(
            (tokens, self.spec.attention.heads * self.spec.attention.value_width), numpy_dtype(self.spec.dtype)
        )
        with (runtime := self.backend._runner.runtime).active():
            runtime.download(self.attended.address, array)
        return array.astype(np.float64)

    def reference(self, token_ids):
        """What the last token's heads take from all the tokens."""
        spec, mla, rows = self.spec.attention, self.mla, self.values["table"][token_ids]
        if mla:
            queries = rows[-1, : -spec.key_width].reshape(spec.heads, -1)
            values = unit(rows[:, -spec.key_width : -spec.head_dim])
            up = self.values["up"].reshape(spec.heads, -1, mla.rank)[:, : mla.key_dim]
            scores = np.einsum("hd,hdr->hr", queries[:, : mla.key_dim], up) @ values.T
            scores += queries[:, mla.key_dim :] @ rows[:, -spec.head_dim :].T
            values = np.broadcast_to(values[:, None], (len(rows), spec.heads, mla.rank))
        else:
            heads = rows.reshape(len(rows), -1, spec.head_dim)
            queries, *cached = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
            keys, values = (array.repeat(spec.heads // spec.kv_heads, axis=1) for array in cached)
            scores = np.einsum("hd,thd->ht", queries[-1], keys)
        weights = np.exp(scores * queries.shape[-1] ** -0.5)
        return np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values).ravel()


@pytest.fixture(params=[GQA, MLA], ids=["gqa", "mla"])
def layer(request, anywhere):
    return Layer(anywhere, "float32", **request.param)


def check_ragged_rows(layer, lengths, samples=True):
    """The second step's rows run from the prefix across the gap."""
    sequences = [layer.sequence(length) for length in lengths]
    layer.step([(sequence, (length + 1) // 2) for sequence, length in zip(sequences, lengths, strict=True)], samples)
    layer.step([(sequence, length // 2 + 2) for sequence, length in zip(sequences, lengths, strict=True)], samples)
    layer.step([(sequence, 1) for sequence in sequences])


def check_shared_prompts(layer, groups):
    """Prefill beside its siblings' first tokens, then later turns beside decode, then decode alone."""
    rows = []
    for length, size in groups:
        first = layer.sequence(length)
        rows += [(first, length + 1), *((layer.sequence(length, first), 1) for _ in range(size - 1))]
    layer.step(rows)
    layer.step([(row, count) for (row, _), count in zip(rows, itertools.cycle([14, 1, 35, 1, 1, 15]))])
    for _ in range(2):
        layer.step([(row, 1) for row, _ in rows])


@pytest.mark.parametrize("split_kv", [True, False], ids=["short steps", "long steps"])
def test_ragged_rows_that_end_around_page_borders(layer, split_kv, monkeypatch):
    monkeypatch.setattr("rollout_kernels.cuda.tuning.TOKEN_BUDGET", 256 * split_kv)
    check_ragged_rows(layer, [1, 15, 16, 17, 50], samples=split_kv)


def test_a_prompt_that_rows_share_and_its_gap(layer):
    check_shared_prompts(layer, [(21, 3), (5, 1), (16, 2)])


def test_a_context_that_is_long_enough_to_be_split(anywhere):
    layer = Layer(anywhere, "float32", heads=2, kv_heads=1, head_dim=16)
    first = layer.sequence(290)
    sibling, alone = layer.sequence(290, first), layer.sequence(0)
    layer.step([(first, 290), (alone, 300)], samples=False)
    layer.step([(first, 1), (sibling, 1), (alone, 1)])
    layer.step([(first, 3), (sibling, 1), (alone, 20)])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [GQA | {"head_dim": 128}, HOPPER_MLA], ids=["gqa", "mla"])
def test_half_precision_at_full_width(sizes):
    layer = Layer({"device": "gpu:0"}, "float16", **sizes)
    check_ragged_rows(layer, [1, 16, 17, 129, 700])
    check_ragged_rows(layer, [1, 16, 17, 129, 1100], samples=False)
    check_shared_prompts(layer, [(900, 40), (77, 1), (64, 3)])
