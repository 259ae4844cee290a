"""Prompts as users hold them, turned into token ids."""

from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollout.errors import RequestError
from rollout.inputs.images import PIXEL_KEYS, TYPE_KEYS, pixels_in
from rollout.inputs.limits import CHARACTERS_PER_POSITION, LONGEST_CONTEXT, MOST_SAMPLES, MOST_STREAMED_TOKENS
from rollout.inputs.validation import is_integer, is_list, listed, scalar
from rollout_kernels.frameworks import on_host
from rollout_kernels.interface.sequence_table import Ints

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# What tokenizers return beside the ids, and a decoder has no use for.
_BOOKKEEPING = {"token_type_ids", "position_ids", "special_tokens_mask", "offset_mapping", "length"}
_KEYS = {"input_ids", "attention_mask", *_BOOKKEEPING, *PIXEL_KEYS, *TYPE_KEYS}
_PADDING_RUN = 3  # of one special token. Two can be a doubled start token.


class Prompt(NamedTuple):
    ids: Ints
    inputs: dict[str, Any]  # a processor's other tensors, without padding


def split_prompts(prompts: Any, attention_mask: Any) -> list[tuple[Any, Any]]:
    """Each prompt with its mask, from one prompt or many: text, ids, a padded array, or a tokenizer's output.

    A processor's pixels are left behind, as only the prompts' placeholders show whose they are.
    """
    types, is_encoding = {}, isinstance(prompts, Mapping)
    if is_encoding:
        types = {key: rows_of(key, prompts[key]) for key in TYPE_KEYS if key in prompts}
        if prompts.get("position_ids") is not None and not prompts.keys() & {*PIXEL_KEYS, *TYPE_KEYS}:
            types["position_ids"] = rows_of("position_ids", prompts["position_ids"])
        prompts, attention_mask = _unpack("prompts", prompts, attention_mask)
    if is_list(prompts) and not isinstance(prompts, Sized):
        prompts = _until_too_long(prompts)
    rows = [prompts] if isinstance(prompts, str) else rows_of("prompts", prompts)
    masks = [None] * len(rows) if attention_mask is None else rows_of("attention_mask", attention_mask)
    if rows and is_integer(scalar(rows[0])):
        rows, masks = [rows], [None if attention_mask is None else masks]
        types = {key: [values] for key, values in types.items()}
    elif rows and attention_mask is None and (is_encoding or _is_rectangular(prompts)):
        raise RequestError(
            "prompts is a batch that does not show its padding: pass attention_mask, or a list of unpadded rows. "
            "PaddleNLP's tokenizers give a mask only with return_attention_mask=True"
        )
    for key, values in {"attention_mask": masks, **types}.items():
        if len(values) != len(rows):
            raise RequestError(f"{key} has {len(values)} rows, but there are {len(rows)} prompts")
    if types:
        rows = [{"input_ids": row} | {key: types[key][index] for key in types} for index, row in enumerate(rows)]
    return list(zip(rows, masks, strict=True))


def rows_of(name: str, values: Any) -> list[Any]:
    """Of something that has an entry for each prompt."""
    if hasattr(values, "columns"):  # iterating would give their names
        raise RequestError(f"{name} is a table: pass one of its columns")
    if isinstance(values, Set):
        raise RequestError(f"{name} must be a list, not a set, which has no order")
    return listed(name, values, RequestError, MOST_SAMPLES)


