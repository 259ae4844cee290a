"""The launches of a GEMM with a weight: cuBLAS's or Triton's, and before one in FP8 the rounding of its inputs."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from rollout_kernels.cuda.buffers import Quantised, Weights, Workspace, scales_of
from rollout_kernels.cuda.kernels import fp8
from rollout_kernels.cuda.kernels.activation import gate
from rollout_kernels.cuda.kernels.gemm import gemm
from rollout_kernels.cuda.runtime import BlasGemm, Call, Launch, Pointer, launch
from rollout_kernels.cuda.runtime.memory import round_up
from rollout_kernels.cuda.tuning import ROW_TILES, SKINNY_ROWS, GemmTile, Tuning
from rollout_kernels.frameworks.views import FP8
from rollout_kernels.interface.layers import FP8_BLOCK, Linear, Weight

BLAS_ROWS = 128  # in FP8 cuBLAS needs a multiple of 4, and picks better tiles for one of these


class Projected(NamedTuple):
    """A GEMM whose partial sums and bias are left for the kernel that reads it to add up."""

    parts: Pointer | None
    bias: Pointer | None
    splits: int


@dataclass
class Gemms:
    """Appends to `program`."""

    tuning: Tuning
    weights: Weights
    work: Workspace
    program: list[Launch | BlasGemm | Call] = field(default_factory=list)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Pointer | int | None, **options: Any) -> None:
        self.program.append(launch(kernel, grid, *args, **options))

    def pointer(self, weight: Weight | None) -> Pointer | None:
        return None if weight is None else self.weights.pointers[weight]

    def project(self, inputs: Pointer, linear: Linear, count: int, exact: bool = False) -> Projected:
        """Into the scratch area, in float32 if `exact` or if there is little of it."""
        tile = self.tuning.gemm(count, linear.weight, splittable=True)
        little = tile and (tile.splits > 1 or count <= SKINNY_ROWS)
        out = self.work.scratch.cast("float32" if exact or little else self.tuning.spec.dtype)
        self._multiply(out, inputs, linear.weight, count, tile)
        return Projected(out, self.pointer(linear.bias), tile.splits if tile else 1)

    def multiply(self, out: Pointer, inputs: Pointer, weight: Weight, count: int, add: bool = False) -> Pointer:
        self._multiply(out, inputs, weight, count, self.tuning.gemm(count, weight, splittable=False), add=add)
        return out

    def gated(self, inputs: Pointer, gate_up: Linear, count: int) -> Pointer:
        out, width = self.work.gated, gate_up.weight.shape[0] // 2
        tile = self.tuning.gemm(count, gate_up.weight, splittable=False)
        if tile and not gate_up.bias:
            self._multiply(out, inputs, gate_up.weight, count, tile, gated=True)
            return out
        parts, bias, splits = self.project(inputs, gate_up, count)
        result = self.in_fp8(self.work.quantised, count) if self.tuning.spec.quantization else (out, None, None)
        self.launch(gate, (count, cdiv(width, 2048)), *result, parts, bias, WIDTH=width, BLOCK=2048, SPLITS=splits)
        return result[0]

    def in_fp8(self, space: Quantised, count: int) -> tuple[Pointer, Pointer, int]:
        """Values, scales, and the stride of a row's scales."""
        return *space, round_up(count, BLAS_ROWS) if self.tuning.lays_scales_for_blas(count) else 1

    def operands(self, inputs: Pointer, weight: Weight, count: int) -> tuple[Any, ...]:
        """The inputs with their scales and stride, and the weight with its scales."""
        values, depth, work = self.weights.pointers[weight], weight.shape[1], self.work
        if not weight.scale_rows:
            return inputs, None, None, values, None
        rounded = self.in_fp8(work.quantised_normed if inputs == work.normed else work.quantised, count)
        if inputs != work.normed and inputs.dtype != FP8:
            block = min(max(next_power_of_2(depth), FP8_BLOCK), 1024 if count <= SKINNY_ROWS else 4096)
            self.launch(fp8.quantise, (count, cdiv(depth, block)), *rounded, inputs, WIDTH=depth, BLOCK=block)
        return *rounded, values, scales_of(weight, values)

    def _multiply(
        self,
        out: Pointer,
        inputs: Pointer,
        weight: Weight,
        count: int,
        tile: GemmTile | None,
        gated: bool = False,
        add: bool = False,
    ) -> None:
        (stacked, depth), operands = weight.shape, self.operands(inputs, weight, count)
        inputs, input_scales, padded_rows, pointer, weight_scales = operands
        if tile is None:
            shape, scales = (padded_rows or count, stacked, depth), input_scales and (input_scales, weight_scales)
            self.program.append(BlasGemm(out, inputs, pointer, *shape, self.work.gemm_scratch, add, scales))
            return
        width = stacked // 2 if gated else stacked
        width_unit, depth_unit = math.gcd(width, 16), math.gcd(depth, tile.depth)
        runs = cdiv(count, tile.rows * ROW_TILES)
        grid = cdiv(count, tile.rows * runs), cdiv(stacked, tile.width), runs * tile.splits
        upcoming = pointer.plus(stacked * depth)  # weights are stored in the order of their use
        stored_after = self.weights.arena.address + self.weights.size - upcoming.address
        ahead = self.tuning.prefetch_bytes if count <= tile.rows else 0
        self.launch(
            gemm,
            grid,
            *(out, *operands, count),
            *(width // width_unit, depth // depth_unit, tile.splits),
            ahead // (stacked * tile.splits) // 128 * 128,
            min(ahead // 2, stored_after) // (math.prod(grid) * tile.warps) // 128 * 128,
            WIDTH_UNIT=width_unit,
            DEPTH_UNIT=depth_unit,
            SCALE_ROWS=weight.scale_rows,
            GATED=gated,
            ADD=add,
            WARPS=tile.warps,
            START_IN_LOOP=self.tuning.properties.capability == 90,  # Blackwell's pipelined loops cannot hold the signal
            **tile.launch_options(),
        )
