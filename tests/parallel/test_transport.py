"""A client and a server on threads of one process: what they leave behind, and what they survive."""

import asyncio
import gc
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq
from checks import in_a_fork
from ranks_launch import free_port

from rollout import PeerError
from rollout.parallel.transport import WEIGHTS, Client, Endpoint, Server


@pytest.fixture(params=[False, True], ids=["plain", "keys"])
def connect(request):
    def pair():
        address = f"tcp://127.0.0.1:{free_port()}"
        ours, theirs = (zmq.curve_keypair() if request.param else (None, None) for _ in range(2))
        server = Server(Endpoint(address, 10, ours[1], theirs[0]), "the client", [WEIGHTS])
        client = Client(Endpoint(address, 10, theirs[1], ours[0]), "the server")
        with ThreadPoolExecutor(1) as pool:
            connected = pool.submit(client.connect, WEIGHTS)
            server.accept(10)
            connected.result()
        return [client, server]

    return pair


def threads_and_descriptors():
    return {(kind, name) for kind in ("task", "fd") for name in os.listdir(f"/proc/self/{kind}")}


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "collected"])
def test_no_thread_or_descriptor_is_left(connect, closed):
    before, ends = threads_and_descriptors(), connect()
    if closed:
        for end in ends:
            end.close()
    else:
        ends.append(ends)  # so that the collector finds them, and their sockets, all at once
        del ends
        gc.collect()
    deadline = time.monotonic() + 2  # a thread that has been joined is listed a moment longer
    while threads_and_descriptors() - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not threads_and_descriptors() - before


@pytest.mark.parametrize("side", [0, 1], ids=["client", "server"])
def test_the_last_message_of_a_peer_arrives_and_then_it_is_gone(connect, side):
    ends = connect()
    with ends.pop(side) as leaving:
        leaving.send([math.inf])
    with ends[0] as staying:
        assert staying.receive(list[float]) == [math.inf]
        with pytest.raises(PeerError, match="is gone"):
            staying.receive()


def test_a_fork_that_closes_both_ends_harms_neither(connect):
    client, server = connect()
    with client, server:
        in_a_fork(lambda: (client.close(), server.close()))
        client.send(1)
        assert server.receive() == 1


def test_ctrl_c_ends_a_wait_on_both_sides(connect, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    client, server = connect()
    threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt), server:
        server.receive()
    with pytest.raises(PeerError, match="raised KeyboardInterrupt"), client:
        client.receive()


def test_a_server_works_inside_an_event_loop(connect):
    async def notebook_cell():
        client, server = connect()
        with client, server:
            server.send(1)
            return client.receive()

    assert asyncio.run(notebook_cell()) == 1
