"""The vision tower and its resampler, wired from ops."""

from collections.abc import Callable
from typing import NamedTuple

from rollout.models.vision import Vision
from rollout_kernels.interface.layers import Linear, Weight
from rollout_kernels.interface.vision import LayerNorm, VisionOps, VisionSpec


class Block(NamedTuple):
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear


class Merger(NamedTuple):
    """Makes one row of several."""

    first: Linear
    second: Linear
    norm: LayerNorm

    def __call__(self, ops: VisionOps, inputs: object) -> object:
        return ops.layer_norm(ops.project(ops.project_gelu(inputs, self.first, quick=False), self.second), self.norm)


class Tower:
    """`declare(name, *shape)` makes a weight that every rank holds whole. The names are transformers'."""

    def __init__(self, config: Vision, hidden_size: int, declare: Callable[..., Weight]) -> None:
        self._config, self._declare = config, declare
        width, block_width = config.width, config.width * config.merge**2
        self._embedding = Linear(declare("vision_tower.patch_embed.proj.weight", width, config.patch_values))
        self._blocks = [self._block(f"vision_tower.blocks.{index}") for index in range(config.depth)]
        self._last_norm = self._norm("vision_tower.ln", width)
        self._spatial = self._merger("resampler_model.spatial_linear", block_width, block_width)
        self._temporal = self._merger("resampler_model.temporal_linear", block_width, 2 * block_width)
        self._output = self._linear("resampler_model.mlp", hidden_size, block_width)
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
        blocks = self._spatial(ops, ops.layer_norm(hidden, self._last_norm))
        merged = self._temporal(ops, ops.pair_frames(blocks))
        ops.keep_features(ops.project(merged, self._output), self._output_norm)

    def _block(self, name: str) -> Block:
        width, inner = self._config.width, self._config.inner_size
        return Block(
            self._norm(f"{name}.norm1", width),
            self._linear(f"{name}.attn.qkv", 3 * width, width),
            self._linear(f"{name}.attn.proj", width, width),
            self._norm(f"{name}.norm2", width),
            self._linear(f"{name}.mlp.fc1", inner, width),
            self._linear(f"{name}.mlp.fc2", width, inner),
        )

    def _merger(self, name: str, width: int, inputs: int) -> Merger:
        first, second = self._linear(f"{name}.fc1", width, inputs), self._linear(f"{name}.fc2", width, width)
        return Merger(first, second, self._norm(f"{name}.ln", width))

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        return Linear(self._declare(f"{name}.weight", outputs, inputs), self._declare(f"{name}.bias", outputs))

    def _norm(self, name: str, width: int) -> LayerNorm:
        return LayerNorm(self._declare(f"{name}.weight", width), self._declare(f"{name}.bias", width))
