"""A transformers model's weights, as NumPy arrays in the forms that other libraries and checkpoints give them."""

import numpy as np
from safetensors.numpy import save_file

_FROM_GRANITE = {"block_sparse_moe.router": "mlp.gate", "block_sparse_moe": "mlp"}
_GRANITE_CHECKPOINT = {
    "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "mlp.gate.weight": "block_sparse_moe.router.layer.weight",
}
_PADDLEFLEET = {
    ".experts.gate_up_proj": ".grouped_gemm_experts.weight1",
    ".experts.down_proj": ".grouped_gemm_experts.weight2",
}


def arrays(model):
    return renamed({name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}, _FROM_GRANITE)


def renamed(state, renames):
    for old, new in renames.items():
        state = {name.replace(old, new): array for name, array in state.items()}
    return state


def transposed(state):
    return {
        name: array.swapaxes(-1, -min(array.ndim, 2)).copy() if "_proj" in name or ".gate.weight" in name else array
        for name, array in state.items()
    }


def per_expert(state, fused=False):
    """Unpacks the stacks."""
    result = {}
    for name, array in state.items():
        if array.ndim < 3:
            result[name] = array
            continue
        prefix, module = name.rsplit(".", 1)
        modules = ["gate_proj", "up_proj"] if module == "gate_up_proj" and not fused else [module]
        for expert, matrix in enumerate(array):
            parts = zip(modules, np.split(matrix, len(modules)), strict=True)
            result |= {f"{prefix}.{expert}.{part}.weight": rows for part, rows in parts}
    return result


def paddle_layout(model, prefix="model", fused_mlp=None, head_transposed=False):
    """As the Paddle libraries hold them. With `fused_mlp`, q, k and v are fused too."""
    state = transposed(per_expert(arrays(model)))
    if head_transposed:
        state["lm_head.weight"] = state["lm_head.weight"].T.copy()
    for name in [name for name in state if fused_mlp and "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        by_group = [part.reshape(*part.shape[:-1], model.config.num_key_value_heads, -1) for part in parts]
        state[name.replace("q_proj", "qkv_proj")] = np.concatenate(by_group, -1).reshape(*parts[0].shape[:-1], -1)
    for name in [name for name in state if fused_mlp and ".gate_proj" in name]:
        parts = [state.pop(name), state.pop(name.replace("gate_proj", "up_proj"))]
        state[name.replace("gate_proj", fused_mlp)] = np.concatenate(parts, -1)
    return renamed(state, {"model": prefix, "gate.moe_statics": "moe_statics"})


EXPERT_LAYOUTS = {
    "live": lambda model: model,
    "split": lambda model: per_expert(arrays(model)),
    "fused": lambda model: per_expert(arrays(model), fused=True),
    "granite checkpoint": lambda model: renamed(arrays(model), _GRANITE_CHECKPOINT),
    "paddle split": paddle_layout,
    "paddle fused": lambda model: paddle_layout(model, fused_mlp="up_gate_proj"),
    "paddle stacks": lambda model: renamed(transposed(arrays(model)), {"gate_up_proj": "up_gate_proj"}),
    "paddlefleet stacks": lambda model: renamed(transposed(arrays(model)), _PADDLEFLEET),
}


def as_paddle(state):
    import paddle

    return {name: paddle.to_tensor(array) for name, array in state.items()}


def saved(state, folder, **metadata):
    save_file(state, folder / "model.safetensors", metadata or None)
    return folder
