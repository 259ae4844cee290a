"""FP8: the weight copy and the GEMMs against NumPy, whole models against transformers, and FP8 checkpoints."""

import json

import numpy as np
import pytest
import torch
from checks import assert_on_policy, random_prompts, signed_errors
from fp8_models import RAGGED, fp8_state, in_blocks
from layouts import EXPERT_LAYOUTS, arrays, per_expert
from safetensors.torch import save_file
from tiny import tiny_model
from tiny_vision import processed, vision_errors, vision_model
from torch.overrides import TorchFunctionMode

from rollout import RolloutEngine, RolloutError, SamplingParams, WeightsError
from rollout_kernels.cuda.buffers import scales_of
from rollout_kernels.cuda.gemm import Gemms
from rollout_kernels.cuda.moe import HeldExperts, Routed
from rollout_kernels.frameworks.views import FP8, numpy_dtype
from rollout_kernels.interface.copies import Adapted
from rollout_kernels.interface.layers import Linear

SHORT = SamplingParams(n=2, max_tokens=2, ignore_eos=True)
ALIGNED = {"hidden_size": 512, "head_dim": 64, "intermediate_size": 512, "num_hidden_layers": 1}


def download(runner, pointer, *shape):
    array = np.empty(shape, numpy_dtype(pointer.dtype))
    with runner.runtime.active():
        runner.runtime.download(pointer.address, array)
    return array.astype(np.float32)


def stored(engine, name):
    runner = engine._backend._runner
    weight, pointer = next(item for item in runner.weights.pointers.items() if item[0].name == name)
    rows, columns = np.arange(weight.shape[0]) // weight.scale_rows, np.arange(weight.shape[1]) // 128
    scales = download(runner, scales_of(weight, pointer), rows[-1] + 1, columns[-1] + 1)
    return weight, download(runner, pointer, *weight.shape) * scales[rows[:, None], columns]


def assert_same_but_for_ties(found, expected):
    """A value halfway between two of FP8's may round either way."""
    assert np.isclose(found, expected, rtol=1e-5).mean() > 0.999
    assert np.allclose(found, expected, rtol=0.15, atol=1e-4)


@pytest.mark.parametrize("layout", ["live", "paddle split", "paddle stacks"])
def test_the_copy_quantises_each_tensor_in_its_own_blocks(fp8, layout):
    shape = {"num_experts": 3, "moe_intermediate_size": 136, "mlp_only_layers": [], "num_attention_heads": 6}
    model = tiny_model("qwen3_moe", **RAGGED | shape)
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight[:128, 128:256] = 0
        model.model.layers[0].self_attn.k_proj.weight *= 1000
    engine, state = RolloutEngine(model, **fp8), per_expert(arrays(model))
    engine.update_weights(EXPERT_LAYOUTS[layout](model))
    for name, parts in {
        "self_attn.qkv_proj": [f"self_attn.{letter}_proj" for letter in "qkv"],
        "mlp.experts.gate_up_proj": [f"mlp.experts.{e}.{part}_proj" for e in range(3) for part in ("gate", "up")],
        "mlp.experts.down_proj": [f"mlp.experts.{e}.down_proj" for e in range(3)],
    }.items():
        expected = np.concatenate([in_blocks(state[f"model.layers.0.{part}.weight"])[2] for part in parts])
        assert_same_but_for_ties(stored(engine, f"layers.0.{name}.weight")[1], expected)


def test_an_adapter_is_merged_before_it_is_quantised_and_nan_is_refused(fp8):
    model, name = tiny_model("llama", **RAGGED | {"num_attention_heads": 4}), "layers.0.mlp.down_proj.weight"
    engine, base = RolloutEngine(model, **fp8), arrays(model)[f"model.{name}"]
    engine.update_weights(model)
    left, right = (np.random.default_rng(0).integers(-2, 3, size).astype("float32") for size in ((328, 4), (4, 200)))
    engine.update_weights({name: Adapted(base, left, right, 0.5)}, partial=True, layout="torch")
    assert_same_but_for_ties(stored(engine, name)[1], in_blocks(base + 0.5 * left @ right)[2])
    for value in (np.nan, np.inf):
        engine.update_weights(model)
        base[300, 150] = value
        with pytest.raises(WeightsError, match="not finite"):
            engine.update_weights({name: base}, partial=True, layout="torch")


def woken(model, options):
    engine = RolloutEngine(model, **options)
    engine.update_weights(model)
    engine._backend.acquire_workspace()
    return engine, engine._backend._runner


def run(runner, program, uploads):
    with runner.runtime.active():
        for pointer, array in uploads:
            runner.runtime.upload(pointer.address, array)
        runner.runtime.run(program)


