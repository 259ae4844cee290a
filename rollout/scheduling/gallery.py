"""Which images a step encodes, and which of its rows their features replace."""

from collections.abc import Callable

import numpy as np

from rollout.images import EXPERT_TYPES, PromptImages
from rollout_kernels.batch import Ints
from rollout_kernels.vision import Clip, Round, VisionSpec, Visuals

Wanted = dict[int, tuple[Clip, list[tuple[Ints, Ints]]]]  # by digest: some of its features, and the rows for them


class Gallery:
    """Remembers whose features the backend holds: the last round's. A clip that a chunk's end cuts is among them, so
    the next chunk finds it there."""

    def __init__(self, spec: VisionSpec, seats: int, round_tokens: int) -> None:
        self._spec = spec
        self._round_patches = round_tokens * spec.merge**2  # unless one clip has more
        self._ends, self.offsets = np.zeros((2, seats), np.int32)
        self._held: dict[int, int] = {}  # a clip's first feature, by its digest

    def sit(self, seat: int, images: PromptImages | None) -> None:
        self._ends[seat], self.offsets[seat] = (images.end, images.offset) if images else (0, 0)

    def plan(self, seats: Ints, places: Ints, images_of: Callable[[int], PromptImages | None]) -> Visuals | None:
        """For a step that will run, whose tokens have those places in their samples."""
        early = np.flatnonzero(places < self._ends[seats]).astype(np.int32)
        if not len(early):
            return None
        positions = np.tile(places + self.offsets[seats], (3, 1))
        image_rows = []
        wanted: Wanted = {}
        for rows in np.split(early, np.flatnonzero(np.diff(seats[early])) + 1):
            images, own = images_of(int(seats[rows[0]])), places[rows]
            assert images is not None
            positions[:, rows] = images.positions[:, own]
            image_rows.append(rows[images.inputs[EXPERT_TYPES][0, own] > 0])
            for first, clip in images.clips.items():
                part = slice(*np.searchsorted(own, [first, first + self._spec.feature_count(clip)]))
                if part.start < part.stop:
                    wanted.setdefault(clip.digest, (clip, []))[1].append((own[part] - first, rows[part]))
        return Visuals(positions, np.concatenate(image_rows), self._rounds(wanted))

    def _rounds(self, wanted: Wanted) -> list[Round]:
        rounds = [self._round([], wanted)] if self._held.keys() & wanted else []
        while wanted:
            clips = [clip for clip, _ in wanted.values()]
            patches = np.cumsum([len(clip.pixels) for clip in clips])
            clips = clips[: max(int(np.searchsorted(patches, self._round_patches, "right")), 1)]
            firsts = np.cumsum([0, *map(self._spec.feature_count, clips)]).tolist()
            self._held = dict(zip((clip.digest for clip in clips), firsts, strict=False))
            rounds.append(self._round(clips, wanted))
        return rounds

    def _round(self, clips: list[Clip], wanted: Wanted) -> Round:
        """Takes the held clips out of `wanted`."""
        held = [(first, wanted.pop(digest)[1]) for digest, first in self._held.items() if digest in wanted]
        pairs = [(first + features, rows) for first, uses in held for features, rows in uses]
        return Round(clips, *np.concatenate(pairs, axis=1))
