"""All that differs between devices: memory, and who multiplies matrices.

Paddle creates tensors on the process's current device, which is the trainer's to choose. So the backend creates
them only here, and elsewhere uses only ops that run where their inputs are.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from rollout_kernels.frameworks import imported_frameworks
from rollout_kernels.frameworks import paddle as paddle_framework
from rollout_kernels.interface.device import CPU, Device
from rollout_kernels.paddle.gemm import multiply, multiply_groups
from rollout_kernels.paddle.runtime.mappings import can_map, map_memory
from rollout_kernels.paddle.runtime.threads import Threads

HEADROOM_BYTES = 1 << 30  # left free for a step's activations
# Address space that is taken at first use: by OpenBLAS's buffers and malloc's arenas, and by Paddle's MKL.
BUFFER_BYTES, MKL_BYTES = 96 << 20, 160 << 20
FEW_VALUES = 8192  # up to here, copying a tensor is quicker than sharing it
XPU_VISIBILITY = ("XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # in the launcher's order


class Place(ABC):
    """An accelerator."""

    tile_bytes = 256 << 20  # attention and sampling work on about this much at a time

    def __init__(self, device: Device) -> None:
        self._device, self._place = device, paddle.device._convert_to_place(str(device))

    def upload(self, array: np.ndarray) -> Tensor:
        return self._tensor(array, zero_copy=False)

    def _tensor(self, array: np.ndarray, zero_copy: bool) -> Tensor:
        """`paddle.to_tensor` and `Tensor(...)` leak 100 bytes a call, which in a week is gigabytes."""
        tensor = paddle._C_ops.empty([0], paddle.float32, self._place)
        tensor.get_tensor().set(array, self._place, zero_copy)
        return tensor

    def empty(self, shapes: Sequence[tuple[int, ...]], dtype: str) -> list[Tensor]:
        """Tensors of garbage, to be dropped together. `paddle.empty` takes no place in Paddle 3.0."""
        return [paddle._C_ops.empty(list(shape), getattr(paddle, dtype), self._place) for shape in shapes]

    def move(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._place)

    def write_rows(self, target: Tensor, first: int, rows: Tensor) -> None:
        target[first : first + rows.shape[0]] = rows

    def free_bytes(self) -> float | None:
        """What the device could still give, in pieces. None if Paddle cannot tell."""
        return None

    def has_room(self, size: int) -> bool:
        """Tries too, because free memory need not be in one piece."""
        size += HEADROOM_BYTES
        if (free := self.free_bytes()) is not None and size > free:
            return False
        try:
            self.empty([(size // 4096, 1024)], "float32")
        except MemoryError:
            return False
        self.give_back()  # or tensors would be carved from the trial's block, and keep all of it
        return True

    @abstractmethod
    def give_back(self) -> None:
        """Pass freed memory on from Paddle's allocator to whoever needs it."""

    def compute(self, step: Callable[[], Any]) -> Any:
        """Run a step, with whatever its GEMMs need."""
        return step()

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor.astype(dtype)

    def matmul(self, left: Tensor, right: Tensor, transpose: bool = False) -> Tensor:
        return paddle.matmul(left, right, transpose_y=transpose)

    def grouped_matmul(self, rows: Tensor, stack: Tensor, counts: np.ndarray) -> Tensor:
        """Project the first `counts[0]` float32 rows by the first of the stacked [out, in] matrices, and so on.

        Here as one batch, with every group padded to the largest.
        """
        starts, most = np.cumsum(counts) - counts, counts.max()
        padded = np.minimum(starts[:, None] + np.arange(most), counts.sum() - 1)
        batch = rows.astype(stack.dtype).gather(self.upload(padded.ravel())).reshape([*padded.shape, -1])
        gemms = self.matmul(batch, stack.reshape([len(counts), -1, stack.shape[1]]), transpose=True)
        wanted = np.flatnonzero(np.arange(most) < counts[:, None])
        return gemms.flatten(0, 1).gather(self.upload(wanted)).astype("float32")


class GpuPlace(Place):
    def free_bytes(self) -> float:
        return math.inf  # trying tells, and counts what Paddle's allocator has cached

    def has_room(self, size: int) -> bool:
        # Paddle empties its own cache before it gives up, but a PyTorch trainer's is out of its reach.
        for framework in imported_frameworks():
            if framework is not paddle_framework:
                framework.empty_cache(self._device.ordinal)
        return super().has_room(size)

    def give_back(self) -> None:
        paddle_framework.empty_cache(self._device.ordinal)


class XpuPlace(Place):
    def free_bytes(self) -> int | None:
        # The driver numbers all of the machine's cards, where Paddle numbers the visible ones. So `memory_used`,
        # which passes Paddle's number on, reads another card when those are 4 to 7.
        ordinal, core, xpu = self._device.ordinal, paddle.base.core, paddle.device.xpu
        visible = next((os.environ[name] for name in XPU_VISIBILITY if name in os.environ), "all")
        try:
            card = ordinal if visible == "all" else int(visible.split(",")[ordinal])
            total, used = core.get_xpu_device_total_memory(card), core.get_xpu_device_used_memory(card)
        except (IndexError, ValueError, SystemError):
            return None
        if total < HEADROOM_BYTES:  # older builds count in MiB
            return None
        return total - used + xpu.memory_reserved(ordinal) - xpu.memory_allocated(ordinal)

    def give_back(self) -> None:
        paddle_framework.empty_cache_of(self._device, paddle.device.xpu)