def uneven_inputs(rows, width):
    rng = np.random.default_rng(rows)
    return (rng.normal(size=(rows, width)) * rng.lognormal(size=(rows, 1)) * np.linspace(0.1, 1, width)).astype("f2")


def silu_gated(projected):
    gate, up = np.split(projected, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def assert_close(found, expected, tolerance=3e-3):
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [RAGGED, ALIGNED], ids=["ragged", "aligned"])
@pytest.mark.parametrize("rows", [1, 20, 70, 141, 2500])
def test_products_round_their_inputs_by_token_and_block(fp8, shape, rows):
    if rows > 1000 and not torch.cuda.is_available():
        pytest.skip("too slow for the interpreter")
    engine, runner = woken(tiny_model("llama", **shape, num_attention_heads=8), fp8)
    (gate_up, matrix), work = stored(engine, "layers.0.mlp.gate_up_proj.weight"), runner.work
    inputs, gemms = uneven_inputs(rows, matrix.shape[1]), Gemms(runner.tuning, runner.weights, work)
    source, expected = work.residual.cast("float16"), in_blocks(inputs, rows=1)[2] @ matrix.T
    parts, _, splits = gemms.project(source, Linear(gate_up), rows)
    down, down_matrix = stored(engine, "layers.0.mlp.down_proj.weight")
    run(runner, gemms.program, [(source, inputs)])
    assert_close(download(runner, parts, splits, *expected.shape).sum(0), expected)

    expected = in_blocks(silu_gated(expected), rows=1)[2] @ down_matrix.T + inputs
    for out in (work.queries, work.residual.plus(4096 * matrix.shape[1])):
        gemms.program.clear()
        gemms.multiply(out, gemms.gated(source, Linear(gate_up), rows), down, rows, add=True)
        run(runner, gemms.program, [(out, inputs.astype(out.dtype))])
        assert_close(download(runner, out, *expected.shape), expected, 0.01)


@pytest.mark.parametrize("rows", [3, 70])
def test_each_expert_multiplies_with_its_own_scales(fp8, rows):
    shape = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "mlp_only_layers": []}
    engine, runner = woken(tiny_model("qwen3_moe", **ALIGNED | shape), fp8)
    experts = runner.tuning.spec.forward.__self__.layers[0].mlp
    gate_up, down = (np.split(stored(engine, weight.name)[1], 3) for weight in (experts.gate_up, experts.down))
    inputs, space, source = uneven_inputs(rows, 512), runner.work.experts, runner.work.residual.cast("float16")
    choices = (np.arange(rows)[:, None] + [0, 1]) % 3
    routed = Routed(rows, source, space.choices, space.weights, space.mixed)
    uploads = [(source, inputs), (space.choices, choices), (space.weights, np.ones((rows, 2), np.float32))]
    run(runner, HeldExperts(runner.tuning, runner.weights, runner.work, experts).run(routed), uploads)
    gated = (silu_gated(in_blocks(inputs, rows=1)[2] @ matrix.T).astype("float16") for matrix in gate_up)
    results = np.stack([in_blocks(values, rows=1)[2] @ matrix.T for values, matrix in zip(gated, down, strict=True)], 1)
    expected = np.take_along_axis(results, choices[..., None], 1).sum(1)
    assert_close(download(runner, space.mixed, rows, 512), expected, 0.01)


class RoundingAlike(TorchFunctionMode):
    """Makes transformers round as the engine does: the inputs and the weights of the projections that are FP8 there."""

    def __init__(self, model):
        super().__init__()
        projections = (p for name, p in model.named_parameters() if "_proj" in name and "kv_b_proj" not in name)
        self._storages = {p.untyped_storage().data_ptr(): p for p in projections}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[1].untyped_storage().data_ptr() in self._storages:
            inputs, weight, *bias = args
            stack = self._storages[weight.untyped_storage().data_ptr()]
            gated = stack.ndim == 3 and weight.shape[1] > weight.shape[0]  # an expert's gates, then its ups
            weight = np.concatenate([in_blocks(part)[2] for part in np.split(weight.detach().numpy(), 1 + gated)])
            rounded = in_blocks(inputs.flatten(0, -2).half().numpy(), rows=1)[2].reshape(inputs.shape)
            args = torch.from_numpy(rounded), torch.from_numpy(weight), *bias
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["yarn", "deepseek_v3"])
@pytest.mark.parametrize("layers", [1, 2])
def test_logprobs_follow_a_reference_that_rounds_alike_through_a_swap_and_a_sleep(fp8, family, layers):
    """A value near the middle of two of FP8's may tip, and all later roundings then differ. So only some tokens agree
    closely, and the rest must be no further from the trainer than the format puts them."""
    if layers > 1 and not torch.cuda.is_available():
        pytest.skip("too slow for the interpreter")
    sizes = {"num_hidden_layers": layers, "first_k_dense_replace": layers - 1}
    models, errors = [tiny_model(family, seed, **sizes) for seed in range(2)], []
    engine, prompts = RolloutEngine(models[0], **fp8), random_prompts([2] * (200 if torch.cuda.is_available() else 36))
    for model in models:
        with engine.generating(model):
            samples = engine.generate(prompts, SamplingParams(max_tokens=layers, ignore_eos=True))
        exact = signed_errors(model, samples)
        with RoundingAlike(model):
            errors.append([exact, signed_errors(model, samples)])
    from_exact, from_alike = np.concatenate(errors, axis=1)
    formats_gap = np.median(np.abs(from_exact - from_alike))
    assert np.percentile(np.abs(from_alike), 10) < formats_gap / (20 / layers)  # unrelated roundings give a fifth
    assert np.median(np.abs(from_exact)) < 1.3 * formats_gap


