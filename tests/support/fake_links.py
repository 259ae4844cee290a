"""Strict fakes of NCCL and of both builds of DeepEP, on host memory and a gloo group.

They keep the real signatures, limits and size formulas, and the rule that a real run does not check: a buffer
must be cleaned between normal and low-latency traffic.
"""

import contextlib
import ctypes
import sys
import types
import weakref

import numpy as np
import torch
import torch.distributed as dist

STREAM = 7  # the host runtime's


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def install(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)
    return module


def install_nccl():
    def array(address, count, datatype):
        dtype = np.dtype({4: np.int64, 6: np.float16, 7: np.float32}[datatype])
        return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)

    def exchange(address, count, datatype, comm, stream):
        assert (comm, stream) == ("comm", STREAM)
        return np.stack(everyones(array(address, count, datatype).copy()))

    def all_reduce(source, target, count, datatype, op, comm, stream):
        array(target, count, datatype)[:] = exchange(source, count, datatype, comm, stream).sum(0)

    def all_gather(source, target, count, datatype, comm, stream):
        values = exchange(source, count, datatype, comm, stream)
        array(target, values.size, datatype)[:] = values.ravel()

    def reduce_scatter(source, target, count, datatype, op, comm, stream):
        total = exchange(source, count * dist.get_world_size(), datatype, comm, stream).sum(0)
        array(target, count, datatype)[:] = total.reshape(-1, count)[dist.get_rank()]

    from nccl.bindings import nccl

    nccl.get_unique_id, nccl.comm_init_rank, nccl.comm_abort = nccl.UniqueId, lambda *_: "comm", lambda comm: None
    nccl.all_reduce, nccl.all_gather, nccl.reduce_scatter = all_reduce, all_gather, reduce_scatter


