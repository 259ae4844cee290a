"""Runs an update: checks as much of the source as can be seen ahead, then has the backend copy it."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollout.errors import WeightsError
from rollout.inputs.limits import LARGEST_SIZE
from rollout.inputs.validation import listed
from rollout.models.decoder import Decoder
from rollout.models.traits import check_traits, traits_of
from rollout.weights.checkpoint import checkpoint_traits, open_checkpoint
from rollout.weights.planner import Planner
from rollout.weights.sources import (
    Entry,
    Named,
    as_pair,
    describe,
    gathering,
    held_tensors,
    is_sharded,
    model_traits,
    same_memory,
    signature,
)
from rollout.weights.stored import Stored
from rollout.weights.targets import targets_of
from rollout.weights.transfer import Receiver
from rollout_kernels.interface.backend import Backend
from rollout_kernels.interface.copies import Copy


class Plan(NamedTuple):
    """For a source that holds all its tensors. It refers to them by position, and so keeps none alive."""

    options: Any
    names: list[str]
    signature: list[tuple[Any, ...]]
    used: list[int]  # those that this rank copies from
    copies: list[Copy]
    writes: list[Copy]  # `copies` without the one that verifies
    tied: list[int]  # the two of `used` that must be equal, or none

    def fits(self, source: Named, options: Any) -> bool:
        same_names = (options, source.names) == (self.options, self.names)
        return same_names and all(map(operator.eq, signature(source.tensors), self.signature))


class WeightUpdater:
    def __init__(self, model: Decoder, backend: Backend) -> None:
        self._targets = targets_of(model)
        self._traits = traits_of(model.config)
        layers = model.config.layers
        self._unused = tuple(f"*layers.{layers + extra}.*" for extra in range(model.config.prediction_layers))
        self._backend = backend
        self._plan: Plan | None = None  # a trainer sends the same names and shapes at every step

    def update(
        self, source: Any, *, partial: bool, layout: str | None, ignore: Sequence[str], before_write: Callable[[], None]
    ) -> None:
        """Calls `before_write` before the first write, and maybe before others. Until then nothing is touched."""
        patterns = [ignore] if isinstance(ignore, str) else listed("ignore", ignore, WeightsError, LARGEST_SIZE)
        options = (partial, layout, (*self._unused, *patterns))
        planner = Planner(self._targets, *options)
        if isinstance(source, str | os.PathLike):
            self._from_files(Path(source).expanduser(), options, planner, before_write)
        elif isinstance(source, Receiver):
            self._from_sender(source, options, planner, before_write)
        elif (named := held_tensors(source)) is None:
            self._from_stream(source, planner, before_write)
        else:
            check_traits(self._traits, model_traits(source))
            copy_from = self._from_shards if is_sharded(named) else self._from_memory
            copy_from(named, options, planner, before_write)

    def _from_memory(self, source: Named, options: Any, planner: Planner, before_write: Callable[[], None]) -> None:
        if self._plan is None or not self._plan.fits(source, options):
            self._plan = _plan(source, options, planner)
        plan = self._plan
        used = Named([source.names[index] for index in plan.used], [source.tensors[index] for index in plan.used])
        try:
            shared = plan.tied and same_memory(*(used.tensors[index] for index in plan.tied))
            before_write()
            self._write(used, plan.writes if shared else plan.copies)
        except TypeError:
            for pair in zip(*used, strict=True):  # one has lost its memory since the plan was made: name it
                describe(*pair)
            raise

    def _from_files(self, path: Path, options: Any, planner: Planner, before_write: Callable[[], None]) -> None:
        held = open_checkpoint(path)
        check_traits(self._traits, checkpoint_traits(path))
        tensors = [stored for stored in held if planner.wants(stored.entry.name)]
        self._check_ahead([stored.entry for stored in tensors], options, planner)
        before_write()
        for stored in tensors:
            if copies := planner.copies(stored.entry, 0):
                self._write(*_read_needed(stored, copies))

    def _from_stream(self, stream: Iterable[Any], planner: Planner, before_write: Callable[[], None]) -> None:
        for pair in map(as_pair, stream):
            if planner.wants(pair[0]):
                self._take(describe(*pair), functools.partial(operator.getitem, pair, 1), planner, before_write)
            del pair  # the stream may need its memory for the next one
        planner.finish()

    def _from_shards(self, source: Named, options: Any, planner: Planner, before_write: Callable[[], None]) -> None:
        wanted = [pair for pair in zip(*source, strict=True) if planner.wants(pair[0])]
        outline = [describe(*pair) for pair in wanted]
        self._check_ahead(outline, options, planner)
        before_write()  # the ranks of an engine agree to go on here, before any waits in a gather
        with gathering(tensor for _, tensor in wanted) as tensors:
            for entry in outline:  # even one that this rank has no use for: other ranks need its part
                self._write(Named([entry.name], [next(tensors)]), planner.copies(entry, 0))

    def _from_sender(self, source: Receiver, options: Any, planner: Planner, before_write: Callable[[], None]) -> None:
        with source.accept() as delivery:
            check_traits(self._traits, delivery.model or {})
            if delivery.outline is not None:
                self._check_ahead(delivery.outline, options, planner)
            for entry, fetch in delivery.offers():
                if planner.wants(entry.name):
                    self._take(entry, fetch, planner, before_write)
            planner.finish()

    def _check_ahead(self, outline: Iterable[Entry], options: Any, planner: Planner) -> None:
        """For tensors that will come one at a time: a trial run without them, and a look ahead for `planner`."""
        trial = Planner(self._targets, *options)
        entries = [entry for entry in outline if trial.wants(entry.name)]
        for entry in entries:
            trial.observe(entry)
            planner.observe(entry)
        for entry in entries:
            trial.copies(entry, 0)
        trial.finish()

    def _take(self, entry: Entry, fetch: Callable[[], Any], planner: Planner, before_write: Callable[[], None]) -> None:
        planner.observe(entry)
        if copies := planner.copies(entry, 0):
            source = Named([entry.name], [fetch()])
            before_write()
            self._write(source, copies)

    def _write(self, source: Named, copies: Sequence[Copy]) -> None:
        failed = self._backend.write_weights(source.tensors, copies) if copies else []
        if failed:
            first = min(failed, key=lambda copy: copy.verify)  # NaN also fails to verify, and is the cause
            name = source.names[first.source]
            if first.verify:
                raise WeightsError(
                    f"{name} conflicts with the tensor it is tied to: tie_word_embeddings is set in the config, "
                    "but lm_head and embed_tokens differ. Build the engine from that model or its folder"
                )
            raise WeightsError(f"{name} has values that are not finite in the engine's dtype")


def _read_needed(stored: Stored, copies: list[Copy]) -> tuple[Named, list[Copy]]:
    """Of a stack, only this rank's experts are read."""
    held = [copy.source_matrix for copy in copies if copy.source_matrix is not None]
    if not held:
        return Named([stored.entry.name], [stored.read()]), copies
    renumbered = [copy._replace(source_matrix=matrix - held[0]) for copy, matrix in zip(copies, held, strict=True)]
    return Named([stored.entry.name], [stored.read(slice(held[0], held[-1] + 1))]), renumbered


def _plan(source: Named, options: Any, planner: Planner) -> Plan:
    pairs = zip(*source, strict=True)
    entries = {index: describe(*pair) for index, pair in enumerate(pairs) if planner.wants(pair[0])}
    for entry in entries.values():
        planner.observe(entry)
    used: list[int] = []
    copies: list[Copy] = []
    for index, entry in entries.items():
        if own := planner.copies(entry, len(used)):
            used.append(index)
            copies += own
    planner.finish()
    verified = [copy.target for copy in copies if copy.verify]
    tied = [copy.source for copy in copies if copy.target in verified]
    writes = [copy for copy in copies if not copy.verify]
    return Plan(options, source.names, list(signature(source.tensors)), used, copies, writes, tied)