def test_images_go_through_a_half_precision_tower_and_fp8_experts(fp8):
    model, prompts = vision_model(), [processed(1, (2, 4), 1)]
    with RolloutEngine(model, **fp8).generating(model) as engine:
        assert 1e-3 < np.median(vision_errors(model, prompts, engine.generate(prompts, SHORT))) < 0.3


def test_an_fp8_checkpoint_loads_and_its_prediction_layer_is_skipped(anywhere, tmp_path):
    model = tiny_model("deepseek_v3", num_hidden_layers=2, hidden_size=140, intermediate_size=260)
    state = fp8_state(model) | {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": quantization}))
    engine = RolloutEngine.from_pretrained(tmp_path, dtype="float32", **anywhere)
    assert_on_policy(model, engine.generate(random_prompts([3]), SHORT))
    with pytest.raises(WeightsError, match=r"no tensor model\.layers\.3"):
        engine.update_weights(state | {"model.layers.3.eh_proj.weight": torch.ones(2, 2)})


def test_every_fp8_value_is_read_exactly_and_nan_is_refused(cuda):
    model, name = tiny_model("llama"), "layers.0.mlp.down_proj.weight"
    engine, runner = woken(model, cuda)
    values = np.resize(np.arange(256, dtype="u1"), (72, 100)).view(numpy_dtype(FP8))
    finite, scale = np.where(np.isnan(values), values[0, 0], values), np.full((1, 1), 2, "float32")
    engine.update_weights({name: finite, f"{name}_scale_inv": scale}, partial=True, layout="torch")
    pointer = next(pointer for weight, pointer in runner.weights.pointers.items() if weight.name == name)
    assert np.array_equal(download(runner, pointer, 72, 100), 2 * finite.astype("float32"))
    with pytest.raises(WeightsError, match="not finite"):
        engine.update_weights({name: values, f"{name}_scale_inv": scale}, partial=True, layout="torch")


def test_fp8_weights_come_through_an_fp8_engine_unchanged(fp8):
    shape = {"num_experts": 3, "moe_intermediate_size": 128, "mlp_only_layers": []}
    model = tiny_model("qwen3_moe", **RAGGED | shape)
    state = fp8_state(model, packed=True)
    engine = RolloutEngine(model, **fp8)
    engine.update_weights(state)
    for name in ("self_attn.o_proj.weight", "mlp.experts.gate_up_proj"):
        weight, found = stored(engine, f"layers.0.{name.removesuffix('.weight')}.weight")
        assert np.allclose(found, arrays(model)[f"model.layers.0.{name}"].reshape(weight.shape), rtol=1e-6, atol=0)


def test_fp8_tensors_without_fitting_scales_are_named(native):
    model = tiny_model("llama")
    state, engine, name = fp8_state(model), RolloutEngine(model, **native), "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(WeightsError, match=f"{name} is .* for each block"):
        engine.update_weights(state | {f"{name}_scale_inv": torch.ones(100, 1)})
    del state[f"{name}_scale_inv"]
    with pytest.raises(WeightsError, match=f"needs {name}_scale_inv"):
        engine.update_weights(state)


def test_what_cannot_run_fp8_is_refused(anywhere):
    """The stand-in is an A100, and no GPU quantises a float32 engine."""
    dtype = "float16" if anywhere["device"] != "cpu" and not torch.cuda.is_available() else "float32"
    with pytest.raises(RolloutError, match="FP8"):
        RolloutEngine(tiny_model("llama"), quantization="fp8", dtype=dtype, **anywhere)
    with pytest.raises(RolloutError, match="quantization must be 'fp8' or None"):
        RolloutEngine(tiny_model("llama"), quantization="int4", **anywhere)
