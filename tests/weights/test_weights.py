"""Weight updates from every kind of source and layout, checked against transformers on the same weights."""

import functools
import gc
import json
import pickle
import re
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from checks import assert_on_policy, assert_serves
from layouts import EXPERT_LAYOUTS, arrays, as_paddle, paddle_layout, per_expert, renamed, saved, transposed
from tiny import FAMILIES, MOE_FAMILIES, tiny_model

from rollout import RolloutEngine, SamplingParams, WeightsError

paddle = pytest.importorskip("paddle")

PROMPT = [5, 17, 3, 40, 22, 9, 31]
Q, K, V = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkv")
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
UNTIED, TIED = "llama", "qwen2"  # in both, q_proj is square and k_proj is not
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@functools.cache
def model_of(family, seed=0):
    return tiny_model(family, seed)


def as_torch(state):
    return {name: torch.from_numpy(array) for name, array in state.items()}


def paddlenlp_layout(model, fused=False):
    config = model.config
    return paddle_layout(model, config.model_type, fused and "gate_up_fused_proj", not config.tie_word_embeddings)


def new_engine(model):
    return RolloutEngine(model.config, device="cpu", seed=0)


def serving(family):
    """An engine whose weights every later update has to replace."""
    engine = new_engine(model_of(family))
    engine.update_weights(model_of(family, seed=1))
    return engine


def assert_loads(family, source, **options):
    engine = serving(family)
    engine.update_weights(source, **options)
    assert_serves(engine, model_of(family))


def assert_refused_whole(family, source, message, **options):
    engine = serving(family)
    with pytest.raises(WeightsError, match=re.escape(message)):
        engine.update_weights(source, **options)
    assert engine.version == 1
    assert_serves(engine, model_of(family, seed=1))


def assert_fails_midway(family, source, message, **options):
    engine = serving(family)
    with pytest.raises(WeightsError, match=re.escape(message)):
        engine.update_weights(source, **options)
    with pytest.raises(WeightsError, match="no weights"):
        engine.generate([PROMPT])
    engine.update_weights(model_of(family))
    assert_serves(engine, model_of(family))


def without(state, *names):
    return {name: tensor for name, tensor in state.items() if name not in names}


def with_changes(family, changes):
    """The model that `serving` holds, after a partial update."""
    model = tiny_model(family, seed=1)
    model.load_state_dict(changes, strict=False)
    return model


SOURCES = {
    "model": lambda model: model,
    "data parallel": torch.nn.DataParallel,
    "parameters": lambda model: model.named_parameters(),
    "list": lambda model: list(model.state_dict().items())[::-1],
    "numpy": arrays,
    "float64": lambda model: {name: array.astype(np.float64) for name, array in arrays(model).items()},
    "column-major": lambda model: {name: np.asfortranarray(array) for name, array in arrays(model).items()},
    "compiled": lambda model: {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()},
    "paddlenlp": lambda model: as_paddle(paddlenlp_layout(model)),
    "paddlenlp as numpy": paddlenlp_layout,
    "paddlenlp fused stream": lambda model: iter(as_paddle(paddlenlp_layout(model, fused=True)).items()),
}


@pytest.mark.parametrize("family", [UNTIED, TIED])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_model(family, source):
    assert_loads(family, SOURCES[source](model_of(family)))


@pytest.mark.parametrize("family", FAMILIES)
def test_paddleformers_fused_layout(family):
    assert_loads(family, as_paddle(paddle_layout(model_of(family), fused_mlp="up_gate_proj")))


def test_paddlefleet_names():
    renames = {"embed_tokens": "embedding.embed_tokens", "_norm.": "_layernorm.", "lm_head": "model.lm_head"}
    assert_loads("qwen3", as_paddle(renamed(paddle_layout(model_of("qwen3"), fused_mlp="up_gate_proj"), renames)))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("layout", [paddlenlp_layout, paddle_layout, arrays])
def test_a_square_head_is_oriented_by_its_library(layout, tied):
    model = tiny_model("llama", vocab_size=72, tie_word_embeddings=tied)
    engine = new_engine(model)
    engine.update_weights(layout(model))
    assert_serves(engine, model)


