"""What pages move through between two host stand-ins: a stream that runs behind its caller, and a strict fake of NCCL.

As with the real one, a transfer whose peer has died never ends, unless its communicator is aborted.
"""

import ctypes
import itertools
import os
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import host_runtime

from rollout_kernels.cuda.runtime import Call

_INTERPRETER = threading.Lock()  # Triton's keeps its state in globals
_numbers = itertools.count()


class StreamRuntime(host_runtime.HostRuntime):
    """With a timeout, which here only a channel's has, work is queued. Only `mark` waits for it."""

    def __init__(self, ordinal, properties):
        super().__init__(ordinal, properties)
        self.stream, self.watch = 100 + next(_numbers), None
        self._worker, self._queued = ThreadPoolExecutor(1), []
        self._inner = host_runtime.HostRuntime(ordinal, properties)
        self._inner._active = True

    def upload(self, address, array):
        self._queue(self._inner.upload, address, array.copy())

    def run(self, program):
        for step in program:
            self._queue(step.action) if isinstance(step, Call) else self._queue(self._launch, step)

    def mark(self):
        queued = list(self._queued)

        def wait():
            deadline = time.monotonic() + (self.timeout or 0)
            while not all(work.done() for work in queued):
                if time.monotonic() > deadline:
                    raise TimeoutError("the stream is stuck")
                if self.watch:
                    self.watch()
                time.sleep(1e-3)
            for work in queued:
                with suppress(ConnectionError):  # it was aborted
                    work.result()

        return wait

    def unmap(self, address, size):
        assert all(work.done() for work in self._queued)
        super().unmap(address, size)

    def _launch(self, step):
        with _INTERPRETER:
            self._inner.run([step])

    def _queue(self, work, *arguments):
        assert self._active
        self._queued.append(self._worker.submit(work, *arguments)) if self.timeout else work(*arguments)


class Comm:
    def __init__(self, path, rank):
        self.rank, self.aborted, self.stream = rank, threading.Event(), None
        self.socket = socket.socket(socket.AF_UNIX)
        if rank == 0:
            with self.socket as listener:
                listener.bind(path)
                listener.listen()
                self.socket, _ = listener.accept()
        else:
            while self.socket.connect_ex(path):
                time.sleep(0.01)

    def transfer(self, sending, address, count, datatype, peer, stream):
        self.stream = self.stream or stream
        assert (datatype, peer, stream) == (2, 1 - self.rank, self.stream)
        header, memory = struct.pack("q", count), (ctypes.c_char * (4 * count)).from_address(address)
        with suppress(OSError):
            if sending:
                self.socket.sendall(header + memory.raw)
                if self.socket.recv(1):  # a send lasts until it is received
                    return
            elif theirs := self.socket.recv(8, socket.MSG_WAITALL):
                assert theirs == header, "the two sides' counts differ"
                if self.socket.recv_into(memory, 0, socket.MSG_WAITALL) == len(memory):
                    self.socket.sendall(b"!")
                    return
        self.aborted.wait()

    def abort(self):
        assert not self.aborted.is_set()
        self.aborted.set()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def install(folder, setattr=setattr):
    """The whole stand-in. Communicators meet in `folder`."""
    from nccl.bindings import nccl

    from rollout_kernels.cuda import channel
    from rollout_kernels.cuda.runtime import driver, memory

    def comm_init_rank(ranks, identity, rank):
        assert ranks == 2
        return Comm(f"{folder}/{ctypes.string_at(identity, 128)[:4].hex()}", rank)

    def transfer(sending):
        return lambda address, count, kind, peer, comm, stream: comm.transfer(
            sending, address, count, kind, peer, stream
        )

    setattr(nccl, "get_version", lambda: 22809)
    setattr(nccl, "get_unique_id", lambda: nccl.UniqueId.from_buffer(os.urandom(128)))
    setattr(nccl, "comm_init_rank", comm_init_rank)
    setattr(nccl, "comm_abort", Comm.abort)
    setattr(nccl, "send", transfer(True))
    setattr(nccl, "recv", transfer(False))
    setattr(driver, "describe", lambda ordinal: host_runtime.PROPERTIES)
    setattr(driver, "DriverRuntime", StreamRuntime)
    setattr(memory, "SLAB_BYTES", 1 << 20)
    setattr(channel, "PACK_BYTES", 1 << 13)  # so that a layer takes several messages
    setattr(channel, "MOST_QUEUED", 3)
