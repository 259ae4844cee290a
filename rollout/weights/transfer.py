"""Weights from another process: JSON headers, and raw bytes for the tensors that the receiver asks for."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rollout.parallel import transport
from rollout.parallel.transport import Key
from rollout.weights.checkpoint import checkpoint_traits, open_checkpoint
from rollout.weights.planner import LAYOUTS
from rollout.weights.sources import Entry, as_pair, check_factors, describe, gathering, held_tensors, model_traits
from rollout_kernels.frameworks import host_view
from rollout_kernels.frameworks.views import FLOAT_BYTES, numpy_dtype
from rollout_kernels.interface.copies import Adapted, Scaled, parts_of

FORMAT = 1
NEXT, BYTES, END, DONE = "next", "bytes", "end", "done"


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
        endpoint = transport.Endpoint(address, timeout, secret_key, peer_key)
        link = stack.enter_context(transport.connected(endpoint, receiving=False))
        link.ask({"format": FORMAT, "outline": outline, "model": traits or None})
        for entry, tensor in tensors:
            parts = (tensor,) if isinstance(tensor, Scaled) else parts_of(tensor)  # FP8 goes multiplied out
            factors = [describe(entry.name, factor) for factor in parts[1:]]
            scale = float(tensor.scale) if factors else None
            if link.ask({"parts": [entry, *factors], "scale": scale}) == BYTES:
                for part in parts:
                    _send_bytes(link, part)
        if link.ask(END) != DONE:
            raise link.broken("no confirmation")


def receive_weights(address: str, *, timeout: float = 600, secret_key: Key = None, peer_key: Key = None) -> "Receiver":
    """A source for `update_weights`, which listens at `address` for one `send_weights` each time that it is given."""
    return Receiver(
        partial(transport.connected, transport.Endpoint(address, timeout, secret_key, peer_key), receiving=True)
    )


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


def _send_bytes(link: transport.Link, tensor: Any) -> None:
    memory = host_view(tensor.numpy() if isinstance(tensor, Scaled) else tensor)
    for chunk in transport.chunks(np.ascontiguousarray(memory.numpy())):
        link.ask(chunk)


class Receiver:
    def __init__(self, meet: Callable[[], AbstractContextManager[transport.Link]]) -> None:
        self._meet = meet

    @contextmanager
    def accept(self) -> Iterator["Delivery"]:
        """The sender learns how the block ended."""
        with self._meet() as link:
            yield Delivery(link)
            link.say_last(DONE)


class Delivery:
    """One sender's weights. Nothing that it says is trusted."""

    def __init__(self, link: transport.Link) -> None:
        self._link = link
        match link.listen():
            case {"format": version, "outline": list() | None as outline, "model": dict() | None as model} if (
                version == FORMAT
            ):
                self.outline = None if outline is None else [self._entry(fields) for fields in outline]
                self.model = model  # the traits of a live model or a checkpoint
            case other:
                raise link.broken(f"{other!r:.80}, not weights of format {FORMAT}")

    def offers(self) -> Iterator[tuple[Entry, Callable[[], Any]]]:
        """Each entry, and a function that fetches its tensor: check the entry first, for it sets the size.

        Ends only if the sender says so. A sender that is lost raises.
        """
        while (header := self._link.ask(NEXT)) != END:
            match header:
                case {"parts": [fields]}:
                    entry = self._entry(fields)
                    yield entry, partial(self._array, entry)
                case {"parts": [_, _, _] as parts, "scale": float(scale)}:
                    entries = [self._entry(fields) for fields in parts]
                    yield entries[0], partial(self._adapted, entries, scale)
                case _:
                    raise self._link.broken(f"{header!r:.80}, not a tensor's header")

    def _entry(self, fields: Any) -> Entry:
        match fields:
            case [str(name), list(shape), str(dtype), layout] if layout in (None, *LAYOUTS):
                if all(type(size) is int and size >= 0 for size in shape):
                    return Entry(name, tuple(shape), dtype, layout)
        raise self._link.broken(f"{fields!r:.80}, not a tensor's name, shape, dtype and layout")

    def _adapted(self, entries: list[Entry], scale: float) -> Adapted:
        base, left, right = entries
        check_factors(base, left, right)
        if not 0 < left.shape[-1] <= max(base.shape):
            raise self._link.broken(f"an adapter of rank {left.shape[-1]} for {base.name}")
        return Adapted(self._array(base), self._array(left), self._array(right), scale)

    def _array(self, entry: Entry) -> np.ndarray:
        array = np.empty(entry.shape, numpy_dtype(entry.dtype))
        for chunk in transport.chunks(array):
            self._link.send(BYTES)
            self._link.fill_chunk(chunk)
        return array
