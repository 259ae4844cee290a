"""What the paddle backend does on an accelerator. These run with `--device`, and in CI on the plug-in's second."""

import numpy as np
import pytest
import ranks_launch
from checks import assert_on_policy, random_prompts
from layouts import arrays
from tiny import FAMILIES, tiny_model

from rollout import DeviceMemoryError, RolloutEngine, RolloutError, SamplingParams

paddle = pytest.importorskip("paddle")

from rollout_kernels.paddle.runtime import place  # noqa: E402

PARAMS = SamplingParams(n=2, max_tokens=[2, 5], top_k=20, top_p=0.9, suppress_token_ids=[7], ignore_eos=True)


class Policy(paddle.nn.Layer):
    """A Paddle trainer's model as the engine sees it, on Paddle's current device, with the weights of `model`."""

    def __init__(self, model, dtype):
        super().__init__()
        self.config = model.config.to_dict()
        for name, array in arrays(model).items():
            values = paddle.to_tensor(np.ascontiguousarray(array.T if "proj" in name else array)).astype(dtype)
            *path, last = name.split(".")
            layer = self
            for part in path:
                layer = layer._sub_layers.get(part) or layer.add_sublayer(part, paddle.nn.Layer())
            layer.add_parameter(last, paddle.base.framework.EagerParamBase.from_tensor(values))


@pytest.fixture
def plugin(request, accelerator):
    if not request.config.getoption("gcu_plugin"):
        pytest.skip("only for the stand-in")
    return accelerator


@pytest.fixture
def model():
    """Its weights are exact in either half precision."""
    model = tiny_model("llama3")
    model.load_state_dict({name: (value * 64).round() / 64 for name, value in model.state_dict().items()})
    return model


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_trainers_weights_and_the_cache_stay_on_its_device(accelerator, model, dtype, monkeypatch):
    policy, downloads = Policy(model, dtype), []
    for name in ("numpy", "cpu"):
        method = getattr(paddle.Tensor, name)
        monkeypatch.setattr(paddle.Tensor, name, lambda x, *a, call=method: downloads.append(x.dtype) or call(x, *a))
    engine = RolloutEngine(policy, backend="paddle")
    assert (engine.device, engine.dtype) == (accelerator["device"], dtype)
    engine.update_weights(policy)
    assert set(downloads) == {paddle.bool}  # whether each was finite
    downloads.clear()
    assert_on_policy(model, engine.generate(random_prompts([20, 3]), PARAMS), tolerance=0.15)
    assert set(downloads) == {paddle.float32}  # the sampler's summaries
    held = [*engine._backend._weights.values(), *engine._backend._cache]
    assert {(str(x.place), x.dtype) for x in held} == {(f"Place({accelerator['device']})", getattr(paddle, dtype))}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["qwen3", "ernie4_5_moe"])
def test_the_device_has_every_kernel(accelerator, request, family, dtype):
    """Where one is missing Paddle silently copies its inputs to the host, the whole cache if need be."""
    if request.config.getoption("gcu_plugin"):
        pytest.skip("the stand-in has few kernels")
    model = tiny_model(family)
    engine = RolloutEngine(model, dtype=dtype, **accelerator)
    with paddle.base.framework.flag_guard("FLAGS_enable_api_kernel_fallback", False), engine.generating(model):
        assert len(engine.generate(random_prompts([20, 3]), PARAMS)) == 4


def test_an_engine_on_the_cpu_reads_the_devices_tensors(accelerator, model):
    policy = Policy(model, "bfloat16")
    engine = RolloutEngine(policy, device="cpu")
    with engine.generating(policy):
        assert_on_policy(model, engine.generate(random_prompts([20, 3]), PARAMS))


