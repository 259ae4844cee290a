"""The standalone DeepEP, under a PyTorch trainer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from deep_ep import Buffer

HIDDEN_SIZES = (2048, 2560, 4096, 5120, 6144, 7168, 8192)
MOST_CHOICES = 9  # newer releases take 11

from_dlpack = torch.from_dlpack
graph_pool = torch.cuda.graph_pool_handle


def create(group: Any, nvlink_bytes: int, rdma_bytes: int, queue_pairs: int) -> Buffer:
    return Buffer(
        group, nvlink_bytes, rdma_bytes, low_latency_mode=True, num_qps_per_rank=queue_pairs, explicitly_destroy=True
    )


def destroy(buffer: Buffer) -> None:
    buffer.destroy()


def low_latency_dispatch(buffer: Buffer, tokens: Any, choices: Any, most: int, experts: int) -> tuple[Any, ...]:
    return buffer.low_latency_dispatch(
        tokens, choices, num_max_dispatch_tokens_per_rank=most, num_experts=experts, use_fp8=False
    )[:3]


def on_stream(stream: int, ordinal: int) -> AbstractContextManager[Any]:
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, ordinal))


def capture(action: Callable[[], None], pool: Any, ordinal: int) -> Any:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="relaxed")  # `torch.cuda.graph` would wait for the whole device
    try:
        action()
    finally:
        graph.capture_end()
    return graph
