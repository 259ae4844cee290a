"""The operations that a model's forward pass is wired from."""

from typing import Any, Protocol

from rollout_kernels.interface.layers import LayerSpec, Linear, MLAWeights, MoEWeights, Weight


class Ops(Protocol):
    """One step's operations, each as large as what a GPU fuses. Only the backend looks inside the activations.

    `hidden` is the residual stream. An op may overwrite its inputs and the last result of the same op. What is
    multiplied by an FP8 weight is first rounded to FP8 too, with a scale for each token and FP8_BLOCK channels.
    """

    @property
    def runs_last_layer(self) -> bool:
        """False if the step may end once the cache is full: nobody needs its logits, experts or routing."""

    @property
    def has_images(self) -> bool:
        """The step has `MultimodalInputs`, here or on a rank that shares its experts."""

    def embed(self, table: Weight) -> Any:
        """Start the residual stream. A finished sequence gets any finite or non-finite values: nothing reads them."""

    def place_images(self, hidden: Any) -> Any:
        """Run the step's encoder batches, so that features replace the placeholders' embeddings."""

    def project_qkv(
        self, hidden: Any, norm: Weight, qkv: Linear, head_norms: tuple[Weight, Weight] | None, layer: LayerSpec
    ) -> Any:
        """RMS norm, project to all queries, keys, then values, RMS norm each query and key head, and rotate.

        Writes the keys and values to the cache, except those of finished request slots, and returns the queries.
        """

    def project_mla(self, hidden: Any, norm: Weight, weights: MLAWeights, layer: LayerSpec) -> Any:
        """`project_qkv` for MLA. The queries absorb the keys' half of `up`, and so meet the latent."""

    def attend(self, queries: Any, layer: LayerSpec) -> Any:
        """One softmax over each token's whole context."""

    def expand_values(self, attended: Any, up: Weight, layer: LayerSpec) -> Any:
        """From each head's mean latent to its value."""

    def project_gated(self, hidden: Any, norm: Weight, gate_up: Linear, layer: LayerSpec) -> Any:
        """RMS norm, project to all gates and then all ups, and return silu(gate) * up."""

    def add_projection(self, hidden: Any, inputs: Any, linear: Linear) -> Any:
        """Return the residual stream plus the projection of `inputs`, summed over the tensor shard."""

    def add_experts(
        self, hidden: Any, norm: Weight, experts: MoEWeights, image_experts: MoEWeights | None, layer: LayerSpec
    ) -> Any:
        """RMS norm, and return the residual stream plus the MoE's result. A finished request slot goes to no expert.

        With `image_experts`, split the rows by modality and merge their results. The shared MLP serves both.
        """

    def keep_outputs(self, hidden: Any, norm: Weight) -> None:
        """RMS norm the last token of each row that samples, and keep it for the head."""
