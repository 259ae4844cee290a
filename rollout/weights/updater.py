"""Runs an update: checks as much of the source as can be seen ahead, then has the backend copy it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollout.errors import WeightsError
from rollout.inputs.limits import LARGEST_SIZE
from rollout.inputs.validation import listed
from rollout.models.decoder import Decoder
from rollout.models.hyperparameters import check_hyperparameters, hyperparameters_of
from rollout.weights.checkpoint import checkpoint_traits, open_checkpoint
from rollout.weights.planner import CachedPlan, Planner
from rollout.weights.safetensors_file import SavedTensor
from rollout.weights.sources import Entry, NamedTensors, as_pair, describe, gathering, held_tensors, model_traits
from rollout.weights.targets import targets_of
from rollout.weights.transfer import Receiver
from rollout_kernels.interface.backend import Backend
from rollout_kernels.interface.copies import Copy


class WeightUpdater:
    def __init__(self, model: Decoder, backend: Backend) -> None:
        self._targets = targets_of(model)
        self._hyperparameters = hyperparameters_of(model.config)
        layers = model.config.layers
        self._unused = tuple(f"*layers.{layers + extra}.*" for extra in range(model.config.prediction_layers))
        self._backend = backend
        self._plan: CachedPlan | None = None  # a trainer sends the same names and shapes at every step

    def update(
        self, source: Any, *, partial: bool, layout: str | None, ignore: Sequence[str], before_write: Callable[[], None]
    ) -> None:
        """Calls `before_write` before the first write, and maybe before others. Until then nothing is touched."""
        patterns = [ignore] if isinstance(ignore, str) else listed("ignore", ignore, WeightsError, LARGEST_SIZE)
        planner = Planner(self._targets, partial, layout, (*self._unused, *patterns))
        tensors: Iterable[tuple[Entry, Any]]
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike):
                path = Path(source).expanduser()
                tensors = [(saved.entry, saved) for saved in open_checkpoint(path)]
                check_hyperparameters(self._hyperparameters, checkpoint_traits(path))
                planner.plan([entry for entry, _ in tensors if planner.wants(entry.name)])
            elif isinstance(source, Receiver):
                delivery = stack.enter_context(source.accept())
                check_hyperparameters(self._hyperparameters, delivery.model or {})
                if delivery.outline is not None:
                    planner.plan([entry for entry in delivery.outline if planner.wants(entry.name)])
                tensors = delivery.offers()
            elif (named := held_tensors(source)) is None:
                tensors = _streamed(source, planner)
            else:
                check_hyperparameters(self._hyperparameters, model_traits(source))
                if not named.is_sharded:
                    self._copy_at_once(named, planner, before_write)
                    return
                wanted = [pair for pair in zip(*named, strict=True) if planner.wants(pair[0])]
                planner.plan(outline := [describe(*pair) for pair in wanted])
                before_write()  # the ranks of an engine agree to go on here, before any waits in a gather
                gathered = stack.enter_context(gathering(tensor for _, tensor in wanted))
                # Even those that this rank has no use for: other ranks need its part of them.
                tensors = ((entry, next(gathered)) for entry in outline)
            self._copy_one_by_one(tensors, planner, before_write)

    def _copy_at_once(self, source: NamedTensors, planner: Planner, before_write: Callable[[], None]) -> None:
        if self._plan is None or not self._plan.fits(source, planner.options):
            self._plan = CachedPlan(source, planner)
        tensors = [source.tensors[index] for index in self._plan.used]
        try:
            copies = self._plan.copies_for(tensors)
            before_write()
            self._write(self._plan.used_names, tensors, copies)
        except TypeError:
            for pair in zip(self._plan.used_names, tensors, strict=True):  # name the one that has lost its memory
                describe(*pair)
            raise

    def _copy_one_by_one(
        self, tensors: Iterable[tuple[Entry, Any]], planner: Planner, before_write: Callable[[], None]
    ) -> None:
        for entry, tensor in tensors:
            if planner.wants(entry.name) and (copies := planner.copies(entry, 0)):
                tensor, copies = _fetch(tensor, copies)
                before_write()
                self._write([entry.name], [tensor], copies)
            del tensor  # the source may need its memory for the next one
        planner.finish()

    def _write(self, names: list[str], tensors: list[Any], copies: Sequence[Copy]) -> None:
        failed = self._backend.write_weights(tensors, copies) if copies else []
        if failed:
            first = min(failed, key=lambda copy: copy.verify)  # NaN also fails to verify, and is the cause
            name = names[first.source]
            if first.verify:
                raise WeightsError(
                    f"{name} conflicts with the tensor it is tied to: tie_word_embeddings is set in the config, "
                    "but lm_head and embed_tokens differ. Build the engine from that model or its folder"
                )
            raise WeightsError(f"{name} has values that are not finite in the engine's dtype")


def _streamed(stream: Iterable[Any], planner: Planner) -> Iterator[tuple[Entry, Any]]:
    for name, tensor in map(as_pair, stream):
        if planner.wants(name):  # an ignored value need not be a tensor
            yield describe(name, tensor), tensor
        del tensor


def _fetch(tensor: Any, copies: list[Copy]) -> tuple[Any, list[Copy]]:
    """Reads a saved tensor, of a stack only this rank's experts, or calls the function that receives a sent one."""
    if not isinstance(tensor, SavedTensor):
        return tensor() if callable(tensor) else tensor, copies
    local = [copy.source_matrix for copy in copies if copy.source_matrix is not None]
    if not local:
        return tensor.read(), copies
    renumbered = [copy._replace(source_matrix=matrix - local[0]) for copy, matrix in zip(copies, local, strict=True)]
    return tensor.read(slice(local[0], local[-1] + 1)), renumbered
