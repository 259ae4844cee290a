"""Expert exchange over DeepEP, with a buffer that exists only while the engine generates."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, cast

from rollout_kernels.cuda.moe import HeldExperts, Routed
from rollout_kernels.cuda.runtime import Call, DeviceProperties, Pointer, Program, Runtime
from rollout_kernels.cuda.runtime.memory import DeviceMemory
from rollout_kernels.cuda.tuning import LOW_LATENCY_TOKENS
from rollout_kernels.frameworks.lending import lend
from rollout_kernels.interface.device import Device
from rollout_kernels.interface.model import ModelSpec
from rollout_kernels.interface.ranks import Peers

DTYPE = "bfloat16"
RANK_COUNTS = (2, 4, 8, 16, 24, 32, 64, 128, 144, 160)  # those that both libraries have configs for


class Library(Protocol):
    """A framework's build of DeepEP, and what running it on the engine's stream takes."""

    Buffer: Any
    HIDDEN_SIZES: tuple[int, ...]  # that its low-latency kernels are compiled for
    MOST_CHOICES: int

    def create(self, group: Any, nvlink_bytes: int, rdma_bytes: int, queue_pairs: int) -> Any: ...

    def destroy(self, buffer: Any) -> None: ...

    def low_latency_dispatch(self, buffer: Any, tokens: Any, choices: Any, most: int, experts: int) -> tuple[Any, ...]:
        """The received tokens, their counts and a handle."""

    def from_dlpack(self, capsule: Any) -> Any: ...

    def on_stream(self, stream: int, ordinal: int) -> AbstractContextManager[Any]: ...

    def graph_pool(self) -> Any: ...

    def capture(self, action: Callable[[], None], pool: Any, ordinal: int) -> Any:
        """A graph with a `replay` method, whose tensors come from a pool that nothing else allocates from."""


def find_library(framework: str, spec: ModelSpec, properties: DeviceProperties, ranks: int) -> Library | None:
    """None if DeepEP is not installed for that framework, or cannot take the model."""
    try:
        library = cast(Library, importlib.import_module(f"rollout_kernels.frameworks.{framework}.deep_ep"))
    except ImportError:
        return None
    fits = spec.dtype == DTYPE and spec.hidden_size in library.HIDDEN_SIZES and ranks in RANK_COUNTS
    fits = fits and spec.moe is not None and spec.moe.top_k <= library.MOST_CHOICES
    return library if fits and properties.capability >= 90 else None


@dataclass(frozen=True)
class DeepEPBuffer:
    """The size of one buffer that serves both modes. The formulas are the library's, as they differ by release."""

    library: Library
    hidden_size: int
    experts: int
    ranks: int
    tokens_per_rank: int = LOW_LATENCY_TOKENS

    @property
    def nvlink_bytes(self) -> int:
        return max(config.get_nvl_buffer_size_hint(2 * self.hidden_size, self.ranks) for config in self._configs)

    @property
    def rdma_bytes(self) -> int:
        shape = self.tokens_per_rank, self.hidden_size, self.ranks, self.experts
        normal = (config.get_rdma_buffer_size_hint(2 * self.hidden_size, self.ranks) for config in self._configs)
        return max(self.library.Buffer.get_low_latency_rdma_size_hint(*shape), *normal)

    @property
    def queue_pairs(self) -> int:
        """Low latency takes one for each held expert; normal traffic between nodes, one for each multiprocessor."""
        return max(self.experts // self.ranks, self.library.Buffer.num_sms if self.ranks > 8 else 1)

    @property
    def _configs(self) -> tuple[Any, Any]:
        return self.library.Buffer.get_dispatch_config(self.ranks), self.library.Buffer.get_combine_config(self.ranks)


class DeepEPBufferManager:
    """One engine's `Exchange` over DeepEP. `acquire` and `release` are collective."""

    name = "deep_ep"

    def __init__(
        self, size: DeepEPBuffer, group: Any, peers: Peers, runtime: Runtime, memory: DeviceMemory, device: Device
    ) -> None:
        self._size, self._library, self._group, self._peers = size, size.library, group, peers
        self._runtime, self._memory, self._device = runtime, memory, device
        self._buffer: Any = None  # the only reference: Paddle frees a buffer when the last one goes
        self._dirty = False
        self._graphs: dict[int, Any] = {}
        self._pool: Any = None

    def acquire(self) -> None:
        if self._buffer is not None:
            return
        size = self._size
        needed = size.nvlink_bytes + size.rdma_bytes
        short = [rank for rank, fits in enumerate(self._peers.gather(self._memory.has_room(needed))) if not fits]
        if short:
            raise MemoryError(f"DeepEP's buffer needs {needed / 2**20:.0f} MiB, which rank {short[0]} does not have")
        self._buffer = self._library.create(self._group, size.nvlink_bytes, size.rdma_bytes, size.queue_pairs)
        self._memory.expert_buffers, self._dirty, self._pool = needed, True, self._library.graph_pool()

    def release(self) -> None:
        """Queued work must have finished. The graphs go too, because the next buffer has other addresses."""
        if self._buffer is None:
            return
        self._graphs.clear()
        self._peers.gather(None)  # destroying waits for every rank, with no time limit
        self._library.destroy(self._buffer)
        self._buffer, self._pool, self._memory.expert_buffers = None, None, 0
        self._memory.empty_trainers_caches()  # DeepEP's own tensors came from there

    def mix(self, routed: Routed, held: HeldExperts, all_decoding: bool) -> Program:
        mode = self._low_latency if all_decoding and routed.rows <= self._size.tokens_per_rank else self._normal

        def action() -> None:
            with self._on_stream():
                top_k = held.space.moe.top_k
                tokens = self._lend(routed.tokens, routed.rows, self._size.hidden_size)
                choices, weights = (self._lend(p, routed.rows, top_k) for p in (routed.choices, routed.weights))
                try:
                    result = mode(tokens, choices, weights, held)
                except RuntimeError as error:
                    if "timeout" not in str(error):
                        raise
                    raise TimeoutError(f"a rank did not join DeepEP's exchange: {error}") from error
                self._runtime.copy(routed.out.address, result.data_ptr(), 2 * routed.rows * self._size.hidden_size)

        return [Call(action)]

    def graph(self, rows: int, program: Program) -> Callable[[], None]:
        def run() -> None:
            self._runtime.run(program)

        def replay() -> None:
            with self._on_stream():
                if self._dirty:
                    size = self._size
                    self._buffer.clean_low_latency_buffer(size.tokens_per_rank, size.hidden_size, size.experts)
                    self._dirty = False
                if rows not in self._graphs:
                    self._graphs[rows] = self._library.capture(run, self._pool, self._device.ordinal)
                self._graphs[rows].replay()

        return replay if rows <= self._size.tokens_per_rank else run  # normal dispatch waits for the host

    def _low_latency(self, tokens: Any, choices: Any, weights: Any, held: HeldExperts) -> Any:
        size, space = self._size, held.space
        received, counts, handle = self._library.low_latency_dispatch(
            self._buffer, tokens, choices, size.tokens_per_rank, size.experts
        )
        capacity, pairs = size.ranks * size.tokens_per_rank, size.ranks * choices.shape[0] * choices.shape[1]
        inputs = Pointer(received.data_ptr(), DTYPE)
        self._runtime.run(held.run_sorted(inputs, Pointer(counts.data_ptr(), "int32"), capacity, pairs))
        results = self._lend(space.results, space.held, capacity, size.hidden_size)
        return self._buffer.low_latency_combine(results, choices, weights, handle)[0]

    def _normal(self, tokens: Any, choices: Any, weights: Any, held: HeldExperts) -> Any:
        self._dirty = True
        per_rank, per_node, per_expert, in_rank, _ = self._buffer.get_dispatch_layout(choices, self._size.experts)
        received, choices, weights, _, handle, _ = self._buffer.dispatch(
            tokens,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=choices,
            topk_weights=weights,
        )
        if rows := received.shape[0]:
            inputs = Pointer(received.data_ptr(), DTYPE)
            routing = Pointer(choices.data_ptr(), "int64"), Pointer(weights.data_ptr(), "float32")
            self._runtime.run(held.run(Routed(rows, inputs, *routing, out=inputs)))
        return self._buffer.combine(received, handle)[0]

    def _on_stream(self) -> AbstractContextManager[Any]:
        return self._library.on_stream(self._runtime.stream, self._device.ordinal)

    def _lend(self, pointer: Pointer, *shape: int) -> Any:
        return self._library.from_dlpack(lend(pointer.address, shape, pointer.dtype, self._device))