def test_a_square_paddle_head_alone_is_refused():
    model = tiny_model("llama", vocab_size=72)
    engine = new_engine(model)
    engine.update_weights(model)
    with pytest.raises(WeightsError, match=r"lm_head\.weight is square"):
        engine.update_weights({HEAD: paddle.ones([72, 72])}, partial=True)


def test_a_square_matrix_alone_needs_a_framework_or_a_layout():
    change = {Q: model_of(UNTIED).state_dict()[Q]}
    plain, turned = {Q: change[Q].numpy()}, {Q: change[Q].numpy().T.copy()}
    assert_refused_whole(UNTIED, plain, f"{Q} is square", partial=True)
    for source, layout in (
        (change, None),
        (as_paddle(turned), None),
        (plain, "torch"),
        (turned, "paddle"),
        (as_torch(turned), "paddle"),
    ):
        engine = serving(UNTIED)
        engine.update_weights(source, partial=True, layout=layout)
        assert_serves(engine, with_changes(UNTIED, change))


def test_a_numpy_stream_is_oriented_by_what_came_before():
    state = paddle_layout(model_of(UNTIED))
    assert_fails_midway(UNTIED, iter(state.items()), f"{Q} is square")
    assert_loads(UNTIED, iter(state.items()), layout="paddle")
    assert_loads(UNTIED, iter(({K: state[K]} | state).items()))


def test_a_layout_that_the_shapes_contradict_is_refused(tmp_path):
    state = arrays(model_of(UNTIED))
    assert_refused_whole(UNTIED, as_paddle(state), 'layout="torch"')
    assert_refused_whole(UNTIED, saved(state, tmp_path, format="np"), 'layout="torch"')
    assert_refused_whole(UNTIED, state, f"{K} has shape [24, 72], not [72, 24]", layout="paddle")
    assert_refused_whole(UNTIED, state | {V: state[V].T}, f"{V} has shape [72, 24], not [24, 72]")
    assert_refused_whole(UNTIED, state, "layout must be", layout="pt")
    assert_loads(UNTIED, as_paddle(state), layout="torch")


def test_fused_attention_rows_are_not_guessed_in_the_torch_layout():
    state = model_of(UNTIED).state_dict()
    name = Q.replace("q_proj", "qkv_proj")
    fused = without(state, Q, K, V) | {name: torch.cat([state[Q], state[K], state[V]])}
    assert_refused_whole(UNTIED, fused, f"{name} is fused")


FAULTS = {
    "unknown name": (lambda state: state | {"v_head.weight": state[Q]}, "no tensor v_head.weight"),
    "extra layer": (lambda state: state | {Q.replace("0", "2"): state[Q]}, "no tensor model.layers.2"),
    "bias the config lacks": (lambda state: state | {Q.replace("weight", "bias"): state[NORM]}, "q_proj.bias"),
    "wrong shape": (lambda state: state | {NORM: state[NORM][1:]}, f"{NORM} has shape [71], not [72]"),
    "transposed embedding": (lambda state: state | {EMBEDDING: state[EMBEDDING].T.copy()}, EMBEDDING),
    "integers": (lambda state: state | {V: state[V].astype(np.int8)}, f"{V} has dtype"),
    "twice": (lambda state: state | {"norm.weight": state[NORM]}, "norm.weight is given twice"),
    "missing part": (lambda state: without(state, K), "lacks layers.0.self_attn.k_proj.weight"),
    "missing untied head": (lambda state: without(state, HEAD), "lacks lm_head.weight"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_source_names_the_tensor(fault, tmp_path):
    spoil, message = FAULTS[fault]
    state = spoil(arrays(model_of(UNTIED)))
    assert_refused_whole(UNTIED, state, message)
    assert_refused_whole(UNTIED, saved(state, tmp_path), message)
    assert_fails_midway(UNTIED, iter(({Q: state[Q]} | state).items()), message, layout="torch")


def test_a_part_and_its_fused_whole_are_one_too_many():
    model = model_of(UNTIED)
    state = paddle_layout(model, fused_mlp="up_gate_proj") | {K: paddle_layout(model)[K]}
    assert_refused_whole(UNTIED, state, "k_proj.weight is given twice")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "not NoneType"),
        (np.ones(3), "not ndarray"),
        ([np.ones(3)], "pair"),
        ({NORM: [1.0] * 72}, f"cannot read {NORM}"),
        ({NORM: torch.ones(72, device="meta")}, f"cannot read {NORM}"),
        ({}, "none of the model's tensors"),
        (iter(()), "none of the model's tensors"),
        ("no/such/folder", "no file or folder"),
    ],
)
def test_what_is_not_weights_is_refused(source, message):
    assert_refused_whole(UNTIED, source, message, partial=True)


