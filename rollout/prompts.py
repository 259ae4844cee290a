"""Prompts as users hold them, turned into token ids."""

from collections.abc import Iterable, Mapping, Set
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollout.errors import RequestError
from rollout.images import PIXEL_KEYS, TYPE_KEYS, pixels_in
from rollout_kernels.batch import Ints
from rollout_kernels.frameworks import on_host

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# What tokenizers return beside the ids, and a decoder has no use for.
_BOOKKEEPING = {"token_type_ids", "position_ids", "special_tokens_mask", "offset_mapping", "length"}


class Prompt(NamedTuple):
    ids: Ints
    inputs: dict[str, Any]  # a processor's other tensors, without padding


def split_prompts(prompts: Any, attention_mask: Any) -> list[tuple[Any, Any]]:
    """Each prompt with its mask, from one prompt or many: text, ids, a padded array, or a tokenizer's output.

    A processor's pixels are left behind, as only the prompts' placeholders show whose they are.
    """
    types = {}
    if isinstance(prompts, Mapping):
        types = {key: _rows(key, on_host(prompts[key])) for key in TYPE_KEYS if key in prompts}
        prompts, own_mask = _unpack("prompts", prompts)
        attention_mask = own_mask if attention_mask is None else attention_mask
    prompts, attention_mask = on_host(prompts), on_host(attention_mask)
    if isinstance(prompts, np.ndarray) and prompts.ndim == 2 and len(prompts) and attention_mask is None:
        raise RequestError(
            "prompts is a 2-D array, which does not show its padding: pass attention_mask, or a list of unpadded rows"
        )
    rows = [prompts] if isinstance(prompts, str) else _rows("prompts", prompts)
    masks = [None] * len(rows) if attention_mask is None else _rows("attention_mask", attention_mask)
    if rows and isinstance(rows[0], Number):
        rows, masks = [rows], [None if attention_mask is None else masks]
        types = {key: [values] for key, values in types.items()}
    for key, values in {"attention_mask": masks, **types}.items():
        if len(values) != len(rows):
            raise RequestError(f"{key} has {len(values)} rows, but there are {len(rows)} prompts")
    if types:
        rows = [{"input_ids": row} | {key: types[key][index] for key in types} for index, row in enumerate(rows)]
    return list(zip(rows, masks, strict=True))


def read_prompt(name: str, prompt: Any, mask: Any, tokenizer: "Tokenizer | None", vocab_size: int) -> Prompt:
    inputs = {}
    if isinstance(prompt, Mapping):
        inputs = pixels_in(prompt)
        inputs |= {
            key: integer_vector(f"the {key} of {name}", prompt[key], "iubf") for key in TYPE_KEYS if key in prompt
        }
        prompt, own_mask = _unpack(name, prompt)
        mask = own_mask if mask is None else mask
    if isinstance(prompt, str):
        if tokenizer is None:
            raise RequestError(f"{name} is text, but the engine has no tokenizer: pass tokenizer= or token ids")
        try:
            prompt = tokenizer.encode(prompt, add_special_tokens=False).ids
        except TypeError as error:
            raise RequestError(f"{name} is not valid Unicode text") from error
    ids = integer_vector(name, prompt)
    if mask is not None:
        keep = integer_vector(f"the attention_mask of {name}", mask, "iubf")
        if keep.shape != ids.shape or not ((keep == 0) | (keep == 1)).all():
            raise RequestError(f"the attention_mask of {name} must be {len(ids)} zeros and ones")
        inputs |= {key: inputs[key][keep == 1] for key in TYPE_KEYS if np.shape(inputs.get(key, ())) == keep.shape}
        ids = ids[keep == 1]
    if not len(ids):
        raise RequestError(f"{name} is empty")
    outside = (ids < 0) | (ids >= vocab_size)
    if outside.any():
        raise RequestError(f"{name} has token id {ids[outside][0]}, outside the model's vocabulary of {vocab_size}")
    return Prompt(ids.astype(np.int32), inputs)


def _unpack(name: str, encoding: Mapping[str, Any]) -> tuple[Any, Any]:
    unknown = [
        key for key in encoding if key not in {"input_ids", "attention_mask", *_BOOKKEEPING, *PIXEL_KEYS, *TYPE_KEYS}
    ]
    if unknown or "input_ids" not in encoding:
        raise RequestError(
            f"{name} must hold input_ids, with or without attention_mask and images, but has {list(encoding)}"
        )
    return encoding["input_ids"], encoding.get("attention_mask")


def _rows(name: str, value: Any) -> list[Any]:
    if isinstance(value, bytes | Set) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        raise RequestError(f"{name} must be a list or an array, not {type(value).__name__}")
    return list(value)


def integer_vector(name: str, value: Any, kinds: str = "iu") -> np.ndarray:
    problem = f"{name} must be a flat list of integers"
    try:
        array = np.asarray(on_host(value))
    except (ValueError, TypeError) as error:
        raise RequestError(f"{problem}: {error}") from error
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise RequestError(f"{problem}, not {type(value).__name__} of {array.dtype} with shape {array.shape}")
    return array
