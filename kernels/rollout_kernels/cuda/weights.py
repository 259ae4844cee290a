"""Runs a copy plan in a few launches, from the trainer's memory or through a staging area."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from rollout_kernels.cuda.buffers import scales_of
from rollout_kernels.cuda.kernels.copy import MATRIX_WIDTH, TILES_PER_TASK, copy_pieces
from rollout_kernels.cuda.runtime import DeviceProperties, Pointer, Runtime, launch
from rollout_kernels.cuda.runtime.memory import DeviceMemory, Layout, round_up
from rollout_kernels.frameworks import framework_of, view
from rollout_kernels.frameworks.views import FLOAT_BYTES, FP8, TensorView
from rollout_kernels.interface.batch import places_in_runs
from rollout_kernels.interface.copies import Adapted, Copy, parts_of
from rollout_kernels.interface.device import Device
from rollout_kernels.interface.layers import FP8_BLOCK, Weight

STAGING_BYTES = 256 << 20  # at a time, unless one tensor is larger
_TILES = {"columns": (16, 512), "rows": (64, 128), None: (32, 64)}
_ADAPTED_TILE = (64, 128)
_RANK_STEP = 32
_NO_FACTORS = (0,) * (2 * MATRIX_WIDTH.value + 1)
# By the weight's dtype. Float32 factors are split in two for the tensor cores, which keeps the product about 8 bits
# finer than the weight. Without them a rank of 64 would take longer than the copy.
_PRECISIONS = {"bfloat16": "bf16x3", "float16": "tf32x3", "float32": "ieee", FP8: "tf32"}

Matrix = tuple[int, int, int, int, int]  # as the kernel reads it


class Source(NamedTuple):
    parts: list[TensorView]
    scale_bits: int


class CopyVariant(NamedTuple):
    """Pieces of one kind share a launch."""

    source: str
    target: str
    axis: str | None
    scale_rows: int
    source_scales: str | None = None
    factors: str | None = None
    rank: int = 0  # padded


class WeightWriter:
    def __init__(
        self, runtime: Runtime, memory: DeviceMemory, device: Device, targets: Mapping[Weight, Pointer]
    ) -> None:
        self._runtime = runtime
        self._memory = memory
        self._device = device
        self._targets = targets
        self.tables, self.staging = memory.arena(), memory.arena()

    def write(self, tensors: Sequence[Any], copies: Sequence[Copy]) -> list[Copy]:
        sources = []
        producers = {}
        for tensor in tensors:
            parts = parts_of(tensor)
            views = [view(part) for part in parts]
            scale = int(np.float32(tensor.scale).view(np.int32)) if isinstance(tensor, Adapted) else 0
            sources.append(Source(views, scale))
            for part, memory in zip(parts, views, strict=True):
                producers[type(part), memory.device] = part
        for (_, device), part in producers.items():
            if device.kind == "gpu" and (framework := framework_of(part)):
                self._runtime.follow(framework.current_stream(device.ordinal), device.ordinal)
        try:
            failed = self._write_in_buckets(sources, [copy for copy in copies if not copy.verify])
            return failed + self._write_in_buckets(sources, [copy for copy in copies if copy.verify])
        finally:
            self._runtime.mark()()  # the views must outlive the reads
            self._memory.release(self.staging)

    def _write_in_buckets(self, sources: list[Source], copies: list[Copy]) -> list[Copy]:
        failed: list[Copy] = []
        bucket: list[Copy] = []
        on_gpu: dict[int, Source] = {}
        staged = 0
        for copy in copies:
            if copy.source not in on_gpu:
                source = sources[copy.source]
                if size := sum(_staged_bytes(part) for part in source.parts if part.device != self._device):
                    if staged and staged + size > STAGING_BYTES:
                        failed += self._run(on_gpu, bucket)
                        bucket, on_gpu, staged = [], {}, 0
                    self._memory.require(self.staging, staged + size, "weights on their way to the GPU")
                    source = self._stage(source, self.staging.address + staged)
                    staged += size
                on_gpu[copy.source] = source
            bucket.append(copy)
        return failed + self._run(on_gpu, bucket)

    def _stage(self, source: Source, address: int) -> Source:
        parts = list(source.parts)
        for index, part in enumerate(parts):
            if part.device != self._device:
                self._runtime.copy(address, part.address, part.extent)
                parts[index] = part._replace(address=address)
                address += _staged_bytes(part)
        return source._replace(parts=parts)

    def _run(self, sources: dict[int, Source], copies: list[Copy]) -> list[Copy]:
        if not copies:
            return []
        pieces, kinds = [], defaultdict(list)
        for index, copy in enumerate(copies):
            piece, kind = self._piece(copy, sources[copy.source])
            pieces.append(piece)
            kinds[kind].append(index)

        table, failed = np.array(pieces, np.int64), np.zeros(len(copies), np.int32)
        layout = Layout(self.tables.address)
        uploads: list[tuple[Pointer, np.ndarray]] = [
            (layout.take("int32", failed.size), failed),
            (layout.take("int64", table.size), table),
        ]
        program = []
        for kind, indices in kinds.items():
            tile_rows, tile_columns = _tile(kind)
            tasks = _tasks(np.array(indices), table, tile_rows, tile_columns, downwards=bool(kind.factors))
            uploads.append((layout.take("int32", tasks.size), tasks))
            constants = {
                "SOURCE": tl.uint8 if kind.source == FP8 else triton_type(kind.source),
                "TARGET": triton_type(kind.target),
                "SOURCE_SCALES": kind.source_scales and triton_type(kind.source_scales),
                "SCALE_ROWS": kind.scale_rows,
                "FACTORS": kind.factors and triton_type(kind.factors),
                "PRECISION": _PRECISIONS[kind.target] if kind.factors == "float32" else "ieee",
                "CONTIGUOUS": kind.axis,
                "VERIFY": copies[0].verify,
                "BLOCK_ROWS": tile_rows,
                "BLOCK_COLUMNS": tile_columns,
                "BLOCK_RANK": min(kind.rank, _RANK_STEP),
                "RANK_STEPS": -(-kind.rank // _RANK_STEP),
                "STAGES": 1 if copies[0].verify else _stages(kind, self._runtime.properties.shared_memory),
            }
            warps = _warps(kind, self._runtime.properties)
            program.append(
                launch(
                    copy_pieces, (len(tasks),), uploads[0][0], uploads[1][0], uploads[-1][0], warps=warps, **constants
                )
            )
        self._memory.require(self.tables, layout.size, "the tables of the weight copy")
        for pointer, array in uploads:
            self._runtime.upload(pointer.address, array)
        self._runtime.run(program)
        self._runtime.download(self.tables.address, failed)
        return [copies[index] for index in np.flatnonzero(failed)]

    def _piece(self, copy: Copy, source: Source) -> tuple[tuple[int, ...], CopyVariant]:
        target = self._targets[copy.target]
        base, *factors = copy.oriented(source.parts)
        if len(copy.target.shape) == 1:  # a vector is copied as one row
            start = base.address + copy.source_row * base.strides[0] * FLOAT_BYTES[base.dtype]
            address, matrix = target.plus(copy.target_row).address, (start, 1, copy.rows, 0, base.strides[0])
        else:
            columns = copy.target.shape[1]
            address = target.plus(copy.target_row * columns).address
            matrix = _matrix(base, copy, copy.source_row, copy.rows, copy.source_column, columns)
        axis = None if address % 16 else _contiguous_axis(*matrix)
        kind, scale_rows = CopyVariant(base.dtype, target.dtype, axis, copy.target.scale_rows), copy.target.scale_rows
        scales = scale_rows and scales_of(copy.target, target, copy.target_row // scale_rows).address
        if not factors:
            return (address, *matrix, *_NO_FACTORS, scales), kind
        if len(factors) == 1:
            rows, blocks = factors[0].shape[:-3:-1] if copy.transposed else factors[0].shape[-2:]
            fields = *_matrix(factors[0], copy, 0, rows, 0, blocks), copy.source_row, copy.source_column, 0, 0, 0, 0
            return (address, *matrix, *fields, scales), kind._replace(source_scales=factors[0].dtype)
        rank = source.parts[1].shape[-1]
        left = _matrix(factors[0], copy, copy.source_row, copy.rows, 0, rank)
        right = _matrix(factors[1], copy, 0, rank, copy.source_column, columns)
        if not axis == _contiguous_axis(*left) == _contiguous_axis(*right):
            axis = None
        kind = kind._replace(axis=axis, factors=factors[0].dtype, rank=16 if rank <= 16 else round_up(rank, _RANK_STEP))
        return (address, *matrix, *left, *right, source.scale_bits, scales), kind


def triton_type(dtype: str) -> Any:
    return tl.float8e4nv if dtype == FP8 else getattr(tl, dtype)


def _tile(kind: CopyVariant) -> tuple[int, int]:
    return (FP8_BLOCK, FP8_BLOCK) if kind.scale_rows else _ADAPTED_TILE if kind.factors else _TILES[kind.axis]


def _warps(kind: CopyVariant, properties: DeviceProperties) -> int:
    if kind.factors and properties.capability // 10 == 10:
        return 16  # with 4 or 8, Triton gives each of the rank's steps its own tensor memory, and runs out
    return 4 if kind.factors and not kind.scale_rows else 8


def _stages(kind: CopyVariant, shared_memory: int) -> int:
    """A product takes so many registers that a multiprocessor runs one block, which must load tiles ahead."""
    if not (kind.factors and kind.axis):
        return 1
    rows, columns = _tile(kind)
    tile = rows * columns * FLOAT_BYTES[kind.source] + (rows + columns) * kind.rank * FLOAT_BYTES[kind.factors]
    return max(1, min(3, (shared_memory - 4 * rows * columns) // tile))  # the rest is for changes of layout


def _staged_bytes(part: TensorView) -> int:
    return round_up(part.extent, 256)


def _matrix(part: TensorView, copy: Copy, row: int, rows: int, column: int, columns: int) -> Matrix:
    row_stride, column_stride = part.strides[:-3:-1] if copy.transposed else part.strides[-2:]
    first = (copy.source_matrix or 0) * part.strides[0] + row * row_stride + column * column_stride
    return part.address + first * FLOAT_BYTES[part.dtype], rows, columns, row_stride, column_stride


def _contiguous_axis(address: int, rows: int, columns: int, row_stride: int, column_stride: int) -> str | None:
    if address % 16 or columns % 8:
        return None
    if column_stride == 1 and row_stride % 8 == 0:
        return "columns"
    return "rows" if row_stride == 1 and column_stride % 8 == 0 and rows % 8 == 0 else None


def _tasks(indices: np.ndarray, pieces: np.ndarray, tile_rows: int, tile_columns: int, downwards: bool) -> np.ndarray:
    down, across = -(-pieces[indices, 2] // tile_rows), -(-pieces[indices, 3] // tile_columns)
    strides = across if downwards else np.ones_like(across)
    counts = -(-(down * across // strides) // TILES_PER_TASK.value) * strides
    task, strides = places_in_runs(counts), np.repeat(strides, counts)
    firsts = task // strides * strides * TILES_PER_TASK.value + task % strides
    return np.stack([np.repeat(indices, counts), firsts], 1).astype(np.int32)
