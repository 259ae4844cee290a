"""NCCL communicators of the engine's own, on its stream, so that the trainer's are never touched."""

from collections.abc import Callable
from typing import Any

from nccl.bindings import nccl

from rollout_kernels.cuda.buffers import ExpertSpace
from rollout_kernels.cuda.moe import HeldExperts, Routed
from rollout_kernels.cuda.runtime import Call, Pointer, Program, Runtime
from rollout_kernels.frameworks.groups import within
from rollout_kernels.interface.ranks import Shard

_TYPES = {"int32": 2, "int64": 4, "float16": 6, "float32": 7, "bfloat16": 9}  # ncclDataType_t
_SUM = 0


def load() -> None:
    """The bindings look for the library only when they are first called."""
    try:
        nccl.get_version()
    except Exception as error:
        raise ImportError(
            f"NCCL's library did not load: {error}. It comes with paddlepaddle-gpu and with PyTorch's CUDA builds; "
            "without those, pip install nvidia-nccl-cu12"
        ) from error


def new_identity() -> str:
    """Of a communicator. One of its ranks makes it, and tells the others."""
    return bytes(nccl.get_unique_id()).hex()


def connecting(runtime: Runtime, timeout: float, call: Callable[[], Any]) -> Any:
    """For a call that would wait for ever if a rank died meanwhile."""

    def on_the_gpu() -> Any:
        with runtime.active():
            return call()

    try:
        return within(timeout, on_the_gpu)
    except TimeoutError:
        raise TimeoutError(f"NCCL did not connect within {timeout:g} s") from None
    except ConnectionError as error:
        raise ConnectionError(f"NCCL could not connect: {error.__cause__}") from error.__cause__


class Communicator:
    """Among the ranks of one shard, which all build it with the same identity."""

    def __init__(self, runtime: Runtime, identity: str, shard: Shard, timeout: float) -> None:
        self.shard = shard
        self._stream = runtime.stream

        def join() -> Any:
            unique = nccl.UniqueId.from_buffer(bytes.fromhex(identity))
            return nccl.comm_init_rank(shard.size, unique.ptr, shard.rank)

        self._handle = connecting(runtime, timeout, join)

    def send(self, values: Pointer, count: int, rank: int) -> Call:
        return self._call(nccl.send, [values], count, rank)

    def receive(self, out: Pointer, count: int, rank: int) -> Call:
        return self._call(nccl.recv, [out], count, rank)

    def all_reduce(self, values: Pointer, count: int) -> Call:
        return self._call(nccl.all_reduce, [values, values], count, _SUM)

    def all_gather(self, out: Pointer, values: Pointer, count: int) -> Call:
        return self._call(nccl.all_gather, [values, out], count)

    def reduce_scatter(self, out: Pointer, values: Pointer, count: int) -> Call:
        return self._call(nccl.reduce_scatter, [values, out], count, _SUM)

    def abort(self) -> None:
        """Ends its kernels too. Unlike an orderly close, it needs nothing from the other ranks."""
        handle, self._handle = self._handle, None
        if handle is not None:
            nccl.comm_abort(handle)

    def _call(self, function: Callable[..., None], buffers: list[Pointer], count: int, *more: int) -> Call:
        arguments = *(buffer.address for buffer in buffers), count, _TYPES[buffers[0].dtype], *more

        def action() -> None:
            if self._handle is None:
                raise ConnectionError("the ranks have lost each other")
            try:
                function(*arguments, self._handle, self._stream)
            except nccl.NCCLError as error:
                raise ConnectionError(f"NCCL failed: {error}") from error

        return Call(action)


class NcclExchange:
    """An `Exchange` that sends every token to every rank. Its sizes are fixed, so its graphs last."""

    name = "nccl"

    def __init__(self, runtime: Runtime, communicator: Communicator, space: ExpertSpace, hidden: int) -> None:
        self._runtime, self._communicator, self._space, self._hidden = runtime, communicator, space, hidden

    def mix(self, routed: Routed, held: HeldExperts, all_decoding: bool) -> Program:
        ranks, space = self._communicator, self._space
        tokens, choices, weights = space.received
        values, pairs = routed.rows * self._hidden, routed.rows * space.moe.top_k
        everyone = Routed(routed.rows * ranks.shard.size, tokens, choices, weights, out=tokens)
        return [
            ranks.all_gather(tokens, routed.tokens, values),
            ranks.all_gather(choices, routed.choices, pairs),
            ranks.all_gather(weights, routed.weights, pairs),
            *held.run(everyone, first_held=ranks.shard.rank * space.held),
            ranks.reduce_scatter(routed.out, tokens, values),
        ]

    def graph(self, rows: int, program: Program) -> Callable[[], None]:
        return self._runtime.capture(program)

    def acquire(self) -> None:
        pass

    def release(self) -> None:
        pass
