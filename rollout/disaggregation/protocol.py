"""The messages of KV transfer, between a decode engine and a prefill engine. In each turn comes one call:

begin    a phase. Answered by DONE. After the first, both open their channel, which lasts as long as the connection.
prefill  with its prompts, whose arrays follow as raw bytes. For each count that is answered, that many more of the
         prompts' pages come through the channel, layer by layer. Then DONE, and the routes that were asked for.
sleep    answered by DONE
"""

import dataclasses
import hashlib
import json
import math
from typing import Annotated, Any, Final, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from rollout.errors import WeightsError
from rollout.inputs.images import KINDS, PIXEL_KEYS, PromptImages, read_images
from rollout.models.config import ModelConfig
from rollout.models.vision import VisionConfig
from rollout.parallel.transport import Connection
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints, pages_for

FORMAT: Final = 1
MOST_PROMPTS = 512  # in one call

Identity = dict[str, str]  # all that the bytes of a prompt's pages depend on

_Shape = Annotated[tuple[Annotated[int, Meta(gt=0)], ...], Meta(min_length=1, max_length=2)]


class PromptHeader(Struct):
    held_pages: Annotated[int, Meta(ge=0)]
    routed: bool
    # The name, dtype and shape of each array that follows: token ids, then any pixels and grids.
    arrays: Annotated[list[tuple[str, str, _Shape]], Meta(min_length=1, max_length=1 + len(PIXEL_KEYS))]


class Call(Struct):
    format: Literal[1]
    call: Literal["begin", "prefill", "sleep"]
    identity: Identity
    prompts: Annotated[list[PromptHeader], Meta(max_length=MOST_PROMPTS)] = []


class PrefillRequest(NamedTuple):
    ids: Ints  # all but the last are prefilled
    held_pages: int  # the decode engine has the first ones already
    routed: bool
    images: PromptImages | None

    @property
    def wanted_tokens(self) -> int:
        return len(self.ids) - 1 - self.held_pages * PAGE_SIZE


def fixed_identity(config: ModelConfig, spec: ModelSpec, backend: str) -> Identity:
    """What a prompt's pages depend on, apart from the weights."""
    text = json.dumps(dataclasses.asdict(config), default=_plain)
    return {
        "model": f"{config.family} {hashlib.sha256(text.encode()).hexdigest()[:16]}",
        "dtype": spec.dtype,
        "quantization": str(spec.quantization),
        "page layout": f"{backend}, {PAGE_SIZE} slots of {spec.attention.slot_width}",
    }


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # processors may differ in a frequency's last bit
        return [f"{number:.4g}" for number in value.ravel().tolist()]
    return sorted(value) if isinstance(value, set | frozenset) else str(value)


def check_identity(ours: Identity, theirs: Identity) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise WeightsError(
                f"the engines differ in their {name}: {value} for prefill, but {theirs.get(name)!s:.80} for decode"
            )


def send_prompts(connection: Connection, identity: Identity, prompts: list[PrefillRequest]) -> None:
    headers = []
    arrays: list[np.ndarray] = []
    for ids, held, routed, images in prompts:
        own = {"token_ids": ids} | {
            name: images.inputs[name] for name in PIXEL_KEYS if images and name in images.inputs
        }
        headers.append(PromptHeader(held, routed, [(name, a.dtype.name, a.shape) for name, a in own.items()]))
        arrays.extend(own.values())
    connection.send(Call(FORMAT, "prefill", identity, headers))
    for array in arrays:
        connection.send_array(array)


def receive_prompt(
    connection: Connection, header: PromptHeader, spec: ModelSpec, vision: VisionConfig | None
) -> PrefillRequest:
    """Each size that the header gives is checked against the model before anything is allocated."""
    length, inputs = header.arrays[0][2][0], {}
    if (
        header.arrays[0] != ("token_ids", "int32", (length,))
        or header.held_pages >= pages_for(length - 1)
        or (header.routed and not spec.moe)
        or (header.arrays[1:] and not vision)
    ):
        raise connection.malformed(f"{header!r:.200}, not a prompt")
    if pages_for(length) >= spec.max_pages:
        raise connection.malformed(f"a prompt of {length} tokens, beyond the prefill engine's max_model_len")
    connection.receive_into(ids := np.empty(length, np.int32))
    if ids.min() < 0 or ids.max() >= spec.vocab_size:
        raise connection.malformed(f"token ids outside the model's vocabulary of {spec.vocab_size}")
    if vision is None:
        return PrefillRequest(ids, header.held_pages, header.routed, None)
    most = length * max(kind.frames for kind in KINDS) * vision.merge**2 * vision.patch_values
    for name, dtype, shape in header.arrays[1:]:
        if name not in PIXEL_KEYS or dtype not in ("float32", "int64") or len(shape) != 2 or math.prod(shape) > most:
            raise connection.malformed(f"{(name, dtype, shape)!r:.80}, not pixels or grids that fit their prompt")
        inputs[name] = np.empty(shape, dtype)
        connection.receive_into(inputs[name])
    return PrefillRequest(ids, header.held_pages, header.routed, read_images("a prompt", ids, inputs, vision))