def test_ignored_names_and_rotary_buffers_are_skipped():
    extras = {"v_head.step": 3, "model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(6)}
    state = extras | model_of(UNTIED).state_dict()
    assert_loads(UNTIED, state, ignore=["v_head.*"])
    assert_loads(UNTIED, iter(state.items()), ignore="*_head.*")


def test_an_adapter_that_matches_nothing_raises():
    adapter = {"base_model.model.model.layers.0.self_attn.k_proj.lora_A.weight": torch.ones(4, 72)}
    assert_refused_whole(UNTIED, adapter, "lora_A", partial=True)
    assert_refused_whole(UNTIED, adapter, "none of the model's tensors", partial=True, ignore=["*"])


def test_updating_k_proj_leaves_q_and_v():
    change = {K: model_of(UNTIED).state_dict()[K]}
    engine = serving(UNTIED)
    engine.update_weights(change, partial=True)
    assert_serves(engine, with_changes(UNTIED, change))


@pytest.mark.parametrize("name", [EMBEDDING, HEAD])
def test_either_tied_name_updates_both(name):
    state = model_of(TIED).state_dict()
    assert_loads(TIED, without(state, name))
    engine = serving(TIED)
    engine.update_weights({name: state[name]}, partial=True)
    assert_serves(engine, with_changes(TIED, {name: state[name]}))


def test_a_tied_head_that_differs_from_the_embedding_raises(tmp_path):
    state = arrays(model_of(TIED))
    state[HEAD][-1, -1] += 0.5
    for source in (state, saved(state, tmp_path), iter(as_torch(state).items()), reversed(as_torch(state).items())):
        assert_fails_midway(TIED, source, "lm_head and embed_tokens differ")


def test_tied_arrays_that_are_copied_to_be_read_are_still_compared():
    state = arrays(model_of(TIED))
    state[HEAD][-1, -1] += 0.5
    assert_fails_midway(TIED, {name: array[::-1] for name, array in state.items()}, "lm_head and embed_tokens differ")


def test_a_repeated_update_is_checked_again():
    model = tiny_model(TIED)
    engine = new_engine(model)
    state = model.state_dict()
    engine.update_weights(state)
    with torch.no_grad():
        model.model.norm.weight *= 2
    engine.update_weights(state)
    assert_serves(engine, model)
    for change, message in (
        ({NORM: state[NORM][1:]}, "has shape"),
        ({NORM: state[NORM].int()}, "has dtype"),
        ({HEAD: state[HEAD] + 1}, "conflicts"),
        ({NORM: state[NORM].to("meta")}, f"cannot read {NORM}"),
    ):
        with pytest.raises(WeightsError, match=message):
            engine.update_weights(state | change)


@pytest.mark.parametrize(("name", "value"), [(V, np.nan), (NORM, -np.inf), (EMBEDDING, np.nan), (K, 1e300)])
def test_a_value_that_is_not_finite_names_its_tensor(name, value):
    state = SOURCES["float64"](model_of(TIED))
    state[name].flat[-1] = value
    assert_fails_midway(TIED, state, f"{name} has values that are not finite")


def test_a_stream_may_reuse_one_buffer():
    def stream():
        buffer = np.empty(200_000, np.float32)
        for name, array in arrays(model_of(TIED)).items():
            buffer[: array.size] = array.ravel()
            yield name, buffer[: array.size].reshape(array.shape)
            buffer.fill(np.nan)

    assert_loads(TIED, stream(), layout="torch")


@pytest.mark.parametrize("wrap", [dict, lambda state: iter(state.items())])
def test_no_reference_to_a_source_outlives_the_call(wrap):
    state = as_torch(arrays(model_of(TIED)))
    alive = [weakref.ref(tensor) for tensor in state.values()]
    engine = serving(TIED)
    engine.update_weights(wrap(state))
    del state
    gc.collect()
    assert all(reference() is None for reference in alive)


@pytest.fixture
def shards(tmp_path):
    model_of(UNTIED).save_pretrained(tmp_path, max_shard_size="100KB")
    return sorted(tmp_path.glob("*.safetensors"))


def test_a_sharded_checkpoint_loads_with_or_without_its_index(tmp_path, shards):
    assert len(shards) > 2
    assert_serves(RolloutEngine.from_pretrained(tmp_path, device="cpu"), model_of(UNTIED))
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_loads(UNTIED, str(tmp_path))


def test_a_truncated_or_missing_shard_is_named(tmp_path, shards):
    shards[-1].write_bytes(shards[-1].read_bytes()[:-8])
    assert_refused_whole(UNTIED, tmp_path, f"{shards[-1].name} is truncated")
    shards[-1].unlink()
    assert_refused_whole(UNTIED, tmp_path, f"{shards[-1].name}, which holds", partial=True)


def test_an_index_that_does_not_describe_the_folder_is_refused(tmp_path, shards):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"gone.weight": shards[0].name}}))
    assert_refused_whole(UNTIED, tmp_path, "lacks gone.weight", partial=True)
    index.write_text("{")
    assert_refused_whole(UNTIED, tmp_path, index.name)
    assert_refused_whole(UNTIED, saved(arrays(model_of(UNTIED)), tmp_path), "has both")


