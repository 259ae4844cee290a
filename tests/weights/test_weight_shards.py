"""What each rank copies, seen through a backend that only records it."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
from layouts import EXPERT_LAYOUTS, arrays, per_expert, transposed
from safetensors.numpy import save_file
from tiny import FAMILIES, MOE_FAMILIES, tiny_model

from rollout import RolloutError, WeightsError
from rollout.models.decoder import Decoder
from rollout.models.registry import parse_config
from rollout.weights import planner, updater
from rollout_kernels.interface.ranks import Ranks, Shard

SPREADS = [(2, 1), (4, 1), (1, 4), (2, 4), (4, 2)]  # tensor ranks, expert ranks
STACK = "model.layers.2.mlp.experts.down_proj"
model_of = functools.cache(tiny_model)


class Rank:
    """A decoder, its updater, and the backend too."""

    def __init__(self, config, rank, tensor=1, expert=1):
        ranks = Ranks(Shard(rank % tensor, tensor), Shard(rank % expert, expert))
        decoder = Decoder(parse_config(config), ranks)
        self.spec = decoder.spec("float32", 1, 1)
        self.weights = {weight.name: np.full(weight.shape, np.nan, np.float32) for weight in self.spec.weights}
        self.tensors = []
        self.starts = 0
        self._updater = updater.WeightUpdater(decoder, self)

    def update(self, source, partial=False, layout=None):
        self._updater.update(source, partial=partial, layout=layout, ignore=(), before_write=self._start)
        return self

    def _start(self):
        self.starts += 1

    def write_weights(self, tensors, copies):
        self.tensors += tensors
        for copy in copies:
            source = np.asarray(tensors[copy.source])
            source = source if copy.source_matrix is None else source[copy.source_matrix]
            source = (source.T if copy.transposed else source)[copy.source_row :][: copy.rows]
            target = self.weights[copy.target.name][copy.target_row :][: copy.rows]
            source = source[:, copy.source_column :][:, : target.shape[1]] if source.ndim == 2 else source
            assert source.shape == target.shape and len(target) == copy.rows
            target[...] = source
        return []


def assert_same_weights(first, second):
    for name, weight in first.weights.items():
        assert np.array_equal(weight, second.weights[name]), name


def joined(ranks, tensor, expert):
    """The ranks' weights put together again under transformers' names, with a KV head for every query head."""
    state = {}
    spec, head = ranks[0].spec, ranks[0].spec.attention.head_dim
    for name in ranks[0].weights:
        pieces = [rank.weights[name] for rank in ranks]
        if ".experts." in name:
            name = name.removesuffix(".weight")
            pieces = [piece.reshape(spec.moe.experts // expert, -1, piece.shape[1]) for piece in pieces]
            if expert > 1:
                state[name] = np.concatenate(pieces[:expert])
                continue
        rows = 1 if ".experts." in name else 0
        if "qkv_proj" in name:
            ends = [spec.attention.heads * head, (spec.attention.heads + spec.attention.kv_heads) * head]
            for letter, *parts in zip("qkv", *(np.split(piece, ends) for piece in pieces[:tensor]), strict=True):
                state[name.replace("qkv", letter)] = np.concatenate(
                    [by_query(p, head, spec.attention.heads) for p in parts]
                )
        elif "qkv_a_proj" in name:
            parts = np.split(pieces[-1], [spec.attention.mla.query_rank])
            state |= dict(
                zip((name.replace("qkv_a_proj", p) for p in ("q_a_proj", "kv_a_proj_with_mqa")), parts, strict=True)
            )
        elif "_b_proj" in name:
            state[name] = np.concatenate(pieces[:tensor])
        elif "gate_up_proj" in name:
            halves = zip(*(np.split(piece, 2, rows) for piece in pieces[:tensor]), strict=True)
            gate, up = (np.concatenate(half, rows) for half in halves)
            parts = {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}
            state |= {name: np.concatenate([gate, up], rows)} if rows else parts
        elif "_proj" in name and pieces[0].ndim > 1:
            state[name] = np.concatenate(pieces[:tensor], -1)
        else:
            assert all(np.array_equal(piece, pieces[0]) for piece in pieces)
            state[name] = pieces[0]
    return state


def by_query(rows, head_dim, heads):
    by_head = rows.reshape(-1, head_dim, *rows.shape[1:])
    return by_head.repeat(heads // len(by_head), 0).reshape(-1, *rows.shape[1:])


@pytest.mark.parametrize(
    ("family", "tensor", "expert"),
    [(family, *spread) for family in MOE_FAMILIES for spread in SPREADS] + [("yarn", 3, 1), ("ernie4_5", 7, 1)],
)
def test_the_ranks_hold_the_whole_model_between_them_from_any_layout(family, tensor, expert):
    model = model_of(family)
    config = model.config.to_dict()
    ranks = [Rank(config, rank, tensor, expert).update(model) for rank in range(max(tensor, expert))]
    expected = {name.removeprefix("model."): array for name, array in arrays(model).items()}
    if config["tie_word_embeddings"]:
        del expected["lm_head.weight"]
    state = joined(ranks, tensor, expert)
    assert state.keys() == expected.keys()
    for name, array in expected.items():
        if "k_proj" in name or "v_proj" in name:
            array = by_query(array, ranks[0].spec.attention.head_dim, config["num_attention_heads"])
        assert np.array_equal(state[name], array), name

    for layout in EXPERT_LAYOUTS.values():
        source = layout(model)
        for place, rank in enumerate(ranks):
            assert_same_weights(rank, Rank(config, place, tensor, expert).update(source))


@pytest.mark.parametrize(
    ("family", "tensor", "expert", "sizes"),
    [
        ("qwen3_moe", 4, 1, (3, 1, 23, 5)),
        ("qwen3_moe", 2, 2, (6, 1, 46, 20)),
        ("ernie4_5_moe", 4, 1, (1, 1, 22, 6)),
        ("granitemoe", 2, 1, (4, 2, 0, 14)),
    ],
)
def test_the_spec_has_this_ranks_sizes(family, tensor, expert, sizes):
    spec = Rank(MOE_FAMILIES[family], 3, tensor, expert).spec
    assert (spec.attention.heads, spec.attention.kv_heads, spec.intermediate_size, spec.moe.expert_size) == sizes


@pytest.mark.parametrize(
    ("config", "tensor", "expert", "message"),
    [
        (FAMILIES["llama"], 4, 1, "tensor_parallel=4 .* 6 attention heads"),
        (FAMILIES["llama"], 3, 1, "tensor_parallel=3 .* 2 KV heads"),
        (FAMILIES["llama"] | {"intermediate_size": 5}, 6, 1, "tensor_parallel=6 .* 5 channels"),
        (FAMILIES["llama"], 1, 2, "expert_parallel=2 .* dense"),
        (MOE_FAMILIES["qwen3_moe"], 1, 8, "expert_parallel=8 .* 12 experts"),
    ],
)
def test_a_size_that_does_not_divide_names_the_option(config, tensor, expert, message):
    with pytest.raises(RolloutError, match=message):
        Rank(config, 0, tensor, expert)


def third_of_four():
    """It holds experts 6, 7 and 8."""
    return Rank(MOE_FAMILIES["qwen3_moe"], 2, expert=4)


def without_other_experts(state):
    return {name: array for name, array in state.items() if not re.search(r"experts\.(?![678]\.)", name)}


def test_a_trainer_may_hold_only_this_ranks_experts():
    state = arrays(model_of("qwen3_moe"))
    full = third_of_four().update(state)
    packed = {name: array[6:9] if array.ndim == 3 else array for name, array in state.items()}
    for source in (packed, transposed(packed), without_other_experts(per_expert(state)), iter(packed.items())):
        assert_same_weights(full, third_of_four().update(source))
    with pytest.raises(WeightsError, match=r"lacks layers\.0\.mlp\.experts\.6\.gate_proj"):
        third_of_four().update(per_expert(packed))  # numbered from 0
    with pytest.raises(WeightsError, match=rf"{STACK} has shape \[6, 56, 20\].* this rank's 3 experts"):
        third_of_four().update(state | {STACK: state[STACK][6:]})


def test_other_ranks_experts_are_checked_and_not_read(tmp_path):
    state = per_expert(arrays(model_of("qwen3_moe")))
    save_file(state, tmp_path / "model.safetensors")
    for source in (state, iter(state.items()), tmp_path):
        assert len(third_of_four().update(source).tensors) == len(without_other_experts(state))
    name = "model.layers.0.mlp.experts.0.up_proj.weight"
    with pytest.raises(WeightsError, match=f"{name} has shape"):
        third_of_four().update(state | {name: state[name][1:]})
    rank = third_of_four().update({name: state[name]}, partial=True)
    assert (rank.tensors, rank.starts) == ([], 1)  # its cache is stale all the same


def test_only_this_ranks_part_of_a_stack_is_read_from_a_file(tmp_path):
    state = {name: array.astype(ml_dtypes.bfloat16) for name, array in arrays(model_of("qwen3_moe")).items()}
    save_file(state, tmp_path / "model.safetensors")
    rank = third_of_four().update(tmp_path)
    assert {len(tensor) for tensor in rank.tensors if tensor.ndim == 3} == {3}
    assert_same_weights(rank, third_of_four().update(state))


def test_a_repeated_update_plans_nothing(monkeypatch):
    first, second = (per_expert(arrays(model_of("qwen3_moe", seed))) for seed in (1, 0))
    rank, fresh = third_of_four().update(first), third_of_four().update(second)
    monkeypatch.delattr(planner, "describe")
    assert_same_weights(rank.update(second), fresh)
