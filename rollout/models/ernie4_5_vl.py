"""ERNIE 4.5 VL, with transformers' nested config and names, or with the original checkpoint's flat ones."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from rollout.inputs.limits import MOST_LAYERS
from rollout.models.config import Fields, ModelConfig
from rollout.models.ernie4_5 import ERNIE_MOE, read_ernie_moe
from rollout.models.family import Alias
from rollout.models.rope import plain_frequencies, rope_options
from rollout.models.vision import VisionConfig
from rollout_kernels.interface.layers import Linear, Weight
from rollout_kernels.interface.vision import LayerNorm, VisionOps, VisionSpec

_MROPE = "mrope_section"
_MOE_MODULES = "mlp.text_moe", "mlp.vision_moe"


class VisionBlock(NamedTuple):
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear


class PatchMerger(NamedTuple):
    """An MLP and a norm that merge adjacent patches, or two frames, into one row."""

    first: Linear
    second: Linear
    norm: LayerNorm

    def __call__(self, ops: VisionOps, inputs: object) -> object:
        return ops.layer_norm(ops.project(ops.project_gelu(inputs, self.first, quick=False), self.second), self.norm)


class VisionTower:
    """The ViT and its resampler, under transformers' names. `declare(name, *shape)` makes a replicated weight."""

    def __init__(self, config: VisionConfig, hidden_size: int, declare: Callable[..., Weight]) -> None:
        self._config, self._declare = config, declare
        width, merged_width = config.width, config.width * config.merge**2
        self._embedding = Linear(declare("vision_tower.patch_embed.proj.weight", width, config.patch_values))
        self._blocks = [self._block(f"vision_tower.blocks.{index}") for index in range(config.depth)]
        self._last_norm = self._norm("vision_tower.ln", width)
        self._spatial = self._merger("resampler_model.spatial_linear", merged_width, merged_width)
        self._temporal = self._merger("resampler_model.temporal_linear", merged_width, 2 * merged_width)
        self._output = self._linear("resampler_model.mlp", hidden_size, merged_width)
        self._output_norm = declare("resampler_model.after_norm.weight", hidden_size)

    @property
    def spec(self) -> VisionSpec:
        config = self._config
        sizes = config.width, config.heads, config.inner_size, config.patch_values, config.merge
        return VisionSpec(*sizes, config.norm_eps, config.frequencies, config.spatial_pairs, self.forward)

    def forward(self, ops: VisionOps) -> None:
        hidden = ops.project(ops.patches(), self._embedding)
        for block in self._blocks:
            attended = ops.attend(ops.layer_norm(hidden, block.attention_norm), block.qkv)
            hidden = ops.add_projection(hidden, attended, block.output)
            inner = ops.project_gelu(ops.layer_norm(hidden, block.mlp_norm), block.up, quick=True)
            hidden = ops.add_projection(hidden, inner, block.down)
        spatial = self._spatial(ops, ops.layer_norm(hidden, self._last_norm))
        merged = self._temporal(ops, ops.pair_frames(spatial))
        ops.keep_features(ops.project(merged, self._output), self._output_norm)

    def _block(self, name: str) -> VisionBlock:
        width, inner = self._config.width, self._config.inner_size
        return VisionBlock(
            self._norm(f"{name}.norm1", width),
            self._linear(f"{name}.attn.qkv", 3 * width, width),
            self._linear(f"{name}.attn.proj", width, width),
            self._norm(f"{name}.norm2", width),
            self._linear(f"{name}.mlp.fc1", inner, width),
            self._linear(f"{name}.mlp.fc2", width, inner),
        )

    def _merger(self, name: str, width: int, inputs: int) -> PatchMerger:
        first, second = self._linear(f"{name}.fc1", width, inputs), self._linear(f"{name}.fc2", width, width)
        return PatchMerger(first, second, self._norm(f"{name}.ln", width))

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return Linear(self._declare(f"{name}.weight", outputs, inputs), self._declare(f"{name}.bias", outputs))

    def _norm(self, name: str, width: int) -> LayerNorm:
        return LayerNorm(self._declare(f"{name}.weight", width), self._declare(f"{name}.bias", width))


