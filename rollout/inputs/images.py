"""The images and videos of a prompt, from what the model's processor returns."""

import functools
import hashlib
import math
import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.errors import RequestError
from rollout.models.vision import VisionConfig
from rollout_kernels.frameworks import on_host
from rollout_kernels.interface.batch import Clip
from rollout_kernels.interface.sequence_table import Ints

Inputs = dict[str, np.ndarray]


class Modality(NamedTuple):
    noun: str
    pixels: str
    grids: str
    frames: int  # in a clip


KINDS = (
    Modality("image", "pixel_values", "image_grid_thw", 1),
    Modality("video", "pixel_values_videos", "video_grid_thw", 2),
)
PIXEL_KEYS = tuple(key for kind in KINDS for key in (kind.pixels, kind.grids))
# By token: 1 for an image's, 2 for a video's. The first marks placeholders, the second their markers too.
TYPE_KEYS = PLACEHOLDER_TYPES, EXPERT_TYPES = "mm_token_type_ids", "moe_mm_token_type_ids"


class PromptImages(NamedTuple):
    inputs: Inputs  # as the processor gives them for this prompt alone
    clips: dict[int, Clip]  # by the place of their first placeholder
    positions: Ints  # [3, tokens], up to the last that goes to the image experts
    offset: int  # from any later token's place to its position

    @property
    def end(self) -> int:
        return self.positions.shape[1]

    def cache_keys(self, ids: Ints) -> NDArray[np.int64]:
        """The ids, with a negative number that stands for its pixels in place of each clip's first placeholder."""
        keys = ids.astype(np.int64)
        keys[list(self.clips)] = [~clip.digest for clip in self.clips.values()]
        return keys


def images_of(
    prompts: Sequence[tuple[Ints, Mapping[str, Any]]], batch: Mapping[str, Any], vision: VisionConfig | None
) -> list[PromptImages | None]:
    """From each prompt's ids and other tensors. `batch` is the processor's output, if the prompts came as one."""
    shared = pixels_in(batch)
    if vision is None:
        for index, (_, inputs) in enumerate(prompts):
            if given := shared or inputs:
                raise RequestError(f"prompt {index} has {', '.join(given)}, but the model takes no images")
        return [None] * len(prompts)
    shares = [shared] * len(prompts)
    if shared and len(prompts) != 1:
        shares = _share_out(shared, [ids for ids, _ in prompts], vision)
    with ThreadPoolExecutor() as pool:  # copying and hashing pixels can take longer than a GPU takes to encode them
        reads, known = [], {}
        for index, ((ids, inputs), share) in enumerate(zip(prompts, shares, strict=True)):
            inputs = {**inputs, **share}
            # A group's samples come back with the same arrays, which are read once.
            marks = ((name, id(value) if name in PIXEL_KEYS else value.tobytes()) for name, value in inputs.items())
            if (key := (ids.tobytes(), *marks)) not in known:
                known[key] = pool.submit(read_images, f"prompt {index}", ids, inputs, vision)
            reads.append(known[key])
        return [read.result() for read in reads]


def pixels_in(encoding: Mapping[str, Any]) -> dict[str, Any]:
    """The pixels and grids of a processor's output, on the host."""
    return {key: on_host(encoding[key]) for key in PIXEL_KEYS if key in encoding}


