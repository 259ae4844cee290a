"""The DeepEP that `paddlepaddle-gpu` 3.3 ships."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.device import get_stream_from_external
from paddle.device.cuda.graphs import CUDAGraph
from paddle.distributed.communication.deep_ep import Buffer

HIDDEN_SIZES = (1536, 2048, 4096, 5120, 6144, 7168, 8192)
MOST_CHOICES = 9

from_dlpack = paddle.utils.dlpack.from_dlpack


def create(group: Any, nvlink_bytes: int, rdma_bytes: int, queue_pairs: int) -> Buffer:
    return Buffer(group, nvlink_bytes, rdma_bytes, low_latency_mode=True, num_qps_per_rank=queue_pairs)


def destroy(buffer: Buffer) -> None:
    buffer.runtime = None  # its destructor is the only way, and a traceback may still hold the buffer


def low_latency_dispatch(buffer: Buffer, tokens: Any, choices: Any, most: int, experts: int) -> tuple[Any, ...]:
    return buffer.low_latency_dispatch(
        tokens,
        choices,
        expertwise_scale=None,
        num_max_dispatch_tokens_per_rank=most,
        num_experts=experts,
        use_fp8=False,
    )[:3]


def on_stream(stream: int, ordinal: int) -> AbstractContextManager[Any]:
    """DeepEP, and a graph, run on the stream of the device's context, which the guard replaces."""
    return paddle.device.stream_guard(get_stream_from_external(stream, paddle.CUDAPlace(ordinal)))


def graph_pool() -> int:
    return paddle.base.core.CUDAGraph.gen_new_memory_pool_id()


def capture(action: Callable[[], None], pool: int, ordinal: int) -> Any:
    graph = CUDAGraph(paddle.CUDAPlace(ordinal), "relaxed", pool)
    graph.capture_begin()
    try:
        action()
    finally:
        graph.capture_end()
    return graph