def _text_fields(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's fields, as a model without a tower has them."""
    text = Fields(raw).section("text_config").values
    fields = {**text, "tie_word_embeddings": raw.get("tie_word_embeddings", True)} if text else dict(raw)
    for name in "rope_scaling", "rope_parameters":
        fields[name] = {key: value for key, value in Fields(fields).section(name).values.items() if key != _MROPE}
    return fields


def _read_vision(raw: Mapping[str, Any], head_dim: int) -> VisionConfig:
    """`head_dim` is the decoder's."""
    top = Fields(raw)
    tower = top.section("vision_config")
    rope = tower.section("rope_parameters")
    merge = tower.count("spatial_merge_size", 2)
    top.require({"spatial_conv_size": merge, "temporal_conv_size": 2, "use_temporal_conv": True, "rope_3d": True})
    tower.require({"hidden_act": "quick_gelu", "temporal_merge_size": 2})
    rope.require({"rope_type": "axial"})
    width, heads = tower.count("hidden_size", 1280), tower.count(tower.first_of("num_attention_heads", "num_heads"), 16)
    if width % (4 * heads):
        raise tower.invalid("hidden_size", f"a multiple of 4 times the tower's {heads} heads")
    inner_size = int(width * tower.number("mlp_ratio")) if "mlp_ratio" in tower else 5120

    def token(name: str, default: int) -> int:
        return top.count(name, default, least=0)

    return VisionConfig(
        depth=tower.count("depth", 32, most=MOST_LAYERS),
        width=width,
        heads=heads,
        inner_size=tower.count("intermediate_size", inner_size),
        patch_values=tower.count("in_channels", 3) * tower.count("patch_size", 14) ** 2,
        merge=merge,
        norm_eps=tower.number("rms_norm_eps", 1e-6),
        frequencies=plain_frequencies(rope.number("rope_theta", 10_000, above=1), width // heads // 2),
        spatial_pairs=_spatial_pairs(top.section("text_config") if "text_config" in top else top, head_dim // 2),
        placeholders=(token(top.first_of("image_token_id", "im_patch_id"), 100295), token("video_token_id", 103367)),
        markers=(
            (token("image_start_token_id", 101304), token("image_end_token_id", 101305)),
            (token("video_start_token_id", 101306), token("video_end_token_id", 101307)),
        ),
    )


def _spatial_pairs(text: Fields, pairs: int) -> int:
    rope = rope_options(text)
    if rope.get(kind := rope.first_of("rope_type", "type"), "default") != "default":
        raise rope.unsupported(kind, "3D positions take the default rope only")
    time = text.count("freq_allocation", 20)  # PaddleFormers reads this instead of the sections
    match rope.get(_MROPE, [(pairs - time) // 2] * 2 + [time]):
        case [int(height), int(width), int(time)] if height == width >= 0 and 0 < time == pairs - 2 * height:
            text.require({"freq_allocation": time})
            return 2 * height
    raise rope.invalid(_MROPE, f"[height, width, time], with height equal to width and a sum of {pairs}")


def _with_moe(config: ModelConfig, fields: Fields) -> ModelConfig:
    """Some fields are pairs: the text experts' value, and the image experts'."""
    names = "moe_intermediate_size", "moe_num_experts", "moe_layer_start_index", "moe_layer_end_index"
    pairs = {name: value for name in names if isinstance(value := fields.get(name), list | tuple) and len(value) == 2}
    if names[0] not in pairs:
        raise fields.invalid(names[0], "[a text expert's, an image expert's]")
    halves = ({name: pair[half] for name, pair in pairs.items()} for half in range(2))
    text, image = (read_ernie_moe(Fields({**fields.values, **half}), config.layers) for half in halves)
    if (text.experts, text.layer_ids) != (image.experts, image.layer_ids):
        name = names[1] if text.experts != image.experts else names[2]
        raise fields.unsupported(name, "text and images must have as many experts, in the same layers")
    if "mlp_layer_types" in fields:
        kinds = fields.get("mlp_layer_types")
        if not isinstance(kinds, list | tuple) or len(kinds) < config.layers:
            raise fields.invalid("mlp_layer_types", f'"dense" or "sparse" for each of the {config.layers} layers')
        text = text._replace(layer_ids=frozenset(layer for layer in range(config.layers) if kinds[layer] == "sparse"))
    return replace(config, moe=text._replace(image_expert_size=image.expert_size))


def _aliases(config: ModelConfig) -> Iterator[Alias]:
    """The original checkpoint has one MoE module for both modalities, and numbers the image experts last."""
    if not (moe := config.moe):
        return
    for layer in moe.layer_ids:
        joint, text, image = (f"layers.{layer}.{module}" for module in ("mlp", *_MOE_MODULES))
        for own, first, router in (text, 0, "weight"), (image, moe.experts, "weight_1"):
            yield Alias(f"{joint}.gate.{router}", f"{own}.gate.weight", transposed=True)
            for expert, part in product(range(moe.experts), ("gate_proj", "up_proj", "gate_up_proj", "down_proj")):
                yield Alias(f"{joint}.experts.{first + expert}.{part}.weight", f"{own}.experts.{expert}.{part}.weight")
        bias = "gate.moe_statics.e_score_correction_bias"
        yield Alias(f"{joint}.{bias}", f"{text}.{bias}", second_row=f"{image}.{bias}")


ERNIE_VL = ERNIE_MOE.but(
    {"moe_intermediate_size": [1536, 512]},
    # A hard gate is one that lets a token choose only among its own modality's experts.
    only={**ERNIE_MOE.only, "moe_use_hard_gate": True, "moe_use_token_type_bias": False, "mm_vocab_size": 0},
    extend=_with_moe,
    renames={"vision_model.": "vision_tower."}
    | {
        f"{merger}_linear.{number}.": f"{merger}_linear.{module}."
        for merger in ("spatial", "temporal")
        for number, module in ((0, "fc1"), (2, "fc2"), (3, "ln"))
    },
    aliases=_aliases,
    moe_modules=_MOE_MODULES,
    text_fields=_text_fields,
    read_vision=_read_vision,
    tower=VisionTower,
)