def test_steps_have_as_many_rows_as_there_are_samples(accelerator, model, monkeypatch):
    rows, matmul = [], place.Place.matmul

    def record(self, left, right, transpose=False):
        if right.shape[0] == model.config.vocab_size:
            rows.append(left.shape[0])
        return matmul(self, left, right, transpose)

    monkeypatch.setattr(place.Place, "matmul", record)
    engine = RolloutEngine(model, **accelerator)
    with engine.generating(model):
        engine.generate([[5]], SamplingParams(n=3, max_tokens=[1, 4, 2], ignore_eos=True))
    assert rows == [3, 2, 1, 1]


def test_sleep_gives_the_memory_back_to_the_driver(accelerator):
    model = tiny_model("llama", intermediate_size=20_000)
    engine = RolloutEngine(model, **accelerator)
    engine.sleep()
    before = paddle.device.memory_reserved(engine.device)
    with engine.generating(model):
        engine.generate([[5, 6]], PARAMS)
        engine.sleep(keep_weights=True)
        assert paddle.device.memory_reserved(engine.device) - before < 1.5 * engine.memory().weights
    assert paddle.device.memory_reserved(engine.device) - before < 4 << 20


def test_a_plug_in_needs_a_limit(plugin, monkeypatch):
    monkeypatch.undo()  # the fixture's own limit
    with pytest.raises(RolloutError, match="gcu:1 has free: pass max_memory"):
        RolloutEngine(FAMILIES["llama"])
    assert RolloutEngine(FAMILIES["llama"], device="gcu", max_memory=1 << 30).device == "gcu:1"


@pytest.mark.parametrize("family", ["qwen3", "ernie4_5_moe"])
def test_half_precision_takes_only_kernels_that_enflame_has(plugin, family):
    model, core = tiny_model(family), paddle.base.core
    engine = RolloutEngine(model, dtype="float16", **plugin)
    core.clear_low_precision_op_list()
    with paddle.base.framework.flag_guard("FLAGS_low_precision_op_list", 3), engine.generating(model):
        engine.generate(random_prompts([20, 3]), SamplingParams(n=2, max_tokens=20, ignore_eos=True))
    # The counts are of float16, bfloat16, float32 and other calls.
    used = {name for name, counts in core.get_low_precision_op_list().items() if not counts.startswith("0,")}
    views = {"empty", "flatten_contiguous_range", "reshape", "slice", "transpose2"}
    assert used - views == {"cast", "gather", "matmul_v2", "scatter"}


def test_a_full_plug_in_is_a_clear_error_and_works_once_there_is_room(plugin, model):
    engine, trainers = RolloutEngine(model, **plugin), paddle.empty([3 << 27])
    with pytest.raises(DeviceMemoryError, match="more than gcu:1 has free"):
        engine.update_weights(model)
    del trainers  # into Paddle's cache
    with engine.generating(model):
        assert_on_policy(model, engine.generate([[5, 6]], PARAMS))


def test_growing_activations_do_not_fill_a_plug_in(plugin, model, monkeypatch):
    monkeypatch.setattr(place, "HEADROOM_BYTES", 4 << 20)
    engine = RolloutEngine(model, **plugin)
    with engine.generating(model):
        before = paddle.device.memory_reserved(engine.device)
        paddle.device.reset_max_memory_reserved(engine.device)
        engine.generate([[5]], SamplingParams(n=32, max_tokens=100, ignore_eos=True))
        assert paddle.device.max_memory_reserved(engine.device) - before < 2 * engine.memory().kv + (4 << 20)


def test_two_plug_in_devices_share_experts_with_no_all_to_all(plugin, tmp_path, monkeypatch):
    environment = ranks_launch._environment

    def launched(framework, rank, *rest):
        """With the cards in reverse order, so that neither is its process's rank."""
        xccl = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": "gcu", "FLAGS_selected_gcus": str(1 - rank)}
        return environment(framework, rank, *rest) | xccl

    monkeypatch.setattr(ranks_launch, "_environment", launched)
    scenarios = ["expert_parallel"]
    options = {"device": "gcu", "dtype": "float32", "max_memory": 1 << 28}
    faults = ranks_launch.launch(tmp_path, "paddle", 2, scenarios, options=options, exchange="collectives")
    assert not any(faults.values()), "".join(faults.values())
