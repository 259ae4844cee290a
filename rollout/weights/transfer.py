"""Weights from another process: JSON headers, and raw bytes for the tensors that the receiver asks for."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import numpy as np
from msgspec import Meta, Struct

from rollout.parallel.transport import DONE, WEIGHTS, Client, Connection, Done, Endpoint, Key, Server, chunks
from rollout.weights.checkpoint import checkpoint_traits, open_checkpoint
from rollout.weights.planner import LAYOUTS
from rollout.weights.sources import Entry, as_pair, check_factors, describe, gathering, held_tensors, model_traits
from rollout_kernels.frameworks import host_view
from rollout_kernels.frameworks.views import FLOAT_BYTES, numpy_dtype
from rollout_kernels.interface.copies import Adapted, Scaled, parts_of

FORMAT: Final = 1
NEXT, BYTES, END = "next", "bytes", "end"
_Entry: Any = tuple[str, tuple[Annotated[int, Meta(ge=0)], ...], str, Literal[LAYOUTS] | None]  # type: ignore


class _Manifest(Struct):
    format: Literal[1]
    outline: list[_Entry] | None  # None for a stream
    model: dict[str, Any] | None  # the hyperparameters of a live model or a checkpoint


class _TensorHeader(Struct):
    parts: list[_Entry]  # a tensor, and an adapter's two factors if there is a scale
    scale: float | None = None


def send_weights(
    source: Any, address: str | None, *, timeout: float = 600, secret_key: Key = None, peer_key: Key = None
) -> None:
    """Send any source that `update_weights` takes to the engine that is given `receive_weights(address)`.

    Returns once that engine has the weights, and raises if it refuses them. `timeout` is in seconds, for each wait.
    An address beyond this host needs this side's CURVE secret key and the other's public key.
    All ranks of a sharded trainer call it; those with no `address` only help to gather.
    """
    with ExitStack() as stack:
        outline, tensors = _contents(source, stack)
        is_path = isinstance(source, str | os.PathLike)
        traits = checkpoint_traits(Path(source).expanduser()) if is_path else model_traits(source)
        if address is None:
            return
        endpoint = Endpoint(address, timeout, secret_key, peer_key)
        client = stack.enter_context(Client(endpoint, "the receiver of weights"))
        client.connect(WEIGHTS)
        client.request(_Manifest(FORMAT, outline, dict(traits) or None))
        for entry, tensor in tensors:
            parts = (tensor,) if isinstance(tensor, Scaled) else parts_of(tensor)  # FP8 goes multiplied out
            factors = [describe(entry.name, factor) for factor in parts[1:]]
            scale = float(tensor.scale) if factors else None
            if client.request(_TensorHeader([entry, *factors], scale)) == BYTES:
                for part in parts:
                    _send_bytes(client, part)
        client.request(END, Done)


def receive_weights(address: str, *, timeout: float = 600, secret_key: Key = None, peer_key: Key = None) -> "Receiver":
    """A source for `update_weights`, which listens at `address` for one `send_weights` each time that it is given."""
    return Receiver(Endpoint(address, timeout, secret_key, peer_key))


def _contents(source: Any, stack: ExitStack) -> tuple[list[Entry] | None, Iterable[tuple[Entry, Any]]]:
    """All the entries, unless the source is a stream, and the tensors one at a time."""
    if isinstance(source, str | os.PathLike):
        files = open_checkpoint(Path(source).expanduser())
        readable = ((stored.entry, stored.read() if stored.entry.dtype in FLOAT_BYTES else None) for stored in files)
        return [stored.entry for stored in files], readable
    if (named := held_tensors(source)) is None:
        return None, ((describe(*pair), pair[1]) for pair in map(as_pair, source))
    outline = [describe(*pair) for pair in zip(*named, strict=True)]
    return outline, zip(outline, stack.enter_context(gathering(named.tensors)), strict=True)


def _send_bytes(client: Client, tensor: Any) -> None:
    memory = host_view(tensor.numpy() if isinstance(tensor, Scaled) else tensor)
    for chunk in chunks(memory.numpy()):
        client.request(chunk)


class Receiver:
    def __init__(self, source: Endpoint | Server) -> None:
        self._source = source  # where to wait for a sender, or a server that has accepted one

    @contextmanager
    def accept(self) -> Iterator["Delivery"]:
        """One sender's weights. The sender learns how the block ended."""
        with ExitStack() as stack:
            if isinstance(server := self._source, Endpoint):
                server = stack.enter_context(Server(server, "the sender of weights", [WEIGHTS]))
                server.accept(server.timeout)
            yield Delivery(server)
            server.send_last(DONE)


class Delivery:
    """One sender's weights. Nothing that it sends is trusted."""

    def __init__(self, connection: Connection) -> None:
        manifest = connection.receive(_Manifest)
        self._connection, self.model = connection, manifest.model
        self.outline = manifest.outline and [Entry(*fields) for fields in manifest.outline]

    def offers(self) -> Iterator[tuple[Entry, Callable[[], Any]]]:
        """Each entry, and a function that fetches its tensor: check the entry first, for it sets the size.

        Ends only if the sender says so. A sender that is lost raises.
        """
        while (message := self._connection.request(NEXT)) != END:
            header = self._connection.validate(message, _TensorHeader)
            match [Entry(*fields) for fields in header.parts], header.scale:
                case [entry], _:
                    yield entry, partial(self._array, entry)
                case [base, left, right], float(scale):
                    yield base, partial(self._adapted, base, left, right, scale)
                case _:
                    raise self._connection.malformed(f"{header!r:.80}, not a tensor's header")

    def _adapted(self, base: Entry, left: Entry, right: Entry, scale: float) -> Adapted:
        check_factors(base, left, right)
        if not 0 < left.shape[-1] <= max(base.shape):
            raise self._connection.malformed(f"an adapter of rank {left.shape[-1]} for {base.name}")
        return Adapted(self._array(base), self._array(left), self._array(right), scale)

    def _array(self, entry: Entry) -> np.ndarray:
        array = np.empty(entry.shape, numpy_dtype(entry.dtype))
        for chunk in chunks(array):
            self._connection.send(BYTES)
            self._connection.receive_into(np.asarray(chunk))
        return array
