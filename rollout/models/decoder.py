"""The decoder. Every family is this wiring, with the features that its config turns on."""

from collections.abc import Mapping
from typing import NamedTuple

from rollout.errors import RolloutError
from rollout.models.config import ModelConfig
from rollout.models.mixture import Mixture
from rollout.models.shards import Cut, Held, held_channels, held_experts, held_heads, whole
from rollout_kernels.model import Experts, Linear, ModelSpec, Ops, Routing, Weight
from rollout_kernels.ranks import Ranks


class Layer(NamedTuple):
    attention_norm: Weight
    qkv: Linear
    head_norms: tuple[Weight, Weight] | None
    output: Linear
    mlp_norm: Weight
    mlp: tuple[Linear, Linear] | Experts  # a dense one is its gate_up and its down


class Decoder:
    """One rank's part of a model. Raises `RolloutError` if the model cannot be spread over those ranks.

    Weights have transformers' names without `model.`; `qkv_proj` and `gate_up_proj` stack their parts' rows.
    """

    def __init__(self, config: ModelConfig, ranks: Ranks, quantization: str | None = None) -> None:
        if quantization not in (None, "fp8"):
            raise RolloutError(f"quantization must be 'fp8' or None, not {quantization!r}")
        self.config, self.ranks, self.quantization = config, ranks, quantization
        self.cuts: dict[Weight, Cut] = {}
        self._heads, self._kv_heads = held_heads(config, ranks.tensor)
        self._experts, self._expert_channels = held_experts(config, ranks)
        self._hidden = whole(config.hidden_size)
        self._widest_mlp = 0
        table = (config.vocab_size, config.hidden_size)
        self.embedding = self._whole("embed_tokens.weight", *table)
        self.layers = [self._layer(index) for index in range(config.layers)]
        self.norm = self._whole("norm.weight", config.hidden_size)
        self.head = self.embedding if config.tied_embeddings else self._whole("lm_head.weight", *table)

    @property
    def weights(self) -> list[Weight]:
        return list(self.cuts)

    @property
    def routing(self) -> Routing | None:
        if not (mixture := self.config.mixture):
            return None
        layers = sum(isinstance(layer.mlp, Experts) for layer in self.layers)
        return Routing(mixture.experts, mixture.top_k, mixture.normalize, self._expert_channels.size, layers)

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
            quantization=self.quantization,
        )

    def forward(self, ops: Ops) -> None:
        hidden = ops.embed(self.embedding)
        for index, layer in enumerate(self.layers):
            queries = ops.project_qkv(hidden, layer.attention_norm, layer.qkv, layer.head_norms, index)
            if layer is self.layers[-1] and not ops.runs_last_layer:
                return
            hidden = ops.add_projection(hidden, ops.attend(queries, index), layer.output)
            if isinstance(layer.mlp, Experts):
                hidden = ops.add_experts(hidden, layer.mlp_norm, layer.mlp)
            else:
                gate_up, down = layer.mlp
                hidden = ops.add_projection(hidden, ops.project_gated(hidden, layer.mlp_norm, gate_up), down)
        if ops.decoding:
            ops.sample(hidden, self.norm, self.head)

    def _layer(self, index: int) -> Layer:
        config, hidden, mixture = self.config, self._hidden, self.config.mixture
        prefix = f"layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries, keys = self._heads.times(config.head_dim), self._kv_heads.times(config.head_dim)
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        head_norms = None
        if config.head_norms:
            head_norms = (
                self._whole(f"{attention}.q_norm.weight", config.head_dim),
                self._whole(f"{attention}.k_norm.weight", config.head_dim),
            )
        return Layer(
            self._whole(f"{prefix}.input_layernorm.weight", config.hidden_size),
            self._linear(f"{attention}.qkv_proj", qkv, hidden, config.qkv_bias),
            head_norms,
            self._linear(f"{attention}.o_proj", {"o_proj": hidden}, queries, config.output_bias),
            self._whole(f"{prefix}.post_attention_layernorm.weight", config.hidden_size),
            self._sparse(mlp, mixture)
            if mixture and index in mixture.layers
            else self._dense(mlp, config.intermediate_size),
        )

    def _sparse(self, name: str, mixture: Mixture) -> Experts:
        router = self._whole(f"{name}.gate.weight", mixture.experts, self.config.hidden_size, mixture.router_dtype)
        bias = None
        if mixture.choice_bias:
            bias = self._whole(f"{name}.gate.moe_statics.e_score_correction_bias", 1, mixture.experts, "float32")
        gate_up, down = self._mlp(f"{name}.experts", self._expert_channels, False, self._experts)
        shared = self._dense(f"{name}.shared_experts", mixture.shared_size) if mixture.shared_size else None
        return Experts(router, bias, gate_up.weight, down.weight, shared)

    def _dense(self, name: str, size: int) -> tuple[Linear, Linear]:
        channels = held_channels(size, self.ranks.tensor)
        self._widest_mlp = max(self._widest_mlp, channels.size)
        return self._mlp(name, channels, self.config.mlp_bias)

    def _mlp(self, name: str, channels: Held, bias: bool, experts: Held | None = None) -> tuple[Linear, Linear]:
        gate_up = {"gate_proj": channels, "up_proj": channels}
        return (
            self._linear(f"{name}.gate_up_proj", gate_up, self._hidden, bias, experts),
            self._linear(f"{name}.down_proj", {"down_proj": self._hidden}, channels, bias, experts),
        )

    def _linear(
        self, name: str, outputs: Mapping[str, Held], inputs: Held, bias: bool, experts: Held | None = None
    ) -> Linear:
        weight = self._declare(f"{name}.weight", Cut(outputs, inputs, experts))
        return Linear(weight, self._declare(f"{name}.bias", Cut(outputs)) if bias else None)

    def _whole(self, name: str, rows: int, columns: int | None = None, dtype: str | None = None) -> Weight:
        module = name.split(".")[-2]
        return self._declare(name, Cut({module: whole(rows)}, whole(columns) if columns else None), dtype)

    def _declare(self, name: str, cut: Cut, dtype: str | None = None) -> Weight:
        weight = Weight(name, cut.shape, dtype)
        self.cuts[weight] = cut
        return weight
