"""What a model that sees adds to the contract: its tower's ops and sizes, and the images in a step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollout_kernels.interface.batch import Clip
from rollout_kernels.interface.layers import Linear, Weight
from rollout_kernels.interface.sequence_table import Floats, Ints


class LayerNorm(NamedTuple):
    gain: Weight
    bias: Weight


class VisionOps(Protocol):
    """The tower's operations on an encoder batch. `hidden` is a float32 stream, and `inputs` are what GEMMs read.

    A GEMM whose weight is wider than a row of its inputs reads several adjacent rows as one. An op may overwrite
    its inputs, and any earlier result but the stream.
    """

    def patches(self) -> Any:
        """The pixels, as inputs."""

    def project(self, inputs: Any, linear: Linear) -> Any:
        """Start a stream, in place of the last."""

    def add_projection(self, hidden: Any, inputs: Any, linear: Linear) -> Any: ...

    def layer_norm(self, hidden: Any, norm: LayerNorm) -> Any: ...

    def attend(self, inputs: Any, qkv: Linear) -> Any:
        """Project to all queries, keys, then values, rotate channels (i, i + head_dim / 2), and attend in a frame."""

    def project_gelu(self, inputs: Any, linear: Linear, quick: bool) -> Any:
        """The quick GELU is x * sigmoid(1.702 * x)."""

    def pair_frames(self, inputs: Any) -> Any:
        """Take the rows that `VisionSpec.frame_pairs` lists."""

    def keep_features(self, hidden: Any, norm: Weight) -> None:
        """RMS norm, with the decoder's epsilon, and hold the result until the next encoder batch with clips."""


class VisionSpec(NamedTuple):
    """The tower is whole on every rank."""

    width: int
    heads: int
    inner_size: int
    patch_values: int
    merge: int  # a block is this many patches high and wide
    norm_eps: float
    frequencies: Floats  # [head_dim / 4], for a patch's row and again for its column
    spatial_pairs: int  # the decoder's first frequencies, which turn with height and width alternately, not with time
    forward: Callable[[VisionOps], None]

    def feature_count(self, clip: Clip) -> int:
        return clip.rows * clip.columns // self.merge**2

    def patch_angles(self, clips: Sequence[Clip]) -> Floats:
        """[patches, head_dim / 2]"""
        places = []
        for clip in clips:
            blocks = np.indices((clip.rows, clip.columns), np.float32).reshape(2, -1, self.merge, clip.columns)
            ordered = blocks.reshape(*blocks.shape[:3], -1, self.merge).transpose(1, 3, 2, 4, 0)
            places += [ordered.reshape(-1, 2, 1)] * clip.frames
        return (np.concatenate(places) * self.frequencies).reshape(-1, 2 * len(self.frequencies))

    def frame_pairs(self, clips: Sequence[Clip]) -> Ints:
        """For each feature its block in the first frame, then in the second. A still's are the same."""
        pairs, first = [], 0
        for clip in clips:
            count = self.feature_count(clip)
            pairs.append(first + np.arange(count)[:, None] + [0, count * (clip.frames - 1)])
            first += count * clip.frames
        return np.concatenate(pairs, dtype=np.int32).ravel()


def frame_sizes(clips: Sequence[Clip]) -> Ints:
    return np.array([clip.rows * clip.columns for clip in clips for _ in range(clip.frames)], np.int32)
