"""Each backend's attention, driven through the `Backend` protocol, against a plain softmax in float64."""

from dataclasses import dataclass

import numpy as np
import pytest
from tiny import FAMILIES

from rollout import RolloutEngine
from rollout_kernels.frameworks.views import numpy_dtype
from rollout_kernels.interface.batch import PAGE_SIZE, Batch, Sampling, Spans, pages_for
from rollout_kernels.interface.copies import Copy
from rollout_kernels.interface.layers import Linear, MLAConfig, MLAWeights, Rotary, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Ranks

VOCAB, PAGES, MAX_PAGES = 997, 640, 160
GQA = {"heads": 6, "kv_heads": 2, "head_dim": 24}
MLA = {"heads": 5, "kv_heads": 1, "head_dim": 6, "mla": MLAConfig(20, 0, 10, 14, 1e-20)}
HOPPER_MLA = {"heads": 16, "kv_heads": 1, "head_dim": 64, "mla": MLAConfig(512, 0, 32, 32, 1e-20)}


@dataclass
class Sequence:
    slot: int
    prefix_len: int
    pages: list
    token_ids: list  # those that are cached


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
        self.spec = ModelSpec(
            **{"dtype": dtype, "layers": 1, "hidden_size": width, "intermediate_size": width} | sizes,
            vocab_size=VOCAB,
            vocab_limit=VOCAB,
            max_pages=MAX_PAGES,
            norm_eps=1e-20,
            rotary=Rotary(np.zeros(dim // 2, np.float32), 1.0, False),
            weights=list(self.weights.values()),
            forward=self.forward,
        )
        self.backend = RolloutEngine(FAMILIES["llama"], **options)._placement.open(self.spec, None, Ranks())
        self.backend.acquire_weights()
        copies = [Copy(index, False, 0, w.shape[0], w, 0) for index, w in enumerate(self.spec.weights)]
        assert not self.backend.write_weights([array.astype("float32") for array in values.values()], copies)
        self.backend.acquire_workspace()
        assert self.backend.grow_cache(PAGES) >= PAGES
        self.free_pages, self.sequences = self.rng.permutation(PAGES).tolist(), []

    def forward(self, ops):
        table, norm, qkv, *mla = self.weights.values()
        hidden = ops.embed(table)
        if mla:
            queries = ops.project_mla(hidden, norm, MLAWeights(qkv, None, *mla), 0)
        else:
            queries = ops.project_qkv(hidden, norm, Linear(qkv), None, 0)
        self.attended = ops.attend(queries, 0)
        if ops.decoding:
            ops.sample(hidden, norm, table)

    def sequence(self, prefix_len, sibling=None):
        """With a sibling, whose prefix must be cached, it starts after that."""
        pages = sibling.pages[: pages_for(prefix_len)] if sibling else []
        token_ids = sibling.token_ids[:prefix_len] if sibling else []
        self.sequences.append(Sequence(len(self.sequences), prefix_len, pages, token_ids))
        return self.sequences[-1]

    def step(self, rows, shared=()):
        """`rows` are sequences with their query lengths; a decode step's are sequences alone."""
        decoding = isinstance(rows[0], Sequence)
        rows = [(sequence, 1) for sequence in rows] if decoding else rows
        tokens, spans, expected = [], [], []
        for sequence, count in rows:
            first = len(tokens)
            for token in self.rng.integers(VOCAB, size=count).tolist():
                position = len(sequence.token_ids)
                slot = position + (position >= sequence.prefix_len) * (-sequence.prefix_len % PAGE_SIZE)
                if slot // PAGE_SIZE == len(sequence.pages):
                    sequence.pages.append(self.free_pages.pop())
                sequence.token_ids.append(token)
                cache_slot = sequence.pages[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE
                tokens.append((token, position, sequence.slot, cache_slot))
                expected.append(self.reference(sequence.token_ids))
            sharing = any(start <= first < start + size for start, size in shared)
            start = pages_for(sequence.prefix_len) * PAGE_SIZE * sharing
            spans.append((first, count, sequence.slot, start, slot + 1, sequence.prefix_len))
        prefixes = [(first, size, rows[first][0].slot, 0, *[rows[first][0].prefix_len] * 2) for first, size in shared]
        table = np.zeros((len(self.sequences), MAX_PAGES), np.int32)
        for sequence in self.sequences:
            table[sequence.slot, : len(sequence.pages)] = sequence.pages
        ones, zeros = np.ones(len(rows), np.float32), np.zeros(len(rows), np.int32)
        sampling = Sampling(ones, ones, *[ones * 0] * 3, *[zeros] * 5) if decoding else None
        columns = (Spans(*np.array(each, np.int32).reshape(-1, 6).T) for each in (spans, prefixes))
        changed = np.arange(table.size, dtype=np.int32)
        batch = Batch(*np.array(tokens, np.int32).T, *columns, table, changed, zeros[:0], sampling)
        self.backend.run(batch)()
        tolerance = 2e-5 if self.spec.dtype == "float32" else 1e-2
        np.testing.assert_allclose(self.result(len(tokens)), expected, atol=tolerance, rtol=tolerance)

    def result(self, tokens):
        if hasattr(self.attended, "numpy"):
            return self.attended.numpy()
        array = np.empty((tokens, self.spec.heads * self.spec.value_width), numpy_dtype(self.spec.dtype))
        with (runtime := self.backend._runner.runtime).active():
            runtime.download(self.attended.address, array)
        return array.astype(np.float64)

    def reference(self, token_ids):
        """What the last token's heads take from all the tokens."""
        spec, mla, rows = self.spec, self.mla, self.values["table"][token_ids]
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


def check_ragged_rows(layer, lengths):
    sequences = [layer.sequence(length) for length in lengths]
    layer.step([(sequence, (length + 1) // 2) for sequence, length in zip(sequences, lengths, strict=True)])
    layer.step([(sequence, length // 2) for sequence, length in zip(sequences, lengths, strict=True) if length > 1])
    layer.step(sequences)


def check_shared_prompts(layer, groups):
    firsts = [layer.sequence(length) for length, _ in groups]
    layer.step([(first, first.prefix_len) for first in firsts])
    rows, shared = [], []
    for first, (length, size) in zip(firsts, groups, strict=True):
        shared += [(len(rows), size)] * (size > 1)
        rows += [first, *(layer.sequence(length, first) for _ in range(size - 1))]
    layer.step([(row, count) for row, count in zip(rows, [15, 16, 1, 31], strict=False)])
    for _ in range(2):
        layer.step(rows, shared)


def test_ragged_rows_that_end_around_page_borders(layer):
    check_ragged_rows(layer, [1, 15, 16, 17, 33, 70])


def test_a_prompt_that_rows_share_and_its_gap(layer):
    check_shared_prompts(layer, [(21, 3), (5, 1), (32, 2)])


def test_a_context_that_is_long_enough_to_be_split(anywhere):
    layer = Layer(anywhere, "float32", heads=2, kv_heads=1, head_dim=16)
    check_shared_prompts(layer, [(290, 2)])
    check_ragged_rows(layer, [300])


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [GQA | {"head_dim": 128}, HOPPER_MLA], ids=["gqa", "mla"])
def test_half_precision_at_full_width(sizes):
    layer = Layer({"device": "gpu:0"}, "float16", **sizes)
    check_ragged_rows(layer, [1, 16, 17, 129, 700])
    check_shared_prompts(layer, [(900, 40), (77, 1), (64, 3)])
