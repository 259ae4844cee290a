"""The config of a live model's forward pass. Its modules copied their settings from its config when they were built,
and either may have been changed since."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rollout.errors import RolloutError
from rollout.models.config import Fields, ModelConfig
from rollout.models.hyperparameters import agree
from rollout.models.registry import FAMILIES, parse_config
from rollout_kernels.frameworks import Framework, framework_of
from rollout_kernels.frameworks.policy import children_of, find_policy
from rollout_kernels.frameworks.views import TensorView
from rollout_kernels.interface.sequence_table import Floats

# A module's attribute, and the setting that it holds. Most settings are named as fields of a config.
_BACKBONE = {"embedding_multiplier": "embedding_multiplier"}
_LAYER = {"residual_multiplier": "residual_multiplier"}
_ATTENTION = {"scaling": "attention scale", "softmax_scale": "attention scale"}
_ATTENTION |= {name: name for name in ("head_dim", "num_key_value_groups", "is_causal", "sliding_window")}
_ROUTER = {"top_k": "num_experts_per_tok", "num_group": "n_group", "norm_min": "moe_norm_min"}
_ROUTER |= {name: name for name in ("norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group")}
_NORMS = dict.fromkeys(("norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"), "rms_norm_eps")
_NORMS |= dict.fromkeys(("q_a_layernorm", "kv_a_layernorm"), "latent norm epsilon")
_SUBMODULES = {"self_attn", "mlp", "block_sparse_moe", "text_moe", "vision_moe", "experts", "shared_experts"}
# The child in which torch.compile, activation checkpointing, FSDP1 and PEFT keep the module that they wrap.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer"}


class LiveModel:
    """Raises `RolloutError` for a wrapper with several policies, and for a forward pass that the engine lacks."""

    def __init__(self, root: Any) -> None:
        framework = framework_of(root)
        assert framework
        self._framework: Framework = framework
        try:
            policy = find_policy(root)
        except TypeError as error:
            raise RolloutError(str(error)) from None
        self.model, self._backbone = policy.model, policy.backbone
        self.config_object = _find_config((*policy.modules, *policy.wrappers[::-1]))  # None if it has none
        self._embedding = children_of(self._backbone).get("embed_tokens")

    def padding_idx(self) -> int | None:
        """A Paddle embedding's `padding_idx`, which gives zeros. PyTorch's only stops that row's gradient."""
        token = getattr(self._embedding, "_padding_idx", None)
        return None if token is None else int(token) % _unwrapped(self._embedding).weight.shape[0]

    def first_matrix(self) -> TensorView | None:
        """It shows the model's dtype and device. Not any parameter: mixed precision keeps norms in float32."""
        return self._view(next((tensor for tensor in self.model.parameters() if tensor.ndim == 2), None))

    def config(self) -> ModelConfig:
        raw = fields_of(self.config_object)
        text = Fields(raw).section("text_config").values
        fields = Fields(text or raw)
        layers = list(children_of(stack).values()) if (stack := children_of(self._backbone).get("layers")) else []
        used = layers[: self._layers_in_use(fields, len(layers))]
        settings = self._settings(used)
        changes = settings | self._sizes(used, settings)
        if "inv_freq" in settings and "rope_theta" in fields.section("rope_parameters"):
            changes["rope_theta"] = None  # transformers 5 does not read it there, so it is no conflict
        # transformers' Qwen3 MoE masks by its config's window, whatever use_sliding_window has become.
        if "sliding_window" in settings or (raw["model_type"], fields.library) == ("qwen3_moe", "transformers"):
            changes |= {"use_sliding_window": True, "max_window_layers": 0, "layer_types": None}
        config = parse_config({**raw, "text_config": {**text, **changes}} if text else {**raw, **changes})
        return replace(
            _with_settings(config, Fields(settings)),
            tied_embeddings=self._is_tied(config.tied_embeddings),
            prediction_layers=max(config.prediction_layers, len(layers) - len(used)),
            padding_idx=self.padding_idx(),
        )

    def _layers_in_use(self, fields: Fields, built: int) -> int:
        """transformers stops at its config's number. Paddle's libraries run all but the prediction layers."""
        runs_all = self._framework.LAYOUT == "paddle" and not fields.get("num_nextn_predict_layers")
        return built if runs_all or not built else fields.count("num_hidden_layers")

    def _settings(self, layers: list[Any]) -> dict[str, Any]:
        """The settings that the modules keep as attributes. A config has one value of each for all layers."""
        found: dict[str, tuple[str, Any]] = {}
        places = [("the model", self._read(self._backbone, _BACKBONE))]
        places += [(f"layer {index}", self._read(layer, _LAYER)) for index, layer in enumerate(layers)]
        for where, pairs in places:
            for name, value in pairs:
                first, expected = found.setdefault(name, (where, value))
                if value != expected:
                    raise RolloutError(
                        f"{name} is {expected!r:.80} in {first} but {value!r:.80} in {where}, and the engine takes "
                        "one value for all modules"
                    )
        settings = {name: value for name, (_, value) in found.items()}
        for child in ("rotary_emb", "rotary_pos_emb"):  # transformers renamed it
            if rotary := _descendant(self.model, "model", "vision_tower", child):
                settings |= {f"vision {name}": value for name, value in self._read_rotary(rotary)}
        return settings

    def _read(self, module: Any, attributes: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        """The settings in a module and its children. Skips projections and single experts, which are most modules."""
        module = _unwrapped(module)
        own, children = vars(module), children_of(module)
        if router := children.get("gate") or children.get("router"):
            own, attributes = own | vars(_unwrapped(router)), _ROUTER  # some blocks keep a copy that they do not use
        for name in attributes.keys() & own.keys():
            if own[name] is not None:
                yield attributes[name], own[name]
        if activation := children.get("act_fn") or own.get("act_fn"):
            name = getattr(activation, "__name__", type(activation).__name__)
            yield "hidden_act", "silu" if name.lower().startswith(("silu", "swish", "swiglu")) else name
        for name, child in children.items() if "0" not in children else ():
            if name in _NORMS:
                if (epsilon := getattr(child, "variance_epsilon", None) or getattr(child, "eps", None)) is not None:
                    yield _NORMS[name], epsilon
            elif name in _SUBMODULES and child is not None:
                yield from self._read(child, _ATTENTION if name == "self_attn" else {})
            elif name == "rotary_emb":
                yield from self._read_rotary(_unwrapped(child))

    def _read_rotary(self, rotary: Any) -> Iterator[tuple[str, Any]]:
        if hasattr(rotary, "cos_cached"):  # PaddleNLP looks angles up in tables, which a cast of inv_freq leaves right
            yield "rope_theta", rotary.base
            return
        kind = getattr(rotary, "rope_type", None)
        if kind == "longrope":
            raise RolloutError("the model's rope_type is longrope, which the engine does not implement")
        # Dynamic scaling goes back to these for any sequence within the context.
        buffer = getattr(rotary, "original_inv_freq" if kind == "dynamic" else "inv_freq", None)
        if self._view(buffer):
            frequencies = self._framework.to_numpy(self._framework.local_part(buffer)).tolist()
            if sections := getattr(rotary, "mrope_section", None):  # ERNIE 4.5 VL puts the height's before the width's
                height, spatial = sections[0], sections[0] + sections[1]
                frequencies[0:spatial:2], frequencies[1:spatial:2] = frequencies[:height], frequencies[height:spatial]
            yield "inv_freq", frequencies
            yield "attention_scaling", getattr(rotary, "attention_scaling", 1.0)

    def _sizes(self, layers: list[Any], settings: Mapping[str, Any]) -> dict[str, int]:
        """The config's sizes as the first matrices show them. An update checks the shapes of all."""
        sizes = {"num_hidden_layers": len(layers)} if layers else {}
        if table := _whole_shape(self._embedding):
            sizes["vocab_size"], sizes["hidden_size"] = table
        inputs = 0 if self._framework.LAYOUT == "paddle" else 1
        output = _whole_shape(_descendant(layers[0], "self_attn", "o_proj")) if layers else None
        if output and "head_dim" in settings and "num_key_value_groups" in settings:
            sizes["num_attention_heads"] = heads = output[inputs] // Fields(settings).count("head_dim")
            sizes["num_key_value_heads"] = heads // Fields(settings).count("num_key_value_groups")
        dense = next(filter(None, (_descendant(layer, "mlp", "down_proj") for layer in layers)), None)
        if down := _whole_shape(dense):
            sizes["intermediate_size"] = down[inputs]
        return sizes

    def _is_tied(self, stated: bool) -> bool:
        ends = self._embedding, children_of(self.model).get("lm_head")
        if None in ends:
            return stated
        # PEFT's adapter on either, or its trained copy of one, parts the two.
        if any(hasattr(end, "base_layer") or hasattr(end, "modules_to_save") for end in ends):
            return False
        table, head = (getattr(end, "weight", None) for end in ends)
        if table is None or head is None:  # FSDP1 has taken them
            return stated
        if table is head or not stated:
            return table is head
        first, second = self._view(table), self._view(head)
        return first[:-1] == second[:-1] if first and second else table.ndim != 2

    def _view(self, tensor: Any) -> TensorView | None:
        try:
            return None if tensor is None else self._framework.view(self._framework.local_part(tensor))
        except TypeError:  # it has no memory yet, as on the meta device
            return None


def fields_of(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else config.to_dict()


def _find_config(modules: tuple[Any, ...]) -> Any:
    """A wrapper may have a config of its own, as does a PaddleFleet model beside the one that it saves."""
    configs = (getattr(module, name, None) for module in modules for name in ("config_to_save", "config"))
    unknown = None
    for config in configs:
        family = config.get("model_type") if isinstance(config, Mapping) else getattr(config, "model_type", None)
        if isinstance(family, str) and (isinstance(config, Mapping) or hasattr(config, "to_dict")):
            if family in FAMILIES:
                return config
            unknown = unknown or config
    return unknown


def _with_settings(config: ModelConfig, settings: Fields) -> ModelConfig:
    """Adds the settings that no field of a config can state. Where one differs only in its last bits the config's
    stays, so that engines built from the model and from its files are the same."""

    def number(name: str, stated: float, unit: float = 1.0) -> float:
        value = settings.number(name) * unit if name in settings else stated
        return stated if agree(stated, value) else value

    def frequencies(name: str, stated: Floats) -> Floats:
        values = np.asarray(settings.get(name, stated), np.float32)
        if values.shape != stated.shape or not np.isfinite(values).all():
            raise RolloutError(f"the model's {name} must be {len(stated)} finite numbers, not {values.tolist()!r:.80}")
        return stated if agree(stated.tolist(), values) else values

    rotary, mla, vision = config.rotary, config.mla, config.vision
    query_size = config.head_dim + (mla.key_dim if mla else 0)
    inv_freq = frequencies("inv_freq", rotary.frequencies)
    return replace(
        config,
        norm_eps=number("rms_norm_eps", config.norm_eps),
        rotary=replace(rotary, frequencies=inv_freq, scale=number("attention_scaling", rotary.scale)),
        scales=config.scales._replace(attention=number("attention scale", config.scales.attention, query_size**0.5)),
        mla=mla and mla._replace(norm_eps=number("latent norm epsilon", mla.norm_eps)),
        vision=vision and vision._replace(frequencies=frequencies("vision inv_freq", vision.frequencies)),
    )


def _unwrapped(module: Any) -> Any:
    while wrapped := _WRAPPED.intersection(children := children_of(module)):
        module = children[wrapped.pop()]
    return module


def _descendant(module: Any, *names: str) -> Any:
    for name in names:
        if (module := children_of(_unwrapped(module)).get(name)) is None:
            break
    return module


def _whole_shape(module: Any) -> tuple[int, int] | None:
    """The shape of a module's matrix, unless a trainer has flattened or split that."""
    weight: Any = getattr(module, "weight", None)
    is_whole = getattr(weight, "ndim", 0) == 2 and not hasattr(weight, "split_axis")
    return (weight.shape[0], weight.shape[1]) if is_whole else None
