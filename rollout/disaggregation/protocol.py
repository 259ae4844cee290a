"""What a decode engine and a prefill engine say to each other. After each connection comes one call:

BEGIN    a phase. Answered by DONE. After the first, both open their channel, which lasts as long as the connection.
PREFILL  with its prompts, whose arrays follow as raw bytes. For each count that is answered, that many more of the
         prompts' pages come through the channel, layer by layer. Then DONE, and the routes that were asked for.
SLEEP    answered by DONE
"""

import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np

from rollout.errors import WeightsError
from rollout.inputs.images import KINDS, PIXEL_KEYS, PromptImages, read_images
from rollout.models.config import ModelConfig
from rollout.models.vision import Vision
from rollout.parallel.transport import Link
from rollout_kernels.interface.batch import PAGE_SIZE, Ints, pages_for
from rollout_kernels.interface.model import ModelSpec

FORMAT = 1
BEGIN, PREFILL, SLEEP, DONE = "begin", "prefill", "sleep", "done"
MOST_PROMPTS = 512  # in one call

Identity = dict[str, str]  # all that the bytes of a prompt's pages depend on


class PrefillRequest(NamedTuple):
    ids: Ints  # all but the last are prefilled
    held_pages: int  # the decode engine has the first ones already
    routed: bool
    images: PromptImages | None

    @property
    def wanted_tokens(self) -> int:
        return len(self.ids) - 1 - self.held_pages * PAGE_SIZE


def fixed_identity(config: ModelConfig, spec: ModelSpec, backend: str) -> Identity:
    """All but the weights."""
    text = json.dumps(dataclasses.asdict(config), default=_plain)
    return {
        "model": f"{config.family} {hashlib.sha256(text.encode()).hexdigest()[:16]}",
        "dtype": spec.dtype,
        "quantization": str(spec.quantization),
        "page layout": f"{backend}, {PAGE_SIZE} slots of {spec.slot_width}",
    }


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # processors may differ in a frequency's last bit
        return [f"{number:.4g}" for number in value.ravel().tolist()]
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def check_identity(ours: Identity, theirs: dict[str, Any]) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise WeightsError(
                f"the engines differ in their {name}: {value} for prefill, but {theirs.get(name)!s:.80} for decode"
            )


def send_prompts(link: Link, call: dict[str, Any], prompts: list[PrefillRequest]) -> None:
    """Each lists its arrays by name, dtype and shape, in the order in which they follow."""
    listed = []
    arrays: list[np.ndarray] = []
    for ids, held, routed, images in prompts:
        inputs = images.inputs if images else {}
        own = {"token_ids": ids} | {name: inputs[name] for name in PIXEL_KEYS if name in inputs}
        outline = [[name, array.dtype.name, array.shape] for name, array in own.items()]
        listed.append({"held_pages": held, "routed": routed, "arrays": outline})
        arrays.extend(own.values())
    link.send(call | {"prompts": listed})
    for array in arrays:
        link.send_array(array)


def read_prompts(link: Link, listed: Any, spec: ModelSpec, vision: Vision | None) -> list[PrefillRequest]:
    """Nothing that the caller says is trusted."""
    if not isinstance(listed, list) or not 0 < len(listed) <= MOST_PROMPTS:
        raise link.broken(f"{listed!r:.80}, not a list of 1 to {MOST_PROMPTS} prompts")
    return [_read_prompt(link, fields, spec, vision) for fields in listed]


def _read_prompt(link: Link, fields: Any, spec: ModelSpec, vision: Vision | None) -> PrefillRequest:
    match fields:
        case {"held_pages": held, "routed": bool(routed), "arrays": [["token_ids", "int32", [length]], *more]} if (
            type(held) is type(length) is int
            and 0 <= held < pages_for(length - 1)
            and (spec.routing or not routed)
            and len(more) <= (len(PIXEL_KEYS) if vision else 0)
        ):
            if pages_for(length) >= spec.max_pages:
                raise link.broken(f"a prompt of {length} tokens, beyond the prefill engine's max_model_len")
            link.fill(ids := np.empty(length, np.int32))
            if ids.min() < 0 or ids.max() >= spec.vocab_size:
                raise link.broken(f"token ids outside the model's vocabulary of {spec.vocab_size}")
            if vision is None:
                return PrefillRequest(ids, held, routed, None)
            most_values = length * max(kind.frames for kind in KINDS) * vision.merge**2 * vision.patch_values
            inputs = dict(_read_array(link, outline, most_values) for outline in more)
            return PrefillRequest(ids, held, routed, read_images("a prompt", ids, inputs, vision))
    raise link.broken(f"{fields!r:.200}, not a prompt")


def _read_array(link: Link, outline: Any, most_values: int) -> tuple[str, np.ndarray]:
    match outline:
        case [name, "float32" | "int64" as dtype, [rows, columns]] if (
            name in PIXEL_KEYS and type(rows) is type(columns) is int and rows > 0 and 0 < rows * columns <= most_values
        ):
            link.fill(array := np.empty((rows, columns), dtype))
            return name, array
    raise link.broken(f"{outline!r:.80}, not pixels or grids that fit their prompt")
