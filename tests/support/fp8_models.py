"""FP8 in NumPy, and the engines and checkpoints that use it."""

import numpy as np
import torch
from layouts import per_expert

from rollout_kernels.frameworks.views import FP8, numpy_dtype

RAGGED = {"hidden_size": 328, "head_dim": 32, "intermediate_size": 200, "num_hidden_layers": 1}


def in_blocks(matrix, rows=128):
    """Its FP8 values, each block's scale, and their product."""
    padded = np.pad(matrix.astype(np.float32), [(0, -matrix.shape[0] % rows), (0, -matrix.shape[1] % 128)])
    blocks = padded.reshape(len(padded) // rows, rows, -1, 128)
    scales = np.maximum(np.abs(blocks).max((1, 3), keepdims=True), np.float32(1e-10)) * np.float32(1 / 448)
    values = (blocks * (1 / scales)).astype(numpy_dtype(FP8))
    values, product = (a.reshape(padded.shape)[: len(matrix), : matrix.shape[1]] for a in (values, values * scales))
    return values, scales[:, 0, :, 0], product.astype(np.float32)


def fp8_state(model, packed=False):
    """As DeepSeek publishes it. The model is left with the values that the state stands for."""
    state = {}
    for name, parameter in model.state_dict().items():
        state[name] = parameter
        if "_proj" in name:
            packs = parameter.ndim == 3 and "gate_up" in name and not packed
            matrices = parameter.view(-1, parameter.shape[-2] // (1 + packs), parameter.shape[-1])
            values, scales, products = map(np.stack, zip(*(in_blocks(m.numpy()) for m in matrices), strict=True))
            matrices.copy_(torch.from_numpy(products))
            values, scales = torch.from_numpy(values.view("u1")).view(torch.float8_e4m3fn), torch.from_numpy(scales)
            names = [*per_expert({name: parameter.numpy()})]
            if parameter.ndim == 3 and packed:
                names, values, scales = [name], [values], [scales]
            del state[name]
            for part, value, scale in zip(names, values, scales, strict=True):
                state |= {part: value.clone(), f"{part}_scale_inv": scale.clone()}
    return state
