"""The config of ERNIE 4.5 VL, in transformers' nested form or in the original checkpoint's flat one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollout.inputs.limits import MOST_LAYERS
from rollout.models.fields import Fields
from rollout.models.rope import plain_frequencies, rope_options
from rollout_kernels.interface.batch import Floats

_SECTION = "mrope_section"
_ROPE_FIELDS = ("rope_scaling", "rope_parameters")


class Vision(NamedTuple):
    depth: int
    width: int
    heads: int
    inner_size: int
    patch_values: int
    merge: int
    norm_eps: float
    frequencies: Floats  # of each of its two axes
    spatial_pairs: int
    placeholders: tuple[int, int]  # an image's token and a video's
    markers: tuple[tuple[int, int], tuple[int, int]]  # the tokens before and after each


def text_fields(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's fields, as a model without a tower has them."""
    text = Fields(raw).section("text_config").values
    fields = {**text, "tie_word_embeddings": raw.get("tie_word_embeddings", True)} if text else dict(raw)
    for name in _ROPE_FIELDS:
        fields[name] = {key: value for key, value in Fields(fields).section(name).values.items() if key != _SECTION}
    return fields


def read_vision(raw: Mapping[str, Any], head_dim: int) -> Vision:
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

    return Vision(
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
    match rope.get(_SECTION, [(pairs - time) // 2] * 2 + [time]):
        case [int(height), int(width), int(time)] if height == width >= 0 and 0 < time == pairs - 2 * height:
            text.require({"freq_allocation": time})
            return 2 * height
    raise rope.invalid(_SECTION, f"[height, width, time], with height equal to width and a sum of {pairs}")
