"""The decoder. Every family is this wiring, with the features that its config turns on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from rollout.errors import RolloutError
from rollout.inputs.limits import WIDEST_MATRIX
from rollout.models.config import ModelConfig
from rollout.models.moe import MoEConfig
from rollout.models.sharding import (
    ShardRange,
    ShardSpec,
    held_channels,
    held_expert_channels,
    held_experts,
    held_heads,
    whole,
)
from rollout.models.tower import Tower
from rollout_kernels.frameworks.views import FP8
from rollout_kernels.interface.layers import FP8_BLOCK, Linear, MLAConfig, MLAWeights, MoEWeights, Routing, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ops import Ops
from rollout_kernels.interface.ranks import Ranks

TEXT_EXPERTS, IMAGE_EXPERTS = "text_moe", "vision_moe"  # the modules of a layer that has both


class Layer(NamedTuple):
    attention_norm: Weight
    attention: tuple[Linear, tuple[Weight, Weight] | None] | MLAWeights  # or else its qkv and its head norms
    output: Linear
    mlp_norm: Weight
    mlp: tuple[Linear, Linear] | MoEWeights  # a dense one is its gate_up and its down


class Decoder:
    """One rank's part of a model. Raises `RolloutError` if the model cannot be spread over those ranks.

    Weights have transformers' names without `model.`; `qkv_proj` and `gate_up_proj` stack their parts' rows.
    """

    def __init__(self, config: ModelConfig, ranks: Ranks, quantization: str | None = None) -> None:
        if quantization not in (None, "fp8"):
            raise RolloutError(f"quantization must be 'fp8' or None, not {quantization!r}")
        self.config, self.ranks, self.quantization = config, ranks, quantization
        self.shard_specs: dict[Weight, ShardSpec] = {}
        self._heads, self._kv_heads = held_heads(config, ranks.tensor)
        self._experts = held_experts(config, ranks)
        self._hidden = whole(config.hidden_size)
        self._widest_mlp = self._widest_expert = 0
        table = (config.vocab_size, config.hidden_size)
        self.embedding = self._whole("embed_tokens.weight", *table)
        self.layers = [self._layer(index) for index in range(config.layers)]
        self.norm = self._whole("norm.weight", config.hidden_size)
        self.head = self.embedding if config.tied_embeddings else self._whole("lm_head.weight", *table)
        # Last, as a backend stores weights in this order and reads ahead, and decoding uses none of these.
        self.tower = Tower(config.vision, config.hidden_size, self._whole) if config.vision else None
        self.image_experts = {}
        if (moe := config.moe) and moe.image_expert_size:
            for index in sorted(moe.layers):
                name = f"layers.{index}.mlp.{IMAGE_EXPERTS}"
                self.image_experts[index] = self._routed(name, moe, moe.image_expert_size)

    @property
    def weights(self) -> list[Weight]:
        return list(self.shard_specs)

    @property
    def routing(self) -> Routing | None:
        if not (moe := self.config.moe):
            return None
        layers = sum(isinstance(layer.mlp, MoEWeights) for layer in self.layers)
        rule = moe.sigmoid, moe.groups, moe.top_groups, moe.scale
        return Routing(moe.experts, moe.top_k, moe.normalize, self._widest_expert, layers, *rule)

    def spec(self, dtype: str, vocab_limit: int, max_pages: int) -> ModelSpec:
        config = self.config
        return ModelSpec(
            dtype=dtype,
            layers=config.layers,
            hidden_size=config.hidden_size,
            intermediate_size=self._widest_mlp,
            heads=self._heads.size,
            kv_heads=self._kv_heads.size,
            head_dim=config.head_dim,
            vocab_size=config.vocab_size,
            vocab_limit=vocab_limit,
            max_pages=max_pages,
            norm_eps=config.norm_eps,
            rotary=config.rotary,
            weights=self.weights,
            forward=self.forward,
            routing=self.routing,
            scales=config.scales,
            blank_token=config.blank_token,
            mla=config.mla,
            quantization=self.quantization,
            vision=self.tower.spec if self.tower else None,
        )

    def forward(self, ops: Ops) -> None:
        hidden = ops.embed(self.embedding)
        if ops.has_images:
            hidden = ops.place_images(hidden)
        for index, layer in enumerate(self.layers):
            if isinstance(attention := layer.attention, MLAWeights):
                queries = ops.project_mla(hidden, layer.attention_norm, attention, index)
            else:
                queries = ops.project_qkv(hidden, layer.attention_norm, *attention, index)
            if layer is self.layers[-1] and not ops.runs_last_layer:
                return
            attended = ops.attend(queries, index)
            if isinstance(attention, MLAWeights):
                attended = ops.expand_values(attended, attention.up)
            hidden = ops.add_projection(hidden, attended, layer.output)
            if isinstance(layer.mlp, MoEWeights):
                image_experts = self.image_experts[index] if ops.has_images else None
                hidden = ops.add_experts(hidden, layer.mlp_norm, layer.mlp, image_experts)
            else:
                gate_up, down = layer.mlp
                hidden = ops.add_projection(hidden, ops.project_gated(hidden, layer.mlp_norm, gate_up), down)
        if ops.decoding:
            ops.sample(hidden, self.norm, self.head)

    def _layer(self, index: int) -> Layer:
        config, moe, mla = self.config, self.config.moe, self.config.mla
        prefix = f"layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        values = self._heads.times(mla.value_dim if mla else config.head_dim)
        return Layer(
            self._whole(f"{prefix}.input_layernorm.weight", config.hidden_size),
            self._mla(attention, mla) if mla else self._qkv(attention),
            self._linear(f"{attention}.o_proj", {"o_proj": self._hidden}, values, config.output_bias),
            self._whole(f"{prefix}.post_attention_layernorm.weight", config.hidden_size),
            self._sparse(mlp, moe) if moe and index in moe.layers else self._dense(mlp, config.intermediate_size),
        )

    def _qkv(self, name: str) -> tuple[Linear, tuple[Weight, Weight] | None]:
        config, size = self.config, self.config.head_dim
        queries, keys = self._heads.times(size), self._kv_heads.times(size)
        head_norms = None
        if config.head_norms:
            head_norms = self._whole(f"{name}.q_norm.weight", size), self._whole(f"{name}.k_norm.weight", size)
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return self._linear(f"{name}.qkv_proj", qkv, self._hidden, config.qkv_bias, run=size), head_norms

    def _mla(self, name: str, mla: MLAConfig) -> MLAWeights:
        queries, rank = self._heads.times(mla.key_dim + self.config.head_dim), mla.query_rank
        parts = {"q_a_proj": whole(rank)} if rank else {"q_proj": queries}
        parts["kv_a_proj_with_mqa"] = whole(mla.rank + self.config.head_dim)
        down = self._linear(f"{name}.qkv_a_proj", parts, self._hidden, False).weight
        norm, query = self._whole(f"{name}.kv_a_layernorm.weight", mla.rank), None
        if rank:
            query_norm = self._whole(f"{name}.q_a_layernorm.weight", rank)
            query = query_norm, self._linear(f"{name}.q_b_proj", {"q_b_proj": queries}, whole(rank), False).weight
        # Never FP8: absorbing it sums over its rows, which would mix scales.
        up = ShardSpec({"kv_b_proj": self._heads.times(mla.key_dim + mla.value_dim)}, whole(mla.rank))
        return MLAWeights(down, query, norm, self._declare(f"{name}.kv_b_proj.weight", up))

    def _sparse(self, name: str, moe: MoEConfig) -> MoEWeights:
        routed = self._routed(f"{name}.{TEXT_EXPERTS}" if self.config.vision else name, moe, moe.expert_size)
        shared = self._dense(f"{name}.shared_experts", moe.shared_size) if moe.shared_size else None
        return routed._replace(shared=shared)

    def _routed(self, name: str, moe: MoEConfig, size: int) -> MoEWeights:
        channels = held_expert_channels(size, self.ranks)
        self._widest_expert = max(self._widest_expert, channels.size)
        router = self._whole(f"{name}.gate.weight", moe.experts, self.config.hidden_size, moe.router_dtype)
        bias = None
        if moe.choice_bias and moe.sigmoid:
            bias = self._whole(f"{name}.gate.e_score_correction_bias", moe.experts, None, "float32")
        elif moe.choice_bias:
            bias = self._whole(f"{name}.gate.moe_statics.e_score_correction_bias", 1, moe.experts, "float32")
        gate_up, down = self._mlp(f"{name}.experts", channels, False, self._experts)
        return MoEWeights(router, bias, gate_up.weight, down.weight, None)

    def _dense(self, name: str, size: int) -> tuple[Linear, Linear]:
        channels = held_channels(size, self.ranks.tensor)
        self._widest_mlp = max(self._widest_mlp, channels.size)
        return self._mlp(name, channels, self.config.mlp_bias)

    def _mlp(
        self, name: str, channels: ShardRange, bias: bool, experts: ShardRange | None = None
    ) -> tuple[Linear, Linear]:
        gate_up = {"gate_proj": channels, "up_proj": channels}
        return (
            self._linear(f"{name}.gate_up_proj", gate_up, self._hidden, bias, experts),
            self._linear(f"{name}.down_proj", {"down_proj": self._hidden}, channels, bias, experts),
        )

    def _linear(
        self,
        name: str,
        outputs: Mapping[str, ShardRange],
        inputs: ShardRange,
        bias: bool,
        experts: ShardRange | None = None,
        run: int = 0,
    ) -> Linear:
        """A source may give the outputs in runs of any multiple of `run` rows, or else part by part."""
        shard_spec = ShardSpec(outputs, inputs, experts)
        if self.quantization:
            sizes = [held.size for held in outputs.values()]
            scale_rows = math.gcd(FP8_BLOCK, run, *(sizes if experts else sizes[:-1]))
            weight = self._declare(f"{name}.weight", shard_spec, FP8, scale_rows)
        else:
            weight = self._declare(f"{name}.weight", shard_spec)
        return Linear(weight, self._declare(f"{name}.bias", ShardSpec(outputs)) if bias else None)

    def _whole(self, name: str, rows: int, columns: int | None = None, dtype: str | None = None) -> Weight:
        module = name.split(".")[-2]
        return self._declare(name, ShardSpec({module: whole(rows)}, whole(columns) if columns else None), dtype)

    def _declare(self, name: str, shard_spec: ShardSpec, dtype: str | None = None, scale_rows: int = 0) -> Weight:
        sides = shard_spec._replace(experts=None).shape
        if any(side > WIDEST_MATRIX and side != self.config.vocab_size for side in sides):
            raise RolloutError(f"the config gives {name} the shape {list(sides)}, with a side above {WIDEST_MATRIX}")
        weight = Weight(name, shard_spec.shape, dtype, scale_rows)
        self.shard_specs[weight] = shard_spec
        return weight
