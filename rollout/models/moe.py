"""A mixture of experts, read from the fields in which each family describes it."""

from collections.abc import Iterable
from typing import NamedTuple

from rollout.inputs.limits import MOST_EXPERTS, MOST_EXPERTS_IN_ALL
from rollout.models.fields import Fields


class MoEConfig(NamedTuple):
    layers: frozenset[int]  # the others have a dense MLP
    experts: int
    top_k: int
    expert_size: int
    normalize: bool = True
    shared_size: int = 0  # of the one MLP that the shared experts form
    choice_bias: bool = False
    router_dtype: str | None = None  # if not the model's
    sigmoid: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    image_expert_size: int = 0  # of as many experts again, which serve images only


def qwen(fields: Fields, layers: int) -> MoEConfig:
    dense, step = fields.get("mlp_only_layers", []), fields.count("decoder_sparse_step", 1)
    if not isinstance(dense, list | tuple) or not all(isinstance(layer, int) for layer in dense):
        raise fields.invalid("mlp_only_layers", "a list of layer numbers")
    sparse = (layer for layer in range(step - 1, layers, step) if layer not in dense)
    moe = _moe(fields, sparse, fields.first_of("num_local_experts", "num_experts"), "num_experts_per_tok")
    return moe._replace(normalize=fields.flag("norm_topk_prob"))


def ernie(fields: Fields, layers: int) -> MoEConfig:
    first, step = fields.count("moe_layer_start_index", 1, least=0), fields.count("moe_layer_interval", 1)
    last = fields.count("moe_layer_end_index", -1, least=-1)
    sparse = (layer for layer in range(step - 1, layers, step) if first <= layer and (layer <= last or last == -1))
    experts, top_k = fields.first_of("num_experts", "moe_num_experts"), fields.first_of("num_experts_per_tok", "moe_k")
    moe = _moe(fields, sparse, experts, top_k)
    shared_size = fields.count("moe_num_shared_experts", least=0) * moe.expert_size
    return moe._replace(shared_size=shared_size, choice_bias=True, router_dtype="float32")


def ernie_vl(fields: Fields, layers: int) -> MoEConfig:
    """Some fields are pairs: the text experts' value, and the image experts'."""
    names = "moe_intermediate_size", "moe_num_experts", "moe_layer_start_index", "moe_layer_end_index"
    pairs = {name: value for name in names if isinstance(value := fields.get(name), list | tuple) and len(value) == 2}
    if names[0] not in pairs:
        raise fields.invalid(names[0], "[a text expert's, an image expert's]")
    halves = ({name: pair[half] for name, pair in pairs.items()} for half in range(2))
    text, image = (ernie(Fields({**fields.values, **half}), layers) for half in halves)
    if (text.experts, text.layers) != (image.experts, image.layers):
        name = names[1] if text.experts != image.experts else names[2]
        raise fields.unsupported(name, "text and images must have as many experts, in the same layers")
    if "mlp_layer_types" in fields:
        kinds = fields.get("mlp_layer_types")
        if not isinstance(kinds, list | tuple) or len(kinds) < layers:
            raise fields.invalid("mlp_layer_types", f'"dense" or "sparse" for each of the {layers} layers')
        text = text._replace(layers=frozenset(layer for layer in range(layers) if kinds[layer] == "sparse"))
    return text._replace(image_expert_size=image.expert_size)


def granite(fields: Fields, layers: int) -> MoEConfig:
    """Granite takes a softmax over the chosen experts, which equals normalising their part of one over all."""
    return _moe(fields, range(layers), "num_local_experts", "num_experts_per_tok", "intermediate_size")


def deepseek(fields: Fields, layers: int) -> MoEConfig:
    sparse = range(fields.count("first_k_dense_replace", least=0), layers)
    moe = _moe(fields, sparse, fields.first_of("num_local_experts", "n_routed_experts"), "num_experts_per_tok")
    groups, top_groups = fields.count("n_group"), fields.count("topk_group")
    if moe.experts % groups or (groups > 1 and moe.experts < 2 * groups):
        raise fields.invalid("n_group", f"a divisor of the {moe.experts} experts that leaves two in each group")
    if top_groups > groups or top_groups * moe.experts // groups < moe.top_k:
        raise fields.invalid("topk_group", f"at most n_group, {groups}, and enough for {moe.top_k} experts")
    return moe._replace(
        normalize=fields.flag("norm_topk_prob"),
        shared_size=fields.count("n_shared_experts", 0, least=0) * moe.expert_size,
        choice_bias=True,
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        scale=fields.number("routed_scaling_factor"),
    )


def _moe(
    fields: Fields, layers: Iterable[int], experts: str, top_k: str, size: str = "moe_intermediate_size"
) -> MoEConfig:
    count = fields.count(experts, most=MOST_EXPERTS)
    moe = MoEConfig(frozenset(layers), count, fields.count(top_k), fields.count(size))
    if count * len(moe.layers) > MOST_EXPERTS_IN_ALL:
        raise fields.invalid(experts, f"at most {MOST_EXPERTS_IN_ALL} over all {len(moe.layers)} layers")
    if moe.top_k > moe.experts:
        raise fields.invalid(top_k, f"at most {experts}, {moe.experts}")
    return moe
