"""Rotary frequencies from a config, rounded in float32 as a trainer's are: an error in one grows with the position."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollout.errors import RolloutError
from rollout.models.config import Fields
from rollout_kernels.interface.layers import Rotary
from rollout_kernels.interface.sequence_table import Floats

ORIGINAL_CONTEXT = "original_max_position_embeddings"


class Rope(NamedTuple):
    theta: float
    frequencies: Floats
    context: int  # the positions that may be used
    scale: float = 1.0


def read_rotary(config: Fields, head_dim: int, default_theta: float, paddlenlp_type: str) -> tuple[Rotary, int]:
    """The rotation, and how many positions it serves."""
    options = rope_options(config)
    kind = _kind(config, options, paddlenlp_type)
    theta = _theta(config, options, default_theta)
    _check_one_section(config, default_theta)
    rope = Rope(theta, plain_frequencies(theta, head_dim), config.length("max_position_embeddings"))
    original = config.length(ORIGINAL_CONTEXT, options.length(ORIGINAL_CONTEXT, rope.context))
    rope = SCALINGS[kind](rope, options, original)
    return Rotary(rope.frequencies, rope.scale, interleaved=False), rope.context


def plain_frequencies(theta: float, channels: int) -> Floats:
    exponents = np.arange(0, channels, 2, dtype=np.float32) / channels
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def yarn_score_scale(config: Fields) -> float:
    """DeepSeek sharpens whole scores, besides what YaRN does to their rotated part."""
    options = rope_options(config)
    if not options.get("mscale_all_dim"):
        return 1.0
    return _magnitude(options.number("factor"), options.number("mscale_all_dim")) ** 2


def rope_options(config: Fields) -> Fields:
    # transformers 5 moved `rope_scaling` and `rope_theta` into `rope_parameters`. PaddleFormers saves all three.
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _type_of(options: Fields) -> tuple[str, Any]:
    field = "rope_type" if options.get("rope_type") else "type"
    return field, options.get(field, "default")


def _check_one_section(config: Fields, default_theta: float) -> None:
    """Given both, transformers drops all of `rope_parameters`, which is seldom what was meant."""
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if not scaling.values:
        return
    theta = scaling.get("rope_theta", config.get("rope_theta", default_theta))
    kept = {**parameters.values, **scaling.values} == {**scaling.values, **parameters.values}
    same_scaling = _type_of(parameters)[1] == _type_of(scaling)[1] and kept
    if parameters.get("rope_theta", theta) != theta or not (same_scaling or _type_of(parameters)[1] == "default"):
        raise RolloutError(
            f"config fields rope_scaling={scaling.values!r:.200} and rope_parameters={parameters.values!r:.200} "
            "disagree, and transformers would drop the second, rope_theta included: merge them into rope_parameters"
        )


def _kind(config: Fields, options: Fields, paddlenlp_type: str) -> str:
    field, kind = _type_of(options)
    if not isinstance(kind, str) or kind not in SCALINGS:
        raise options.unsupported(field, f"the rope types are {', '.join(SCALINGS)}")
    for fields in (config, options):
        if fields.number("partial_rotary_factor", 1.0) != 1:
            raise fields.unsupported("partial_rotary_factor")
    if config.library == "paddlenlp" and kind not in ("default", paddlenlp_type):
        raise options.unsupported(field, "PaddleNLP ignores it, so its logprobs would differ from the engine's")
    return kind


def _theta(config: Fields, options: Fields, default: float) -> float:
    """Libraries disagree on which place wins, so two different values are an error."""
    places = (config, options, config.section("rope_parameters"))
    stated = {f"{at.prefix}rope_theta": at.number("rope_theta", above=1) for at in places if "rope_theta" in at}
    if len(set(stated.values())) > 1:
        raise RolloutError(f"config fields disagree: {stated}. Set each to the value that the model was trained with")
    return next(iter(stated.values()), default)


def _llama3(rope: Rope, options: Fields, original: int) -> Rope:
    low = options.number("low_freq_factor")
    high = options.number("high_freq_factor", above=low)
    turns = original / (2 * math.pi / rope.frequencies)
    return _slow_down(rope, options.number("factor"), kept=(turns - low) / (high - low))


def _yarn(rope: Rope, options: Fields, original: int) -> Rope:
    factor = options.number("factor", rope.context / original)
    pairs = len(rope.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(rope.theta)

    first, last = pair_that_turns(options.number("beta_fast", 32)), pair_that_turns(options.number("beta_slow", 1))
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)
    scale = _magnitude(factor, 1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        scale = _magnitude(factor, options.number("mscale")) / _magnitude(factor, options.number("mscale_all_dim"))
    return _slow_down(rope, factor, kept=1 - ramp)._replace(
        scale=options.number("attention_factor", scale), context=max(rope.context, round(original * factor))
    )


def _magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _slow_down(rope: Rope, factor: float, kept: np.ndarray) -> Rope:
    """Each frequency stays where `kept` is 1 or more, is divided by `factor` at 0 or less, and is blended between."""
    kept = kept.clip(0, 1)
    blend = (1 - kept) * rope.frequencies / factor + kept * rope.frequencies
    return rope._replace(frequencies=blend.astype(np.float32))


# Each takes the context before scaling, and as in transformers ignores options that it does not know.
SCALINGS: dict[str, Callable[[Rope, Fields, int], Rope]] = {
    "default": lambda rope, *_: rope,
    "dynamic": lambda rope, *_: rope,  # it begins only beyond the context
    "linear": lambda rope, options, _: rope._replace(frequencies=rope.frequencies / options.number("factor")),
    "llama3": _llama3,
    "yarn": _yarn,
}