@dataclass
class PromptReader:
    tokenizer: "Tokenizer | None"
    vocab_size: int
    max_model_len: int
    placeholders: tuple[int, ...]

    def read(self, name: str, prompt: Any, mask: Any) -> Prompt:
        inputs, positions, keep = {}, None, None
        if hasattr(prompt, "ids"):  # an Encoding of the tokenizers library
            prompt = {"input_ids": prompt.ids, "attention_mask": prompt.attention_mask}
        if isinstance(prompt, Mapping):
            types = (key for key in TYPE_KEYS if key in prompt)
            inputs = pixels_in(prompt) | {k: integer_vector(f"the {k} of {name}", prompt[k], "iubf") for k in types}
            positions = None if self.placeholders else prompt.get("position_ids")  # a processor's follow its images
            prompt, mask = _unpack(name, prompt, mask)
        elif isinstance(prompt, list | tuple | np.ndarray) and is_list(prompt) and len(prompt):
            _refuse_chat(name, prompt[0])
        ids = integer_vector(name, self._encode(name, prompt) if isinstance(prompt, str) else prompt)
        if mask is not None:
            keep = integer_vector(f"the attention_mask of {name}", mask, "iubf")
            if keep.shape != ids.shape or not ((keep == 0) | (keep == 1)).all():
                raise RequestError(f"the attention_mask of {name} must be {len(ids)} zeros and ones")
            inputs |= {key: inputs[key][keep == 1] for key in TYPE_KEYS if np.shape(inputs.get(key, ())) == keep.shape}
        elif not isinstance(prompt, str):
            self._refuse_padding(name, ids)
        kept = slice(None) if keep is None else keep == 1
        if positions is not None:
            positions = integer_vector(f"the position_ids of {name}", positions)
            if positions.shape != ids.shape or (np.diff(positions[kept]) != 1).any():
                raise RequestError(f"the position_ids of {name} must count its tokens one by one, as the engine does")
        ids = ids[kept]
        if not len(ids):
            raise RequestError(f"{name} is empty")
        return Prompt(self.in_vocabulary(name, ids), inputs)

    def in_vocabulary(self, name: str, ids: np.ndarray) -> Ints:
        outside = ids[(ids < 0) | (ids >= self.vocab_size)]
        if len(outside):
            raise RequestError(f"{name} has token id {outside[0]}, outside the model's vocabulary of {self.vocab_size}")
        return ids.astype(np.int32)

    def _encode(self, name: str, text: str) -> list[int]:
        if self.tokenizer is None:
            raise RequestError(f"{name} is text, but the engine has no tokenizer: pass tokenizer= or token ids")
        if len(text) > CHARACTERS_PER_POSITION * self.max_model_len:
            raise RequestError(f"{name} has {len(text)} characters, too many for max_model_len={self.max_model_len}")
        try:
            return self.tokenizer.encode(text, add_special_tokens=False).ids
        except TypeError as error:
            raise RequestError(f"{name} is not valid Unicode text") from error

    def _refuse_padding(self, name: str, ids: np.ndarray) -> None:
        for end in ids[:_PADDING_RUN].tolist(), ids[-_PADDING_RUN:].tolist():
            if end and end == end[:1] * _PADDING_RUN and end[0] in self._special_ids:
                raise RequestError(
                    f"{name} seems to be padded with token {end[0]}: pass attention_mask, all ones if it is not"
                )

    @cached_property
    def _special_ids(self) -> set[int]:
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer else {}
        return {token for token in added if added[token].special and token not in self.placeholders}


def integer_vector(name: str, value: Any, kinds: str = "iu") -> np.ndarray:
    problem = f"{name} must be a flat list of integers"
    if not is_list(value):
        raise RequestError(f"{problem}, not {value!r:.80}")
    if isinstance(value, Sized) and len(value) > LONGEST_CONTEXT:
        raise RequestError(f"{name} has {len(value)} entries, more than the longest context of {LONGEST_CONTEXT}")
    try:
        array = np.asarray(on_host(value))
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise RequestError(f"{problem}: {error}") from error
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise RequestError(f"{problem}, not {type(value).__name__} of {array.dtype} with shape {array.shape}")
    return array


def _is_rectangular(prompts: Any) -> bool:
    """Of necessity, and so perhaps padded. NumPy gives an array of lists two dimensions if they happen to fit."""
    return getattr(prompts, "ndim", 1) == 2 and not (isinstance(prompts, np.ndarray) and prompts.dtype == object)


def _until_too_long(prompts: Iterable[Any]) -> Iterator[Any]:
    tokens = 0
    for prompt in prompts:
        ids: Any = prompt.get("input_ids") if isinstance(prompt, Mapping) else prompt
        tokens += max(ids.shape, default=1) if hasattr(ids, "shape") else len(ids) if isinstance(ids, Sized) else 1
        if tokens > MOST_STREAMED_TOKENS:
            raise RequestError(f"prompts is an iterator that has not ended after {tokens} tokens: pass a list")
        yield prompt


def _unpack(name: str, encoding: Mapping[str, Any], mask: Any) -> tuple[Any, Any]:
    _refuse_chat(name, encoding)
    if "input_ids" not in encoding or not _KEYS.issuperset(encoding):
        raise RequestError(
            f"{name} must hold input_ids, with or without attention_mask and images, but has {list(encoding)!r:.200}: "
            "pass only the entry with the text or the ids"
        )
    return encoding["input_ids"], encoding.get("attention_mask") if mask is None else mask


def _refuse_chat(name: str, message: Any) -> None:
    if isinstance(message, Mapping) and "role" in message:
        raise RequestError(
            f"{name} holds chat messages: pass tokenizer.apply_chat_template(messages, add_generation_prompt=True)"
        )