class PlugInPlace(Place):
    """A CustomDevice, such as Enflame's GCU. When one is full Paddle gives up without emptying its cache, in which
    the ever larger activations of a rollout leave ever more blocks. So it is emptied here."""

    _reserved = 0  # when the cache was last emptied

    def upload(self, array: np.ndarray) -> Tensor:
        if paddle.device.memory_reserved(self._device.ordinal) > self._reserved + HEADROOM_BYTES // 2:
            self.give_back()
        return super().upload(array)

    def empty(self, shapes: Sequence[tuple[int, ...]], dtype: str) -> list[Tensor]:
        self.give_back()
        try:
            return super().empty(shapes, dtype)
        except OSError as error:  # as Paddle reports any failure of a plug-in's
            raise MemoryError(f"{self._device} could not allocate: {error}") from error

    def write_rows(self, target: Tensor, first: int, rows: Tensor) -> None:
        # Enflame has no slice assignment in half precision, so Paddle would take all of `target` through the host.
        target.scatter_(self.upload(np.arange(first, first + rows.shape[0], dtype=np.int32)), rows)

    def give_back(self) -> None:
        paddle.device.empty_cache()
        self._reserved = paddle.device.memory_reserved(self._device.ordinal)


class HostPlace(Place):
    tile_bytes = 2 << 20  # stays in the cache, and is reused by malloc without page faults

    def __init__(self, weight_bytes: int = 0) -> None:
        super().__init__(CPU)
        # A step's activations take less than the weights, so a small model can run under a tight `ulimit`.
        self._spare = min(HEADROOM_BYTES, weight_bytes + BUFFER_BYTES)
        self._has_mkl = False
        self._threads = Threads()

    def compute(self, step: Callable[[], Any]) -> Any:
        return self._threads.during(step)

    def empty(self, shapes: Sequence[tuple[int, ...]], dtype: str) -> list[Tensor]:
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        memory = map_memory(int(ends[-1]) * np.dtype(dtype).itemsize)
        parts = np.split(np.frombuffer(memory, dtype), ends[:-1])
        arrays = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        tensors = [self._share(array) for array in arrays]
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.shared_array = array
        return tensors

    def has_room(self, size: int) -> bool:
        if not self._has_mkl and can_map(MKL_BYTES):
            one = self.upload(np.ones(1, np.float32))
            self._has_mkl = bool(one * one)  # which loads it, before the cache takes its room
        return self._has_mkl and size + HEADROOM_BYTES <= free_host_bytes() and can_map(size + self._spare)

    def give_back(self) -> None:
        self._threads.stop()

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor  # all is float32 here, and even an idle `astype` takes time

    def matmul(self, left: Tensor, right: Tensor, transpose: bool = False) -> Tensor:
        # Paddle's BLAS is several times slower than NumPy's unless process-wide settings are changed.
        # Even tiny GEMMs stay out of it: a trainer may have given it threads, which would spin against NumPy's.
        first, second = _array(left), _array(right)
        if transpose:
            second = second.swapaxes(-1, -2)
        return self._share(multiply(self._threads, first, second))

    def grouped_matmul(self, rows: Tensor, stack: Tensor, counts: np.ndarray) -> Tensor:
        matrices = _array(stack).reshape(len(counts), -1, stack.shape[1])
        return self._share(multiply_groups(self._threads, _array(rows), matrices, counts))

    def _share(self, array: np.ndarray) -> Tensor:
        return self._tensor(array, zero_copy=True)


def _array(tensor: Any) -> np.ndarray:
    """To read. DLPack takes several microseconds, and a step needs hundreds of these."""
    if (array := getattr(tensor, "shared_array", None)) is not None:
        return array
    return tensor.numpy() if math.prod(tensor.shape) <= FEW_VALUES else np.from_dlpack(tensor)


def open_place(device: Device, dtype: str, max_memory: int | None = None, weight_bytes: int = 0) -> Place:
    if device == CPU:
        if dtype != "float32":
            raise ValueError(f"Paddle has no {dtype} arithmetic on the CPU: use dtype='float32'")
        return HostPlace(weight_bytes)
    # Paddle launches kernels on its current device, whichever one their inputs are on.
    if (current := paddle.device.get_device()) != str(device):
        raise ValueError(
            f"the paddle backend runs on the CPU or on Paddle's current device, which is {current}, not {device}: "
            f"call paddle.device.set_device('{device}') first, in a build of Paddle that has that device"
        )
    place = (
        GpuPlace(device) if device.kind == "gpu" else XpuPlace(device) if device.kind == "xpu" else PlugInPlace(device)
    )
    if max_memory is None and place.free_bytes() is None:
        raise ValueError(
            f"Paddle cannot read how much memory {device} has free: pass max_memory, the bytes that the weights and "
            "the cache may take"
        )
    return place


def free_host_bytes(root: Path = Path("/")) -> float:
    """What Linux could give without swapping, within a container's limit. Other systems do not say."""
    free = math.inf
    if (meminfo := root / "proc/meminfo").exists():
        free = _field(meminfo, "MemAvailable:") * 1024
    group = root / "sys/fs/cgroup"
    if (group / "memory.max").exists() and (limit := (group / "memory.max").read_text().strip()) != "max":
        free = min(free, int(limit) - _field(group / "memory.stat", "anon"))
    return free


def _field(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])