def test_pickles_are_never_read(tmp_path):
    assert_refused_whole(UNTIED, tmp_path, "no safetensors files")
    file = tmp_path / "model_state.pdparams"
    file.write_bytes(pickle.dumps(arrays(model_of(UNTIED))))
    for source in (tmp_path, file):
        assert_refused_whole(UNTIED, source, "model_state.pdparams is a pickle")


@pytest.mark.parametrize(
    ("layout", "stored", "metadata"), [(arrays, ml_dtypes.bfloat16, "pt"), (paddlenlp_layout, np.uint16, "np")]
)
def test_bfloat16_files(tmp_path, layout, stored, metadata):
    model = tiny_model(UNTIED)
    model.load_state_dict({name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
    state = {name: array.astype(ml_dtypes.bfloat16).view(stored) for name, array in layout(model).items()}
    engine = new_engine(model)
    engine.update_weights(saved(state, tmp_path, format=metadata) / "model.safetensors")
    assert_serves(engine, model)


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
def test_every_expert_layout_gives_the_same_model(family, layout):
    assert_loads(family, EXPERT_LAYOUTS[layout](model_of(family)))


@pytest.mark.parametrize("family", MOE_FAMILIES)
@pytest.mark.parametrize("original", [True, False], ids=["original names", "packed"])
def test_saved_experts(tmp_path, family, original):
    model_of(family).save_pretrained(tmp_path, save_original_format=original)
    assert_serves(RolloutEngine.from_pretrained(tmp_path, device="cpu"), model_of(family))


def test_ernies_checkpoints_have_prediction_layers_and_routers_either_way(tmp_path):
    state = renamed(per_expert(arrays(model_of("ernie4_5_moe"))), {"gate.moe_statics": "moe_statics"})
    state |= {name: array.T.copy() for name, array in state.items() if name.endswith(".gate.weight")}
    state |= {"model.mtp_block.0.self_attn.q_proj.weight": state[Q], "model.mtp_emb_norm.0.weight": state[NORM]}
    assert_loads("ernie4_5_moe", saved(state, tmp_path, format="pt"))


@pytest.mark.parametrize("expert_size", [6, 12], ids=["square gate_up", "square down"])
def test_square_routers_and_experts_follow_the_layout(expert_size):
    model = tiny_model("qwen3_moe", hidden_size=12, moe_intermediate_size=expert_size)
    engine = new_engine(model)
    for layout in EXPERT_LAYOUTS.values():
        with engine.generating(layout(model)):
            assert_serves(engine, model)
    engine.update_weights(model)
    square = {name: array for name, array in arrays(model).items() if array.shape[-2:] == (12, 12)}
    assert len(square) == 4
    for name, array in square.items():
        with pytest.raises(WeightsError, match=f"{name} is square"):
            engine.update_weights({name: array}, partial=True)
    engine.update_weights(as_paddle(transposed(square)), partial=True)
    assert_serves(engine, model)


STACK = "model.layers.2.mlp.experts.down_proj"
EXPERT = "model.layers.2.mlp.experts.11.down_proj.weight"
EXPERT_FAULTS = {
    "unknown name": (lambda state: renamed(state, {STACK: f"{STACK}_blocks"}), f"no tensor {STACK}_blocks"),
    "one too many": (lambda state: per_expert(state) | {EXPERT.replace("11", "12"): state[STACK][0]}, "experts.12"),
    "in a dense layer": (lambda state: state | {STACK.replace("2", "1"): state[STACK]}, "no tensor model.layers.1"),
    "short stack": (lambda state: state | {STACK: state[STACK][:6]}, f"{STACK} has shape [6, 56, 20], not [12, 56"),
    "flat stack": (lambda state: state | {STACK: state[STACK].reshape(-1, 20)}, f"{STACK} has shape [672, 20]"),
    "transposed stack": (lambda state: state | transposed({STACK: state[STACK]}), f"{STACK} has shape [12, 20, 56]"),
    "wrong shape": (lambda state: per_expert(state) | {EXPERT: state[STACK][0, 1:]}, f"{EXPERT} has shape [55, 20]"),
    "missing expert": (lambda state: without(per_expert(state), EXPERT), "lacks layers.2.mlp.experts.11.down_proj"),
    "missing stack": (lambda state: without(state, STACK), "lacks layers.2.mlp.experts.0.down_proj"),
    "twice": (lambda state: state | {EXPERT: state[STACK][0]}, f"as {STACK} and as {EXPERT}"),
}


@pytest.mark.parametrize("fault", EXPERT_FAULTS)
def test_faulty_experts_are_named(fault):
    spoil, message = EXPERT_FAULTS[fault]
    assert_refused_whole("qwen3_moe", spoil(arrays(model_of("qwen3_moe"))), message)


def test_updating_one_expert_leaves_the_others():
    stack = model_of("qwen3_moe", seed=1).state_dict()[STACK].clone()
    stack[11] *= -3
    engine = serving("qwen3_moe")
    engine.update_weights({EXPERT: stack[11]}, partial=True)
    assert_serves(engine, with_changes("qwen3_moe", {STACK: stack}))


def test_real_granite_matches():
    from transformers import AutoModelForCausalLM

    engine = RolloutEngine.from_pretrained(GRANITE, device="cpu", dtype="float32", seed=0)
    params = [SamplingParams(max_tokens=2, temperature=0), SamplingParams(n=2, max_tokens=4)]
    samples = engine.generate(["The capital of France is", "Once upon a time there was a"], params)
    engine.close()  # each copy takes 5 GB
    assert samples[0].text.startswith(" Par")
    assert_on_policy(AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), samples)


def paddle_model(model, padding_idx):
    """A live Paddle model with those weights, whose embedding is a real one."""
    root = paddle.nn.Layer()
    root.config = model.config.to_dict()
    root.embed_tokens = paddle.nn.Embedding(*model.model.embed_tokens.weight.shape, padding_idx=padding_idx)
    root.state_dict = lambda: as_paddle(paddle_layout(model))
    return root


@pytest.mark.parametrize("padding_idx", [17, 17 - 1100])
def test_a_paddle_embeddings_padding_idx_is_embedded_as_zeros_but_stays_in_the_tied_head(padding_idx):
    policy, reference = paddle_model(model_of(TIED), padding_idx), tiny_model(TIED)
    assert not policy.embed_tokens(paddle.to_tensor([17])).numpy().any()
    reference.model.embed_tokens.register_forward_hook(lambda _, ids, rows: rows * (ids[0] != 17)[..., None])
    engine = RolloutEngine(policy, seed=0)
    engine.update_weights(policy)
    assert_serves(engine, reference)
    for other in (model_of(TIED), paddle_model(model_of(TIED), 3)):
        with pytest.raises(WeightsError, match="and the engine token 17"):
            engine.update_weights(other)


def test_a_padding_idx_that_the_engine_was_not_built_with_is_refused():
    assert_refused_whole(UNTIED, paddle_model(model_of(UNTIED), 0), "RolloutEngine(model)")
    assert_loads(UNTIED, paddle_model(model_of(UNTIED), None))


def test_a_pytorch_embeddings_padding_idx_changes_nothing():
    model = tiny_model(UNTIED, pad_token_id=17)
    engine = RolloutEngine(model, seed=0)
    engine.update_weights(model)
    assert_serves(engine, model)
