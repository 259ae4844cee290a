"""Pages over NCCL, on a stream of their own, so that they move while the steps run."""

import threading
from collections.abc import Callable
from contextlib import ExitStack

from triton import cdiv

from rollout_kernels.cuda import nccl
from rollout_kernels.cuda.buffers import KVCache
from rollout_kernels.cuda.kernels.kv_transfer import move_pages
from rollout_kernels.cuda.runtime import Call, Launch, Runtime, driver, launch
from rollout_kernels.cuda.runtime.memory import DeviceMemory, Layout, on_drop
from rollout_kernels.interface.backend import Peer
from rollout_kernels.interface.ranks import Shard
from rollout_kernels.interface.sequence_table import Ints

PACK_BYTES = 16 << 20  # a message's most
MOST_QUEUED = 128  # messages: once a stream's queue is full, launching waits, with no time limit
BLOCK_WORDS = 2048


class NcclChannel:
    """Implements `Channel`. Like its communicator's, its buffer lasts until it is closed and is outside `memory()`."""

    def __init__(
        self, steps: Runtime, ordinal: int, cache: KVCache, page_bytes: int, peer: Peer, sending: bool
    ) -> None:
        """`page_bytes` are one layer's."""
        self._steps, self._ordinal, self._cache, self._page_bytes = steps, ordinal, cache, page_bytes
        self._sending, self._most_pages, self._queued = sending, max(PACK_BYTES // page_bytes, 1), 0
        self._closing = threading.Lock()
        with ExitStack() as owned:
            self._runtime = runtime = driver.DriverRuntime(ordinal, steps.properties)
            runtime.timeout, memory = peer.timeout, DeviceMemory(runtime, ordinal, None)
            owned.callback(memory.close)
            with runtime.active():
                layout = Layout((arena := memory.arena()).address)
                self._packed = layout.take("int32", self._most_pages, page_bytes // 4)
                self._pages = layout.take("int32", self._most_pages)
                memory.require(arena, layout.size, "pages on their way between engines")
                runtime.compile([[self._move(0, 1)]])
                communicator = nccl.Communicator(runtime, _agree(peer, sending), Shard(int(sending), 2), peer.timeout)
                owned.callback(_abort, runtime, communicator.abort)
                self._transfer = communicator.send if sending else communicator.receive
                runtime.watch = peer.check
                # NCCL connects on first use, and waits for the peer without a time limit when it does.
                nccl.connecting(runtime, peer.timeout, self._message(1).action)
                runtime.mark()()
            self._close = on_drop(self, owned.pop_all().close)

    def follow(self) -> None:
        with self._closing, self._steps.active():
            if self._close.alive:
                self._runtime.follow(self._steps.stream, self._ordinal)

    def send(self, layer: int, pages: Ints) -> None:
        for first in range(0, len(pages), self._most_pages):
            part = pages[first : first + self._most_pages]
            program: list[Launch | Call] = [self._move(layer, len(part)), self._message(len(part))]
            with self._runtime.active():
                self._runtime.upload(self._pages.address, self._cache.place(part))
                self._runtime.run(program if self._sending else program[::-1])
            self._queued += 1
            if self._queued == MOST_QUEUED:
                self.finish()

    receive = send

    def finish(self) -> None:
        with self._runtime.active():
            self._runtime.mark()()
        self._queued = 0

    def store(self) -> None:
        pass

    def close(self) -> None:
        with self._closing:
            self._close()

    def _move(self, layer: int, pages: int) -> Launch:
        words, pointers = self._page_bytes // 4, (self._packed, self._cache.layer(layer).cast("int32"), self._pages)
        grid = pages, cdiv(words, BLOCK_WORDS)
        return launch(move_pages, grid, *pointers, PAGE_WORDS=words, PACK=self._sending, BLOCK=BLOCK_WORDS)

    def _message(self, pages: int) -> Call:
        return self._transfer(self._packed, pages * self._page_bytes // 4, int(not self._sending))


def _agree(peer: Peer, sending: bool) -> str:
    """On the communicator's identity. The receiver answers, so neither side enters NCCL if the other has failed."""
    if sending:
        peer.send(identity := nccl.new_identity())
        peer.receive()
    else:
        identity = peer.receive(str)
        peer.send(None)
    return identity


def _abort(runtime: Runtime, abort: Callable[[], None]) -> None:
    runtime.watch = None
    with runtime.active():
        abort()