def read_images(name: str, ids: Ints, given: Mapping[str, Any], vision: VisionConfig) -> PromptImages | None:
    """None for plain text. `given` is on the host, and unpadded. The pixels are copied."""
    inputs: Inputs = {key: np.zeros((1, len(ids)), np.int64) for key in TYPE_KEYS}
    clips: dict[int, Clip] = {}
    for code, kind, placeholder, markers in zip((1, 2), KINDS, vision.placeholders, vision.markers, strict=True):
        inputs[PLACEHOLDER_TYPES][0, ids == placeholder] = code
        inputs[EXPERT_TYPES][0, np.isin(ids, (placeholder, *markers))] = code
        pixels, grids = _read_kind(name, given, kind, vision)
        runs = _runs(ids == placeholder)
        found, needed = np.diff(runs).ravel().tolist(), (grids.prod(1) // (kind.frames * vision.merge**2)).tolist()
        if found != needed:
            asked = f"its {kind.grids} calls for {needed}" if needed else f"no {kind.pixels} from the processor"
            raise RequestError(f"{name} has runs of {found} {kind.noun} placeholders, but {asked}")
        if not needed:
            continue
        pixels = np.array(pixels, np.float32, order="C")
        if not np.isfinite(pixels).all():
            raise RequestError(f"the {kind.pixels} of {name} are not all finite")
        inputs[kind.pixels], inputs[kind.grids] = pixels, grids
        for (start, end), (frames, rows, columns) in zip(runs.tolist(), grids.tolist(), strict=True):
            for first in range(start, end, (end - start) * kind.frames // frames):
                own, pixels = np.split(pixels, [kind.frames * rows * columns])
                clips[first] = _clip(own, kind.frames, rows, columns)
    for key in TYPE_KEYS:
        if key in given and not np.array_equal(np.ravel(given[key]), inputs[key][0]):
            raise RequestError(f"the {key} of {name} are not those that the processor gives for its input_ids")
    if not inputs[EXPERT_TYPES].any():
        return None
    end = int(np.flatnonzero(inputs[EXPERT_TYPES])[-1]) + 1
    positions = _positions(inputs, end + 1)
    return PromptImages(inputs, clips, positions[:, :end], int(positions[0, end]) - end)


def padded_inputs(samples: Sequence[Inputs], attention_mask: np.ndarray) -> Inputs:
    """What the model's forward takes besides ids and mask. All that follows a prompt is text."""
    batch = {key: np.zeros_like(attention_mask) for key in TYPE_KEYS}
    batch["position_ids"] = np.zeros((3, *attention_mask.shape), np.int64)
    for row, inputs in enumerate(samples):
        columns = np.flatnonzero(attention_mask[row])
        batch["position_ids"][:, row, columns] = _positions(inputs, len(columns))
        for key in inputs.keys() & TYPE_KEYS:
            batch[key][row, columns[: inputs[key].size]] = inputs[key][0]
    parts = {key: [inputs[key] for inputs in samples if key in inputs] for key in PIXEL_KEYS}
    return batch | {key: np.concatenate(arrays) for key, arrays in parts.items() if arrays}


def _share_out(batch: Mapping[str, Any], prompts: Sequence[Ints], vision: VisionConfig) -> list[Inputs]:
    """Each prompt's pixels and grids, from those of a whole batch: one grid for each of its runs of placeholders."""
    shares: list[Inputs] = [{} for _ in prompts]
    for kind, placeholder in zip(KINDS, vision.placeholders, strict=True):
        pixels, grids = _read_kind("the batch", batch, kind, vision)
        counts = [len(_runs(ids == placeholder)) for ids in prompts]
        if len(grids) != sum(counts):
            runs = ", ".join(f"prompt {index} has {count}" for index, count in enumerate(counts))
            raise RequestError(f"{kind.grids} has {len(grids)} rows, one for each run of placeholders, but {runs}")
        for share, own in zip(shares, np.split(grids, np.cumsum(counts)), strict=False):
            share[kind.grids] = own
            share[kind.pixels], pixels = np.split(pixels, [own.prod(1).sum()])
    return shares


def _positions(inputs: Inputs, length: int) -> Ints:
    """Time, height and width of a prompt's tokens and of the text after them. An image's start at its own position."""
    advances, within = np.ones(length, np.int32), np.zeros((3, length), np.int32)
    for code, kind in enumerate(KINDS, 1):
        if kind.grids not in inputs:
            continue
        runs = _runs(inputs[PLACEHOLDER_TYPES][0] == code)
        for (start, end), (frames, rows, columns) in zip(runs, inputs[kind.grids], strict=True):
            merge = math.isqrt(frames // kind.frames * rows * columns // (end - start))
            within[:, start:end] = np.indices((frames // kind.frames, rows // merge, columns // merge)).reshape(3, -1)
            advances[start:end] = 0
            duration, *sides = within[:, end - 1] + 1
            advances[end - 1] = duration if duration > max(sides) and _text_follows_time() else max(sides)
    return advances.cumsum(dtype=np.int32) - advances + within


def _text_follows_time() -> bool:
    """Whether the trainer starts the text after a video beyond the video's last time position, not just its sides.

    The library that runs here decides that, whichever saved the checkpoint. PaddleFormers installs transformers too.
    """
    return "paddleformers" in sys.modules or not (5, 3) <= _transformers_release() < (5, 27)


@functools.cache
def _transformers_release() -> tuple[int, ...]:
    """Empty if it is not installed."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version("transformers"))[:2]))
    except metadata.PackageNotFoundError:
        return ()


def _read_kind(
    name: str, given: Mapping[str, Any], kind: Modality, vision: VisionConfig
) -> tuple[np.ndarray, np.ndarray]:
    pixels, grids = given.get(kind.pixels), given.get(kind.grids)
    if pixels is None and grids is None:
        return np.empty((0, vision.patch_values), np.float32), np.empty((0, 3), np.int64)
    if pixels is None or grids is None:
        raise RequestError(f"{name} must have both {kind.pixels} and {kind.grids}, or neither")
    try:
        pixels, grids = np.asarray(pixels), np.asarray(grids)
    except (ValueError, TypeError) as error:
        raise RequestError(f"the {kind.pixels} and {kind.grids} of {name} must be arrays: {error}") from error
    units = kind.frames, vision.merge, vision.merge
    whole = grids.dtype.kind in "iu" and grids.shape[1:] == (3,) and (grids > 0).all() and not (grids % units).any()
    if not whole or (kind.frames == 1 and (grids[:, 0] > 1).any()):
        frames = "1" if kind.frames == 1 else "an even number of frames"
        raise RequestError(
            f"each row of the {kind.grids} of {name} must be [{frames}, height, width], with sides that are multiples "
            f"of {vision.merge}, not {grids.tolist()!r:.200}"
        )
    shape = sum(map(math.prod, grids.tolist())), vision.patch_values
    if pixels.shape != shape or pixels.dtype.kind != "f":
        raise RequestError(
            f"the {kind.pixels} of {name} must be floats of shape {list(shape)}, to fit its {kind.grids}, "
            f"not {pixels.dtype} of shape {list(pixels.shape)}"
        )
    return pixels, grids.astype(np.int64)


def _runs(flags: np.ndarray) -> np.ndarray:
    """The start and end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _clip(pixels: np.ndarray, *shape: int) -> Clip:
    digest = hashlib.sha256(repr(shape).encode())
    digest.update(pixels.data)
    frames, rows, columns = shape
    return Clip(pixels, frames, rows, columns, int.from_bytes(digest.digest()[:8], "little") >> 1)
