"""The layers that all families share, as the weights that one rank holds of them."""

import math
from typing import NamedTuple

from rollout.errors import RolloutError
from rollout.inputs.limits import WIDEST_MATRIX
from rollout.models.config import ModelConfig
from rollout.models.registry import FAMILIES
from rollout.models.sharding import ShardRange, ShardSpec, local_channels, local_experts, local_heads, whole
from rollout_kernels.frameworks.views import FP8
from rollout_kernels.interface.layers import FP8_BLOCK, LayerSpec, Linear, MLAWeights, MoEConfig, MoEWeights, Weight
from rollout_kernels.interface.ranks import Ranks


class Layer(NamedTuple):
    spec: LayerSpec
    attention_norm: Weight
    attention: tuple[Linear, tuple[Weight, Weight] | None] | MLAWeights  # or else its qkv and its head norms
    output: Linear
    mlp_norm: Weight
    mlp: tuple[Linear, Linear] | MoEWeights  # a dense one is its gate_up and its down


class LayerBuilder:
    """Declares weights, under transformers' names without `model.`. `qkv_proj` and `gate_up_proj` stack their parts."""

    def __init__(self, config: ModelConfig, ranks: Ranks, quantization: str | None) -> None:
        if quantization not in (None, "fp8"):
            raise RolloutError(f"quantization must be 'fp8' or None, not {quantization!r}")
        self.config, self.ranks, self.quantization = config, ranks, quantization
        self.family = FAMILIES[config.family]
        self.shard_specs: dict[Weight, ShardSpec] = {}
        self._heads, self._kv_heads = local_heads(config, ranks.tensor)
        self._experts = local_experts(config, ranks)
        self._hidden = whole(config.hidden_size)
        self._widest_mlp = self._widest_expert = 0

    def _layer(self, spec: LayerSpec) -> Layer:
        config, mla = self.config, spec.attention.mla
        prefix, moe = f"layers.{spec.number}", None if spec.moe_index is None else config.moe
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        values = self._heads.times(mla.value_dim if mla else spec.attention.head_dim)
        return Layer(
            spec,
            self._replicated(f"{prefix}.input_layernorm.weight", config.hidden_size),
            self._mla(attention, spec) if mla else self._qkv(attention, spec),
            self._linear(f"{attention}.o_proj", ShardSpec({"o_proj": self._hidden}, values), config.output_bias),
            self._replicated(f"{prefix}.post_attention_layernorm.weight", config.hidden_size),
            self._moe(prefix, moe) if moe else self._dense(mlp, config.intermediate_size),
        )

    def _qkv(self, name: str, spec: LayerSpec) -> tuple[Linear, tuple[Weight, Weight] | None]:
        config, size = self.config, spec.attention.head_dim
        queries, keys = self._heads.times(size), self._kv_heads.times(size)
        head_norms = None
        if spec.head_norms:
            query_norm, key_norm = (self._replicated(f"{name}.{norm}.weight", size) for norm in ("q_norm", "k_norm"))
            head_norms = query_norm, key_norm
        qkv = ShardSpec({"q_proj": queries, "k_proj": keys, "v_proj": keys}, self._hidden)
        return self._linear(f"{name}.qkv_proj", qkv, config.qkv_bias, run=size), head_norms

    def _mla(self, name: str, spec: LayerSpec) -> MLAWeights:
        mla = spec.attention.mla
        assert mla is not None
        queries, rank = self._heads.times(spec.attention.query_width), mla.query_rank
        parts = {"q_a_proj": whole(rank)} if rank else {"q_proj": queries}
        parts["kv_a_proj_with_mqa"] = whole(spec.attention.key_width)
        down = self._linear(f"{name}.qkv_a_proj", ShardSpec(parts, self._hidden)).weight
        norm, query = self._replicated(f"{name}.kv_a_layernorm.weight", mla.rank), None
        if rank:
            query_norm = self._replicated(f"{name}.q_a_layernorm.weight", rank)
            query = query_norm, self._linear(f"{name}.q_b_proj", ShardSpec({"q_b_proj": queries}, whole(rank))).weight
        # Never FP8: absorbing it sums over its rows, which would mix scales.
        up = ShardSpec({"kv_b_proj": self._heads.times(mla.key_dim + mla.value_dim)}, whole(mla.rank))
        return MLAWeights(down, query, norm, self._declare(f"{name}.kv_b_proj.weight", up))

    def _moe(self, layer: str, moe: MoEConfig) -> MoEWeights:
        routed = self._routed(f"{layer}.{self.family.moe_modules[0]}", moe, moe.expert_size)
        shared = self._dense(f"{layer}.mlp.shared_experts", moe.shared_size) if moe.shared_size else None
        return routed._replace(shared=shared)

    def _routed(self, name: str, moe: MoEConfig, size: int) -> MoEWeights:
        channels = whole(size) if self.ranks.expert.size > 1 else local_channels(size, self.ranks.tensor)
        self._widest_expert = max(self._widest_expert, channels.size)
        router = self._replicated(f"{name}.gate.weight", moe.experts, self._hidden.size, dtype=self.family.router_dtype)
        bias = None
        if self.family.choice_bias:
            bias_name, axes = self.family.choice_bias
            bias = self._replicated(f"{name}.gate.{bias_name}", *axes, moe.experts, dtype="float32")
        gate_up, down = self._mlp(f"{name}.experts", channels, False, self._experts)
        return MoEWeights(router, bias, gate_up.weight, down.weight, None)

    def _dense(self, name: str, size: int) -> tuple[Linear, Linear]:
        channels = local_channels(size, self.ranks.tensor)
        self._widest_mlp = max(self._widest_mlp, channels.size)
        return self._mlp(name, channels, self.config.mlp_bias, None)

    def _mlp(self, name: str, inner: ShardRange, bias: bool, experts: ShardRange | None) -> tuple[Linear, Linear]:
        gate_up = ShardSpec({"gate_proj": inner, "up_proj": inner}, self._hidden, experts)
        down = ShardSpec({"down_proj": self._hidden}, inner, experts)
        return self._linear(f"{name}.gate_up_proj", gate_up, bias), self._linear(f"{name}.down_proj", down, bias)

    def _linear(self, name: str, shard_spec: ShardSpec, bias: bool = False, run: int = 0) -> Linear:
        """A source may give the rows in runs of any multiple of `run`, or else part by part."""
        sizes = [part.size for part in shard_spec.rows.values()]
        scale_rows = math.gcd(FP8_BLOCK, run, *(sizes if shard_spec.experts else sizes[:-1]))
        storage = (FP8, scale_rows) if self.quantization else (None, 0)
        weight = self._declare(f"{name}.weight", shard_spec, *storage)
        return Linear(weight, self._declare(f"{name}.bias", ShardSpec(shard_spec.rows)) if bias else None)

    def _replicated(self, name: str, *shape: int, dtype: str | None = None) -> Weight:
        rows, *columns = map(whole, shape)
        return self._declare(name, ShardSpec({name.split(".")[-2]: rows}, columns[0] if columns else None), dtype)

    def _declare(self, name: str, shard_spec: ShardSpec, dtype: str | None = None, scale_rows: int = 0) -> Weight:
        sides = shard_spec._replace(experts=None).shape
        if any(side > WIDEST_MATRIX and side != self.config.vocab_size for side in sides):
            raise RolloutError(f"the config gives {name} the shape {list(sides)}, with a side above {WIDEST_MATRIX}")
        weight = Weight(name, shard_spec.shape, dtype, scale_rows)
        self.shard_specs[weight] = shard_spec
        return weight
