"""The vision tower's operations. Activations are float32."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.interface.batch import Clip
from rollout_kernels.interface.layers import Linear, Weight
from rollout_kernels.interface.vision import LayerNorm, VisionSpec, frame_sizes
from rollout_kernels.paddle.runtime.place import Place


class Encoding:
    """Implements `VisionOps`, with the decoder's projection and RMS norm."""

    features: Tensor  # set by `keep_features`

    def __init__(
        self,
        spec: VisionSpec,
        place: Place,
        weights: Mapping[Weight, Tensor],
        project: Callable[[Tensor, Linear], Tensor],
        rms_norm: Callable[[Tensor, Weight], Tensor],
        clips: Sequence[Clip],
    ) -> None:
        self._spec, self._place, self._weights, self._clips = spec, place, weights, clips
        self._project, self._rms_norm = project, rms_norm
        angles = spec.patch_angles(clips)
        cos, sin = np.cos(angles), np.sin(angles)
        self._cos, self._sin = place.upload(np.hstack([cos, cos])), place.upload(np.hstack([-sin, sin]))

    def patches(self) -> Tensor:
        return self._place.upload(np.concatenate([clip.pixels for clip in self._clips]))

    def project(self, inputs: Tensor, linear: Linear) -> Tensor:
        return self._project(inputs.reshape([-1, linear.weight.shape[1]]), linear)

    def add_projection(self, hidden: Tensor, inputs: Tensor, linear: Linear) -> Tensor:
        return hidden + self.project(inputs, linear)

    def layer_norm(self, hidden: Tensor, norm: LayerNorm) -> Tensor:
        gain, bias = (self._place.cast(self._weights[weight], "float32") for weight in norm)
        centred = hidden - hidden.mean(-1, keepdim=True)
        return centred * ((centred * centred).mean(-1, keepdim=True) + self._spec.norm_eps).rsqrt() * gain + bias

    def attend(self, inputs: Tensor, qkv: Linear) -> Tensor:
        place, heads, head_dim = self._place, self._spec.heads, self._spec.width // self._spec.heads
        queries, keys, values = (
            self.project(inputs, qkv).reshape([-1, 3 * heads, head_dim]).transpose([1, 0, 2]).split(3)
        )
        queries, keys = (part * self._cos + part.roll(head_dim // 2, axis=-1) * self._sin for part in (queries, keys))
        queries = queries * head_dim**-0.5
        results, start = [], 0
        for size in frame_sizes(self._clips).tolist():
            end, step = start + size, max(place.tile_bytes // (4 * heads * size), 64)
            own_keys, own_values = keys[:, start:end], values[:, start:end]
            for first in range(start, end, step):
                scores = place.matmul(queries[:, first : min(first + step, end)], own_keys, transpose=True)
                results.append(place.matmul(paddle.nn.functional.softmax(scores), own_values))
            start = end
        return paddle.concat(results, axis=1).transpose([1, 0, 2]).reshape(inputs.shape)

    def project_gelu(self, inputs: Tensor, linear: Linear, quick: bool) -> Tensor:
        values = self.project(inputs, linear)
        return values * (1.702 * values).sigmoid() if quick else paddle.nn.functional.gelu(values)

    def pair_frames(self, inputs: Tensor) -> Tensor:
        return inputs.gather(self._place.upload(self._spec.frame_pairs(self._clips)))

    def keep_features(self, hidden: Tensor, norm: Weight) -> None:
        self.features = self._rms_norm(hidden, norm)
