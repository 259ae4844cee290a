"""The config of a vision tower, and the tokens that stand for images in a prompt."""

from typing import NamedTuple

from rollout_kernels.interface.sequence_table import Floats


class VisionConfig(NamedTuple):
    depth: int
    width: int
    heads: int
    inner_size: int
    patch_values: int
    merge: int
    norm_eps: float
    frequencies: Floats  # rotary, of each of a patch's two axes
    spatial_pairs: int
    placeholders: tuple[int, int]  # an image's token and a video's
    markers: tuple[tuple[int, int], tuple[int, int]]  # the tokens before and after each