def round_up(size, unit):
    return -(-size // unit) * unit


class Config:
    def __init__(self, rdma_send):
        self.rdma_send = rdma_send

    def get_nvl_buffer_size_hint(self, hidden_bytes, ranks):
        slots = 256 if ranks <= 8 else 288
        return round_up(10 * min(ranks, 8) * (4 * (2 * max(ranks // 8, 1) + 3) + slots * (hidden_bytes + 2056)), 128)

    def get_rdma_buffer_size_hint(self, hidden_bytes, ranks):
        slots = round_up(128, self.rdma_send)
        return 0 if ranks <= 8 else round_up(20 * (ranks // 8) * (72 + slots * (hidden_bytes + 2072)), 128)


class Buffer:
    """What both builds share. A subclass says how its tensors are made."""

    num_sms = 20
    alive = 0
    calls = []  # noqa: RUF012
    current_stream = None

    get_dispatch_config = staticmethod(lambda num_ranks: Config(20))
    get_combine_config = staticmethod(lambda num_ranks: Config(28))

    @classmethod
    def get_low_latency_rdma_size_hint(cls, num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts):
        tokens, (combined, signals) = num_max_dispatch_tokens_per_rank, cls.message_sizes(hidden, num_experts)
        dispatched = 16 + 2 * hidden
        total = max(tokens * dispatched, num_experts * tokens * combined)
        return (2 * (total + num_experts * tokens * max(dispatched, combined) + signals) // 128 + 1) * 128

    def open(self, group, nvl_bytes, rdma_bytes, low_latency_mode, queue_pairs):
        assert low_latency_mode and nvl_bytes % 128 == rdma_bytes % 128 == 0
        self.rank, self.ranks, self.dirty = group.rank(), group.size(), True
        self.nvl_bytes, self.rdma_bytes, self.queue_pairs = nvl_bytes, rdma_bytes, queue_pairs
        Buffer.alive += 1

    @staticmethod
    def free():
        dist.barrier()
        Buffer.alive -= 1

    def called(self, name, *tensors):
        assert self.runtime is not None and Buffer.current_stream == STREAM
        assert all(isinstance(tensor, self.Tensor) for tensor in tensors)
        assert set(everyones(name)) == {name}, "the ranks are in different calls"
        Buffer.calls.append(name)
        return [np.array(tensor.numpy()) for tensor in tensors]

    def get_dispatch_layout(self, topk_idx, num_experts, previous_event=None, async_finish=False):
        (choices,) = self.called("layout", topk_idx)
        assert choices.dtype == np.int64 and num_experts % self.ranks == 0
        assert choices.min() >= -1 and choices.max() < num_experts
        in_rank = (choices[..., None] // (num_experts // self.ranks) == np.arange(self.ranks)).any(1)
        return in_rank.sum(0), None, np.bincount(choices[choices >= 0], minlength=num_experts), in_rank, None

    def dispatch(
        self,
        x,
        handle=None,
        *,
        num_tokens_per_rank,
        num_tokens_per_rdma_rank,
        is_token_in_rank,
        num_tokens_per_expert,
        topk_idx,
        topk_weights,
    ):
        tokens, choices, weights = self.called("dispatch", x, topk_idx, topk_weights)
        assert self.nvl_bytes >= Config(20).get_nvl_buffer_size_hint(2 * tokens.shape[1], self.ranks)
        assert weights.dtype == np.float32 and num_tokens_per_rank.tolist() == is_token_in_rank.sum(0).tolist()
        self.dirty, held = True, len(num_tokens_per_expert) // self.ranks
        sent = everyones((tokens, choices, weights, is_token_in_rank))
        tokens, choices, weights = (np.concatenate([s[i][s[3][:, self.rank]] for s in sent]) for i in range(3))
        mine = choices // held == self.rank
        received = tokens, np.where(mine, choices % held, -1), weights * mine
        return *map(self.tensor, received), None, [s[3] for s in sent], None

    def combine(self, x, handle):
        (results,) = self.called("combine", x)
        total = np.zeros((len(handle[self.rank]), results.shape[1]), np.float32)
        for rank, theirs in enumerate(everyones(results)):
            first = sum(in_rank[:, rank].sum() for in_rank in handle[: self.rank])
            rows = np.flatnonzero(handle[self.rank][:, rank])
            total[rows] += theirs[first : first + len(rows)]
        return self.tensor(total.astype(results.dtype)), None, None

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank, hidden, num_experts):
        self.called("clean")
        self.dirty, self.cleaned_for = False, (num_max_dispatch_tokens_per_rank, hidden, num_experts)

    def send_quickly(self, x, topk_idx, most, experts, use_fp8):
        tokens, choices = self.called("low_latency_dispatch", x, topk_idx)
        hidden, held = tokens.shape[1], experts // self.ranks
        assert not self.dirty, "normal traffic must be followed by clean_low_latency_buffer"
        assert not use_fp8 and self.cleaned_for == (most, hidden, experts)
        assert len(tokens) <= most and self.ranks * most % 4 == 0 and 2 * (most + 1) <= 1024
        assert self.queue_pairs >= held and choices.shape[1] <= 9
        assert self.rdma_bytes >= self.get_low_latency_rdma_size_hint(most, hidden, self.ranks, experts)
        received, counts = np.full((held, self.ranks * most, hidden), np.nan, tokens.dtype), np.zeros(held, np.int32)
        places = {}
        for rank, (tokens, choices) in enumerate(everyones((tokens, choices))):  # noqa: B020
            for row, choice in zip(*np.nonzero(choices // held == self.rank), strict=True):
                expert = choices[row, choice] % held
                places[rank, row, choice] = expert, counts[expert]
                received[expert, counts[expert]] = tokens[row]
                counts[expert] += 1
        return self.tensor(received), self.tensor(counts), (places, received.shape), None, None

    def low_latency_combine(self, x, topk_idx, topk_weights, handle):
        results, _, weights = self.called("low_latency_combine", x, topk_idx, topk_weights)
        assert results.shape == handle[1]
        total = np.zeros((len(weights), results.shape[2]), np.float32)
        for theirs in everyones({pair: results[place] for pair, place in handle[0].items()}):
            for (rank, row, choice), result in theirs.items():
                if rank == self.rank:
                    total[row] += weights[row, choice] * result.astype(np.float32)
        return self.tensor(total.astype(results.dtype)), None, None


class StandaloneBuffer(Buffer):
    Tensor, tensor = torch.Tensor, staticmethod(torch.from_numpy)
    message_sizes = staticmethod(lambda hidden, experts: (2 * hidden + hidden // 32, round_up(4 * experts, 128)))

    def __init__(
        self,
        group,
        num_nvl_bytes=0,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=24,
        *,
        explicitly_destroy=False,
    ):
        self.open(group, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank)
        self.runtime, self.explicitly_destroy = object(), explicitly_destroy

    def destroy(self):
        assert self.explicitly_destroy
        self.runtime = self.free()

    def low_latency_dispatch(self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, *, use_fp8=True):
        return self.send_quickly(x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, use_fp8)


class PaddleBuffer(Buffer):
    """It has no `destroy`: the memory goes with the last reference to its runtime."""

    message_sizes = staticmethod(lambda hidden, experts: (2 * hidden + 16, 4 * experts))

    def __init__(self, group, num_nvl_bytes=0, num_rdma_bytes=0, low_latency_mode=False, num_qps_per_rank=12):
        import paddle

        self.open(group, num_nvl_bytes, num_rdma_bytes, low_latency_mode, num_qps_per_rank)
        self.Tensor, self.tensor, self.runtime = paddle.Tensor, paddle.to_tensor, Config(0)
        weakref.finalize(self.runtime, self.free)

    def low_latency_dispatch(
        self, x, topk_idx, expertwise_scale, num_max_dispatch_tokens_per_rank, num_experts, use_fp8=True
    ):
        assert expertwise_scale is None
        return self.send_quickly(x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, use_fp8)


@contextlib.contextmanager
def stream_guard(stream):
    before, Buffer.current_stream = Buffer.current_stream, stream
    try:
        yield
    finally:
        Buffer.current_stream = before


def install_deep_ep(framework):
    """Puts the fake where the build's module imports it from, and stands in for the framework's GPU-only calls."""
    import importlib

    if framework == "torch":
        install("deep_ep", Buffer=StandaloneBuffer)
        torch.cuda.ExternalStream, torch.cuda.stream = lambda stream, device: stream, stream_guard
        torch.cuda.graph_pool_handle = object
    else:
        import paddle

        install("paddle.distributed.communication.deep_ep", Buffer=PaddleBuffer)
        paddle.CUDAPlace, paddle.device.stream_guard = int, stream_guard
        paddle.device.get_stream_from_external = lambda data_ptr, device=None: data_ptr
        paddle.base.core.CUDAGraph = types.SimpleNamespace(gen_new_memory_pool_id=object)
    library = importlib.import_module(f"rollout_kernels.frameworks.{framework}.deep_ep")
    library.capture = lambda action, pool, ordinal: types.SimpleNamespace(replay=action)
    return library
