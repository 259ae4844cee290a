"""A step's images, as launches: the tower, and its features' way into the decoder."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from triton import cdiv, next_power_of_2

from rollout_kernels.cuda.buffers import Weights, Workspace
from rollout_kernels.cuda.kernels import vision as kernels
from rollout_kernels.cuda.kernels.norm import add_and_norm
from rollout_kernels.cuda.runtime import ITEM_BYTES, BlasGemm, Call, Launch, Pointer, Program, Runtime, launch
from rollout_kernels.cuda.runtime.memory import DeviceMemory, Layout
from rollout_kernels.cuda.tuning import PREFILL_TOKENS, AttentionTile, Tuning
from rollout_kernels.interface.batch import Clip, MultimodalInputs, places_in_runs
from rollout_kernels.interface.layers import Linear, Weight
from rollout_kernels.interface.sequence_table import Ints
from rollout_kernels.interface.vision import LayerNorm, VisionSpec, frame_sizes

COLUMNS = 1024  # that one program of a row-wise kernel takes


class TowerSpace:
    """One encoder batch's activations. They lie over the decoder's, not in use yet, and may reach beyond them."""

    def __init__(self, work: Workspace, tuning: Tuning, tower: VisionSpec, patches: int) -> None:
        layout, dtype, width = Layout(work.normed.address), tuning.spec.dtype, tower.width
        take = layout.take
        self.pixels = take("float32", patches, tower.patch_values)
        self.angles = take("float32", patches, width // tower.heads // 2)
        self.items, self.pairs = take("int32", patches, 3), take("int32", patches, 2)
        self.stream = take("float32", patches, max(width, cdiv(tuning.spec.hidden_size, tower.merge**2)))
        self.normed = take(dtype, patches, width)
        self.gathered = take(dtype, patches, max(2 * width, tower.patch_values))
        self.wide = take(dtype, patches, max(3 * width, tower.inner_size))
        self.end = work.normed.address - work.arena.address + layout.size


class StepImages(NamedTuple):
    """For a step with `MultimodalInputs`, which is never a graph."""

    placing: Program  # follows `embed`: replaces the placeholders' rows and all angles, and fills the next two
    text_live: Pointer
    image_live: Pointer
    mixed: Pointer  # for the image experts' results
    merging: Program  # puts those among the text experts'


class Images:
    def __init__(
        self, runtime: Runtime, memory: DeviceMemory, tuning: Tuning, weights: Weights, work: Workspace
    ) -> None:
        assert tuning.spec.vision
        self.tuning, self.weights, self.work, self.tower = tuning, weights, work, tuning.spec.vision
        self._runtime, self._memory, self._arena = runtime, memory, memory.arena()
        layout, spec = Layout(self._arena.address), tuning.spec
        self._text_live, self._image_live, self._targets, self._sources = (
            layout.take("int32", PREFILL_TOKENS) for _ in range(4)
        )
        self._image_rows, self._tokens = layout.take("int32", PREFILL_TOKENS), layout.take("int32", PREFILL_TOKENS, 4)
        self._mixed = layout.take(spec.dtype, PREFILL_TOKENS, spec.hidden_size)
        self.features = layout.take(spec.dtype, 0)  # last, as a large image needs more

    def wake(self) -> None:
        """Takes enough for any encoder batch but one of a single larger clip, before the cache can take it."""
        self._make_room(PREFILL_TOKENS * self.tower.merge**2)

    def prepare(self, multimodal: MultimodalInputs, rows: int) -> StepImages:
        spec, work = self.tuning.spec, self.work
        tokens = np.zeros((rows, 4), np.int32)
        tokens[: multimodal.positions.shape[1], :3], tokens[multimodal.image_rows, 3] = multimodal.positions.T, 1
        program: list[Launch | BlasGemm | Call] = [
            self.upload(self._tokens, tokens),
            self.upload(self._image_rows, multimodal.image_rows),
        ]
        program += (
            launch(
                kernels.mark_tokens,
                (rows,),
                *(angles, self._text_live, self._image_live, work.live, work.frequencies[rotary], self._tokens),
                HALF=len(rotary.frequencies),
                HALF_BLOCK=next_power_of_2(len(rotary.frequencies)),
                SPATIAL=self.tower.spatial_pairs,
                warps=1,
            )
            for rotary, angles in work.angles.items()
        )
        for clips, features, targets in multimodal.encoder_batches:
            if clips:
                encoding = Encoding(self, self._make_room(int(frame_sizes(clips).sum())), clips)
                self.tower.forward(encoding)
                program += encoding.program
            program += self.upload(self._targets, targets), self.upload(self._sources, features)
            lists = self._targets, self._sources
            program.append(_copy_rows(work.residual, self.features, *lists, len(targets), spec.hidden_size))
        count, lists = len(multimodal.image_rows), (self._image_rows, self._image_rows)
        merging = []
        if count and spec.moe:
            merging.append(_copy_rows(work.experts.mixed, self._mixed, *lists, count, spec.hidden_size))
        return StepImages(program, self._text_live, self._image_live, self._mixed, merging)

    def upload(self, pointer: Pointer, array: np.ndarray) -> Call:
        return Call(
            functools.partial(self._runtime.upload, pointer.address, np.ascontiguousarray(array, pointer.dtype))
        )

    def _make_room(self, patches: int) -> TowerSpace:
        space = TowerSpace(self.work, self.tuning, self.tower, patches)
        end = self.features.plus(patches // self.tower.merge**2 * self.tuning.spec.hidden_size)
        self._memory.require(self.work.arena, space.end, f"the activations of {patches} image patches")
        self._memory.require(self._arena, end.address - self._arena.address, f"the features of {patches} image patches")
        return space


class Activations(NamedTuple):
    values: Pointer
    height: int
    width: int
    bias: Pointer | None = None  # of a stream: left for the next norm to add


class Encoding:
    """Implements `VisionOps`."""

    def __init__(self, images: Images, space: TowerSpace, clips: Sequence[Clip]) -> None:
        self._images, self._space, self._clips, self._tower = images, space, clips, images.tower
        self._pointers = images.weights.pointers
        head_bytes = self._tower.width // self._tower.heads * ITEM_BYTES[images.tuning.spec.dtype]
        self._tile = (
            AttentionTile(128, 64, 8, 3, items=0) if head_bytes <= 192 else AttentionTile(32, 32, 4, 2, items=0)
        )
        self._items = _frame_items(frame_sizes(clips), self._tile.rows)
        self.program: list[Launch | BlasGemm | Call] = [
            images.upload(space.items, self._items),
            images.upload(space.angles, self._tower.patch_angles(clips)),
            images.upload(space.pairs, self._tower.frame_pairs(clips)),
        ]

    def patches(self) -> Activations:
        space, count, width = self._space, 0, self._tower.patch_values
        for clip in self._clips:
            self.program.append(self._images.upload(space.pixels.plus(count * width), clip.pixels))
            count += len(clip.pixels)
        self.program.append(_copy_rows(space.gathered, space.pixels, None, None, count, width))
        return Activations(space.gathered, count, width)

    def project(self, inputs: Activations, linear: Linear) -> Activations:
        return self._multiply(self._space.stream, inputs, linear)

    def add_projection(self, hidden: Activations, inputs: Activations, linear: Linear) -> Activations:
        return self._multiply(hidden.values, inputs, linear, add=True)

    def layer_norm(self, hidden: Activations, norm: LayerNorm) -> Activations:
        out, block = self._space.normed, next_power_of_2(hidden.width)
        self.program.append(
            launch(
                kernels.add_and_layer_norm,
                (hidden.height,),
                *(out, hidden.values, hidden.bias, self._pointers[norm.gain], self._pointers[norm.bias]),
                WIDTH=hidden.width,
                BLOCK=block,
                EPS=self._tower.norm_eps,
                warps=min(max(block // 512, 1), 8),
            )
        )
        return Activations(out, hidden.height, hidden.width)

    def attend(self, inputs: Activations, qkv: Linear) -> Activations:
        space, tile, heads = self._space, self._tile, self._tower.heads
        projected, head_dim = self._multiply(space.wide, inputs, qkv), inputs.width // heads
        front = max(next_power_of_2(head_dim) // 2, 16)
        self.program += [
            launch(
                kernels.rotate_patches,
                (inputs.height, 3),
                *(projected.values, projected.bias, space.angles),
                HEADS=heads,
                HEAD_BLOCK=next_power_of_2(heads),
                HALF=head_dim // 2,
                HALF_BLOCK=next_power_of_2(head_dim // 2),
            ),
            launch(
                kernels.attend_in_frames,
                (len(self._items), heads),
                *(inputs.values, projected.values, space.items),
                HEADS=heads,
                DIM=head_dim,
                FRONT=front,
                BACK=next_power_of_2(max(head_dim - front, 16)),
                BLOCK_M=tile.rows,
                BLOCK_N=tile.slots,
                warps=tile.warps,
                stages=tile.stages,
            ),
        ]
        return inputs

    def project_gelu(self, inputs: Activations, linear: Linear, quick: bool) -> Activations:
        values, height, width, bias = self._multiply(self._space.wide, inputs, linear)
        grid = height, cdiv(width, COLUMNS)
        self.program.append(launch(kernels.gelu, grid, values, bias, WIDTH=width, BLOCK=COLUMNS, QUICK=quick))
        return Activations(values, height, width)

    def pair_frames(self, inputs: Activations) -> Activations:
        space, count = self._space, 2 * sum(map(self._tower.feature_count, self._clips))
        self.program.append(_copy_rows(space.gathered, inputs.values, None, space.pairs, count, inputs.width))
        return Activations(space.gathered, count, inputs.width)

    def keep_features(self, hidden: Activations, norm: Weight) -> None:
        self.program.append(
            launch(
                add_and_norm,
                (hidden.height,),
                *(self._images.features, None, None, None, None),
                *(hidden.values, None, hidden.bias, self._pointers[norm], None),
                HIDDEN=hidden.width,
                HIDDEN_BLOCK=next_power_of_2(hidden.width),
                SPLITS=0,
                PARTS_SCALE=1.0,
                SCALE=1.0,
                EPS=self._images.tuning.spec.norm_eps,
                warps=min(max(next_power_of_2(hidden.width) // 256, 1), 8),
            )
        )

    def _multiply(self, out: Pointer, inputs: Activations, linear: Linear, add: bool = False) -> Activations:
        width, depth = linear.weight.shape
        height, weight = inputs.height * inputs.width // depth, self._pointers[linear.weight]
        scratch = self._images.work.gemm_scratch
        self.program.append(BlasGemm(out, inputs.values, weight, height, width, depth, scratch, add))
        return Activations(out, height, width, self._pointers[linear.bias] if linear.bias else None)


def _copy_rows(
    out: Pointer, inputs: Pointer, targets: Pointer | None, sources: Pointer | None, count: int, width: int
) -> Launch:
    grid = count, cdiv(width, COLUMNS)
    return launch(kernels.copy_rows, grid, out, inputs, targets, sources, WIDTH=width, BLOCK=COLUMNS)


def _frame_items(sizes: Ints, tile_rows: int) -> Ints:
    ends, tiles = sizes.cumsum(dtype=np.int32), -(-sizes // tile_rows)
    items = np.repeat(np.stack([ends - sizes, ends - sizes, ends], 1), tiles, 0)
    items[:, 0] += places_in_runs(tiles) * tile_rows
    return items
