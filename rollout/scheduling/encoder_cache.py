"""Which images a step encodes, and which of its rows their features replace."""

from collections.abc import Callable

import numpy as np

from rollout.inputs.images import EXPERT_TYPES, PromptImages
from rollout_kernels.interface.batch import Batch, Clip, EncoderBatch, MultimodalInputs
from rollout_kernels.interface.sequence_table import Ints
from rollout_kernels.interface.vision import VisionSpec

Wanted = dict[int, tuple[Clip, list[tuple[Ints, Ints]]]]  # by digest: some of its features, and the rows for them


class EncoderCache:
    """Whose features the backend holds: the last encoder batch's. A clip that a chunk's end cuts is among them, so
    the next chunk finds it there."""

    def __init__(self, spec: VisionSpec, request_slots: int, batch_tokens: int) -> None:
        self._spec = spec
        self._batch_patches = batch_tokens * spec.merge**2  # unless one clip has more
        self._ends = np.zeros(request_slots, np.int32)  # of each prompt's last image
        self._held: dict[int, int] = {}  # a clip's first feature, by its digest

    def admit(self, request_slot: int, images: PromptImages | None) -> None:
        self._ends[request_slot] = images.end if images else 0

    def plan(self, batch: Batch, images_of: Callable[[int], PromptImages | None]) -> MultimodalInputs | None:
        """For a step that will run."""
        request_slots, places = batch.token_slots, batch.token_indices
        early = np.flatnonzero(places < self._ends[request_slots]).astype(np.int32)
        if not len(early):
            return None
        positions = np.tile(batch.positions, (3, 1))
        image_rows = []
        wanted: Wanted = {}
        for rows in np.split(early, np.flatnonzero(np.diff(request_slots[early])) + 1):
            images, own = images_of(int(request_slots[rows[0]])), places[rows]
            assert images is not None
            positions[:, rows] = images.positions[:, own]
            image_rows.append(rows[images.inputs[EXPERT_TYPES][0, own] > 0])
            for first, clip in images.clips.items():
                part = slice(*np.searchsorted(own, [first, first + self._spec.feature_count(clip)]))
                if part.start < part.stop:
                    wanted.setdefault(clip.digest, (clip, []))[1].append((own[part] - first, rows[part]))
        return MultimodalInputs(positions, np.concatenate(image_rows), self._encoder_batches(wanted))

    def _encoder_batches(self, wanted: Wanted) -> list[EncoderBatch]:
        encoder_batches = [self._encoder_batch([], wanted)] if self._held.keys() & wanted else []
        while wanted:
            clips = [clip for clip, _ in wanted.values()]
            patches = np.cumsum([len(clip.pixels) for clip in clips])
            clips = clips[: max(int(np.searchsorted(patches, self._batch_patches, "right")), 1)]
            firsts = np.cumsum([0, *map(self._spec.feature_count, clips)]).tolist()
            self._held = dict(zip((clip.digest for clip in clips), firsts, strict=False))
            encoder_batches.append(self._encoder_batch(clips, wanted))
        return encoder_batches

    def _encoder_batch(self, clips: list[Clip], wanted: Wanted) -> EncoderBatch:
        """Takes the held clips out of `wanted`."""
        held = [(first, wanted.pop(digest)[1]) for digest, first in self._held.items() if digest in wanted]
        pairs = [(first + features, rows) for first, uses in held for features, rows in uses]
        return EncoderBatch(clips, *np.concatenate(pairs, axis=1))
