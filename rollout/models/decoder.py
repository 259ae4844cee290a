"""The decoder. Every family is this wiring, with the features that its config turns on."""

from rollout.models.config import ModelConfig
from rollout.models.layers import LayerBuilder
from rollout_kernels.interface.layers import MLAWeights, MoEConfig, MoEWeights, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ops import Ops
from rollout_kernels.interface.ranks import Ranks


class Decoder(LayerBuilder):
    """One rank's part of a model. Raises `RolloutError` if the model cannot be spread over those ranks."""

    def __init__(self, config: ModelConfig, ranks: Ranks, quantization: str | None = None) -> None:
        super().__init__(config, ranks, quantization)
        table = (config.vocab_size, config.hidden_size)
        self.embedding = self._replicated("embed_tokens.weight", *table)
        self.layers = [self._layer(index) for index in range(config.layers)]
        self.norm = self._replicated("norm.weight", config.hidden_size)
        self.head = self.embedding if config.tied_embeddings else self._replicated("lm_head.weight", *table)
        # Last, as a backend stores weights in this order and reads ahead, and decoding uses none of these.
        self.tower = self.family.tower and self.family.tower(config.vision, config.hidden_size, self._replicated)
        self.image_experts = {}
        if (moe := config.moe) and moe.image_expert_size:
            for index in sorted(moe.layer_ids):
                name = f"layers.{index}.{self.family.moe_modules[1]}"
                self.image_experts[index] = self._routed(name, moe, moe.image_expert_size)

    @property
    def weights(self) -> list[Weight]:
        return list(self.shard_specs)

    @property
    def moe(self) -> MoEConfig | None:
        return self.config.moe and self.config.moe._replace(expert_size=self._widest_expert)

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
            head=self.head,
            moe=self.moe,
            scales=config.scales,
            padding_idx=config.padding_idx,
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
        ops.keep_outputs(hidden, self.norm)
