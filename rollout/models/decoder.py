"""The decoder. Every family is this wiring, with the features that its config turns on."""

from rollout.models.config import ModelConfig
from rollout.models.layers import LayerBuilder
from rollout_kernels.interface.layers import AttentionSpec, LayerSpec, MLAWeights, MoEConfig, MoEWeights, Weight
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ops import Ops
from rollout_kernels.interface.ranks import Ranks


class Decoder(LayerBuilder):
    """One rank's part of a model. Raises `RolloutError` if the model cannot be spread over those ranks."""

    def __init__(self, config: ModelConfig, ranks: Ranks, quantization: str | None = None) -> None:
        super().__init__(config, ranks, quantization)
        table = (config.vocab_size, config.hidden_size)
        self.embedding = self._replicated("embed_tokens.weight", *table)
        self.layers = [self._layer(self.layer_spec(number)) for number in range(config.layers)]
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

    def layer_spec(self, number: int) -> LayerSpec:
        config = self.config
        attention = AttentionSpec(self._heads.size, self._kv_heads.size, config.head_dim, config.mla)
        sparse = sorted(config.moe.layer_ids if config.moe else ())
        moe_index = sparse.index(number) if number in sparse else None
        return LayerSpec(number, attention, config.rotary, config.norm_eps, config.head_norms, moe_index)

    def spec(self, dtype: str, vocab_limit: int, max_pages: int, vocab_limit_is_guess: bool = False) -> ModelSpec:
        config = self.config
        return ModelSpec(
            dtype=dtype,
            layers=[layer.spec for layer in self.layers],
            hidden_size=config.hidden_size,
            intermediate_size=self._widest_mlp,
            vocab_size=config.vocab_size,
            vocab_limit=vocab_limit,
            vocab_limit_is_guess=vocab_limit_is_guess,
            max_pages=max_pages,
            norm_eps=config.norm_eps,
            weights=self.weights,
            forward=self.forward,
            head=self.head,
            moe=self.moe,
            scales=config.scales,
            padding_idx=config.padding_idx,
            quantization=self.quantization,
            vision=self.tower.spec if self.tower else None,
        )

    def forward(self, ops: Ops) -> None:
        hidden = ops.embed(self.embedding)
        if ops.has_images:
            hidden = ops.place_images(hidden)
        for spec, attention_norm, attention, output, mlp_norm, mlp in self.layers:
            if isinstance(attention, MLAWeights):
                queries = ops.project_mla(hidden, attention_norm, attention, spec)
            else:
                queries = ops.project_qkv(hidden, attention_norm, *attention, spec)
            if spec is self.layers[-1].spec and not ops.runs_last_layer:
                return
            attended = ops.attend(queries, spec)
            if isinstance(attention, MLAWeights):
                attended = ops.expand_values(attended, attention.up, spec)
            hidden = ops.add_projection(hidden, attended, output)
            if isinstance(mlp, MoEWeights):
                image_experts = self.image_experts[spec.number] if ops.has_images else None
                hidden = ops.add_experts(hidden, mlp_norm, mlp, image_experts, spec)
            else:
                gate_up, down = mlp
                hidden = ops.add_projection(hidden, ops.project_gated(hidden, mlp_norm, gate_up, spec), down)
        ops.keep_outputs(hidden, self.norm)
