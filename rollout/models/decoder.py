"""The dense decoder. Every family is this wiring, with the features that its config turns on."""

from typing import NamedTuple

from rollout.models.config import ModelConfig
from rollout_kernels.backend import Linear, Ops, Weight


class Layer(NamedTuple):
    attention_norm: Weight
    qkv: Linear
    head_norms: tuple[Weight, Weight] | None
    output: Linear
    mlp_norm: Weight
    gate_up: Linear
    down: Linear


class Decoder:
    """Weights have transformers' names without `model.`; `qkv_proj` and `gate_up_proj` stack their parts' rows."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.weights: list[Weight] = []
        table = (config.vocab_size, config.hidden_size)
        self.embedding = self._declare("embed_tokens.weight", *table)
        self.layers = [self._layer(f"layers.{index}") for index in range(config.layers)]
        self.norm = self._declare("norm.weight", config.hidden_size)
        self.head = self.embedding if config.tied_embeddings else self._declare("lm_head.weight", *table)

    def forward(self, ops: Ops) -> None:
        hidden = ops.embed(self.embedding)
        for index, layer in enumerate(self.layers):
            queries = ops.project_qkv(hidden, layer.attention_norm, layer.qkv, layer.head_norms, index)
            if layer is self.layers[-1] and not ops.decoding:
                return  # prefill is done once the cache is full
            hidden = ops.add_projection(hidden, ops.attend(queries, index), layer.output)
            hidden = ops.add_projection(hidden, ops.project_gated(hidden, layer.mlp_norm, layer.gate_up), layer.down)
        ops.sample(hidden, self.norm, self.head)

    def _layer(self, prefix: str) -> Layer:
        config = self.config
        hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        head_norms = None
        if config.head_norms:
            head_norms = (
                self._declare(f"{attention}.q_norm.weight", head),
                self._declare(f"{attention}.k_norm.weight", head),
            )
        return Layer(
            self._declare(f"{prefix}.input_layernorm.weight", hidden),
            self._linear(f"{attention}.qkv_proj", (config.heads + 2 * config.kv_heads) * head, hidden, config.qkv_bias),
            head_norms,
            self._linear(f"{attention}.o_proj", hidden, config.heads * head, config.output_bias),
            self._declare(f"{prefix}.post_attention_layernorm.weight", hidden),
            self._linear(f"{mlp}.gate_up_proj", 2 * inner, hidden, config.mlp_bias),
            self._linear(f"{mlp}.down_proj", hidden, inner, config.mlp_bias),
        )

    def _linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        weight = self._declare(f"{name}.weight", outputs, inputs)
        return Linear(weight, self._declare(f"{name}.bias", outputs) if bias else None)

    def _declare(self, name: str, *shape: int) -> Weight:
        self.weights.append(Weight(name, shape))
        return self.weights[-1]
