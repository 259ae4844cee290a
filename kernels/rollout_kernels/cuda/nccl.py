"""NCCL communicators of the engine's own, on its stream, so that the trainer's are never touched."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from nccl.bindings import nccl

from rollout_kernels.cuda.buffers import ExpertSpace
from rollout_kernels.cuda.experts import HeldExperts, Routed
from rollout_kernels.cuda.runtime import Call, Pointer, Program, Runtime
from rollout_kernels.ranks import Peers, Shard

_TYPES = {"int64": 4, "float16": 6, "float32": 7, "bfloat16": 9}  # ncclDataType_t
_SUM = 0


class Communicator:
    """Among the ranks of one shard. Building it is collective over all `peers`."""

    def __init__(self, runtime: Runtime, peers: Peers, shard: Shard) -> None:
        self.shard = shard
        self._stream = runtime.stream
        offers = peers.gather(bytes(nccl.get_unique_id()).hex() if shard.place == 0 else None)
        identity = nccl.UniqueId.from_buffer(bytes.fromhex(offers[peers.rank - shard.place]))
        joined: Future[Any] = Future()

        def join() -> None:  # on a thread, because it waits for ever if a rank dies meanwhile
            try:
                with runtime.active():
                    joined.set_result(nccl.comm_init_rank(shard.size, identity.ptr, shard.place))
            except nccl.NCCLError as error:
                joined.set_exception(ConnectionError(f"NCCL could not connect the ranks: {error}"))

        threading.Thread(target=join, daemon=True).start()
        self._handle = joined.result(peers.timeout)

    def all_reduce(self, values: Pointer, count: int) -> Call:
        return self._call(nccl.all_reduce, values, values, count, _SUM)

    def all_gather(self, out: Pointer, values: Pointer, count: int) -> Call:
        return self._call(nccl.all_gather, out, values, count)

    def reduce_scatter(self, out: Pointer, values: Pointer, count: int) -> Call:
        return self._call(nccl.reduce_scatter, out, values, count, _SUM)

    def abort(self) -> None:
        """Ends its kernels too. Unlike an orderly close, it needs nothing from the other ranks."""
        handle, self._handle = self._handle, None
        if handle is not None:
            nccl.comm_abort(handle)

    def _call(self, collective: Callable[..., None], out: Pointer, values: Pointer, count: int, *op: int) -> Call:
        def action() -> None:
            if self._handle is None:
                raise ConnectionError("the ranks have lost each other")
            try:
                collective(values.address, out.address, count, _TYPES[values.dtype], *op, self._handle, self._stream)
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
        values, pairs = routed.rows * self._hidden, routed.rows * space.routing.top_k
        everyone = Routed(routed.rows * ranks.shard.size, tokens, choices, weights, out=tokens)
        return [
            ranks.all_gather(tokens, routed.tokens, values),
            ranks.all_gather(choices, routed.choices, pairs),
            ranks.all_gather(weights, routed.weights, pairs),
            *held.run(everyone, first_held=ranks.shard.place * space.held),
            ranks.reduce_scatter(routed.out, tokens, values),
        ]

    def graph(self, rows: int, program: Program) -> Callable[[], None]:
        return self._runtime.capture(program)
