"""Runs a copy plan in a few launches, from the trainer's memory or through a staging area."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from rollout_kernels.backend import Copy, Weight
from rollout_kernels.cuda.kernels.copy import TILES_PER_JOB, copy_pieces
from rollout_kernels.cuda.memory import DeviceMemory, Layout, round_up
from rollout_kernels.cuda.runtime import ITEM_BYTES, Pointer, Runtime, launch
from rollout_kernels.device import Device
from rollout_kernels.frameworks import framework_of, view
from rollout_kernels.frameworks.views import FLOAT_BYTES, TensorView

STAGING_BYTES = 256 << 20  # at a time, unless one tensor is larger
_TILES = {"columns": (16, 512), "rows": (64, 128), None: (32, 64)}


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
        views = [view(tensor) for tensor in tensors]
        sources = {(type(tensor), v.device): tensor for tensor, v in zip(tensors, views, strict=True)}
        for (_, device), tensor in sources.items():
            if device.kind == "gpu" and (framework := framework_of(tensor)):
                self._runtime.follow(framework.current_stream(device.ordinal), device.ordinal)
        try:
            failed = self._write_in_buckets(views, [copy for copy in copies if not copy.verify])
            return failed + self._write_in_buckets(views, [copy for copy in copies if copy.verify])
        finally:
            self._runtime.mark()()  # the views must outlive the reads
            self._memory.release(self.staging)

    def _write_in_buckets(self, views: list[TensorView], copies: list[Copy]) -> list[Copy]:
        failed: list[Copy] = []
        bucket: list[Copy] = []
        addresses: dict[int, int] = {}
        staged = 0
        for copy in copies:
            source = views[copy.source]
            if source.device == self._device:
                addresses[copy.source] = source.address
            elif copy.source not in addresses:
                if staged and staged + source.extent > STAGING_BYTES:
                    failed += self._run(views, addresses, bucket)
                    bucket, addresses, staged = [], {}, 0
                self._memory.require(self.staging, staged + source.extent, "weights on their way to the GPU")
                addresses[copy.source] = self.staging.address + staged
                self._runtime.copy(addresses[copy.source], source.address, source.extent)
                staged += round_up(source.extent, 256)
            bucket.append(copy)
        return failed + self._run(views, addresses, bucket)

    def _run(self, views: list[TensorView], addresses: dict[int, int], copies: list[Copy]) -> list[Copy]:
        if not copies:
            return []
        pieces = [self._piece(copy, views[copy.source], addresses[copy.source]) for copy in copies]
        kinds = defaultdict(list)
        for index, (copy, piece) in enumerate(zip(copies, pieces, strict=True)):
            kinds[views[copy.source].dtype, self._targets[copy.target].dtype, _contiguous_axis(*piece)].append(index)

        table, failed = np.array(pieces, np.int64), np.zeros(len(copies), np.int32)
        layout = Layout(self.tables.address)
        uploads: list[tuple[Pointer, np.ndarray]] = [
            (layout.take("int32", failed.size), failed),
            (layout.take("int64", table.size), table),
        ]
        program = []
        for (source_dtype, target_dtype, axis), indices in kinds.items():
            jobs = _jobs(np.array(indices), table, *_TILES[axis])
            uploads.append((layout.take("int32", jobs.size), jobs))
            constants = {
                "SOURCE": getattr(tl, source_dtype),
                "TARGET": getattr(tl, target_dtype),
                "CONTIGUOUS": axis,
                "VERIFY": copies[0].verify,
                "BLOCK_ROWS": _TILES[axis][0],
                "BLOCK_COLUMNS": _TILES[axis][1],
            }
            program.append(
                launch(copy_pieces, (len(jobs),), uploads[0][0], uploads[1][0], uploads[-1][0], warps=8, **constants)
            )
        self._memory.require(self.tables, layout.size, "the tables of the weight copy")
        for pointer, array in uploads:
            self._runtime.upload(pointer.address, array)
        self._runtime.run(program)
        self._runtime.download(self.tables.address, failed)
        return [copies[index] for index in np.flatnonzero(failed)]

    def _piece(self, copy: Copy, source: TensorView, address: int) -> tuple[int, int, int, int, int, int]:
        target = self._targets[copy.target]
        strides, first = source.strides, 0
        if copy.source_matrix is not None:
            strides, first = strides[1:], copy.source_matrix * strides[0]
        row_stride, *column_stride = strides[::-1] if copy.transposed else strides
        first += copy.source_row * row_stride + copy.source_column * sum(column_stride)
        address += first * FLOAT_BYTES[source.dtype]
        if not column_stride:  # a vector is copied as one row
            return address, target.address + copy.target_row * ITEM_BYTES[target.dtype], 1, copy.rows, 0, row_stride
        columns = copy.target.shape[1]
        return address, target.plus(copy.target_row * columns).address, copy.rows, columns, row_stride, column_stride[0]


def _contiguous_axis(
    source: int, target: int, rows: int, columns: int, row_stride: int, column_stride: int
) -> str | None:
    if source % 16 or target % 16 or columns % 8:
        return None
    if column_stride == 1 and row_stride % 8 == 0:
        return "columns"
    return "rows" if row_stride == 1 and column_stride % 8 == 0 and rows % 8 == 0 else None


def _jobs(indices: np.ndarray, pieces: np.ndarray, tile_rows: int, tile_columns: int) -> np.ndarray:
    tiles = -(-pieces[indices, 2] // tile_rows) * -(-pieces[indices, 3] // tile_columns)
    counts = -(-tiles // TILES_PER_JOB.value)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.stack([np.repeat(indices, counts), within * TILES_PER_JOB.value], 1).astype(np.int32)
