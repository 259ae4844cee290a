"""Checks one update's tensors against the model, settles their orientation and turns them into copies."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from rollout.errors import WeightsError
from rollout.weights.names import HEAD, PADDLENLP_PREFIXES, UNUSED, canonical_name
from rollout.weights.sources import SCALES_SUFFIX, Entry, NamedTensors, describe
from rollout.weights.targets import Role, Target
from rollout_kernels.frameworks import view
from rollout_kernels.frameworks.views import FLOAT_BYTES, FP8
from rollout_kernels.interface.copies import Adapted, Copy, Scaled, parts_of

LAYOUTS = ("paddle", "torch")
_ASK_FOR_LAYOUT = 'pass layout="paddle" if linear weights are [in, out], or layout="torch" if they are [out, in]'


class Planner:
    """Of the tensors that it `wants`, `plan` all at once if they can be seen ahead, or take `copies` and `finish`."""

    def __init__(self, targets: Mapping[str, Target], partial: bool, layout: str | None, ignore: Sequence[str]) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise WeightsError(f"layout must be one of {list(LAYOUTS)}, not {layout!r}")
        self._targets = targets
        self.options = self._partial, self._layout, self._ignore = partial, layout, ignore
        self._planned = False
        self._shown_layout: str | None = None  # by the first non-square matrix that has no other source for it
        self._from_paddlenlp: bool | None = None
        self._given: dict[str, str] = {}  # the source's name for each part
        self._tied_parts = {HEAD, targets[HEAD].weight.name}  # just the head, if it is not tied

    def wants(self, name: str) -> bool:
        if canonical_name(name) in self._targets:
            return True
        if UNUSED.search(name) or any(fnmatchcase(name, pattern) for pattern in self._ignore):
            return False
        if ".lora_" in name or ".base_layer." in name:
            raise WeightsError(f"{name} belongs to an adapted layer, whose scale only the model knows: pass the model")
        raise WeightsError(f"the model has no tensor {name}. If the engine does not need it, list it in ignore=")

    def plan(self, entries: Sequence[Entry]) -> tuple[list[int], list[Copy]]:
        """Which entries this rank uses, and their copies. They may then be given again, to `copies`."""
        for entry in entries:
            self._observe(entry)
        self._planned = True
        used: list[int] = []
        copies: list[Copy] = []
        for index, entry in enumerate(entries):
            if own := self.copies(entry, len(used)):
                used.append(index)
                copies += own
        self.finish()
        self._given.clear()
        return used, copies

    def copies(self, entry: Entry, source: int) -> list[Copy]:
        """Another rank's expert has no copies, but is checked all the same."""
        if not self._planned:
            self._observe(entry)
        target = self._target_of(entry)
        if entry.dtype == FP8:
            raise WeightsError(
                f"{entry.name} is FP8, so it needs {entry.name}{SCALES_SUFFIX} beside it in a state dict or checkpoint"
            )
        if entry.dtype not in FLOAT_BYTES:
            raise WeightsError(f"{entry.name} has dtype {entry.dtype}, not one of {', '.join(FLOAT_BYTES)}")
        transposed = self._is_transposed(entry, target)
        if target.interleaved and self._layout_of(entry) != "paddle":
            raise WeightsError(
                f'{entry.name} is fused, and the order of its rows is known only for layout="paddle": '
                "pass that if it is true, or else give q_proj, k_proj and v_proj separately"
            )
        verify = target.parts[0] in self._tied_parts and not self._tied_parts.isdisjoint(self._given)
        for part in target.parts:
            if part in self._given:
                raise WeightsError(f"{part} is given twice: as {self._given[part]} and as {entry.name}")
            self._given[part] = entry.name
        return [
            Copy(source, transposed, row, length, piece.weight, offset + to, verify, piece.source_column, matrix)
            for piece in filter(None, (target, target.rest))
            for matrix, offset in piece.matrices
            for row, length, to in piece.runs
        ]

    def finish(self) -> None:
        if not self._given:
            raise WeightsError("the source has none of the model's tensors")
        given = set(self._given)
        if given & self._tied_parts:
            given |= self._tied_parts
        needed = (name for name, target in self._targets.items() if target.parts == (name,) and target.matrices)
        missing = [name for name in needed if name not in given]
        if missing and not self._partial:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise WeightsError(
                f"the source lacks {', '.join(missing[:3])}{more}. To update only some tensors, pass partial=True"
            )

    def _observe(self, entry: Entry) -> None:
        """Notes what the entry shows of the source's layout."""
        target = self._target_of(entry)
        if target.role is not Role.HEAD:
            self._from_paddlenlp = any(part in PADDLENLP_PREFIXES for part in entry.name.split("."))
        if target.role is Role.LINEAR and not self._layout_of(entry) and not _is_square(target):
            self._shown_layout = {target.shape: "torch", target.transposed_shape: "paddle"}.get(entry.shape)

    def _target_of(self, entry: Entry) -> Target:
        target = self._targets[canonical_name(entry.name)]
        return target.local if target.local and entry.shape[:1] == target.local.shape[:1] else target

    def _layout_of(self, entry: Entry) -> str | None:
        return self._layout or entry.layout or self._shown_layout

    def _is_transposed(self, entry: Entry, target: Target) -> bool:
        layout = self._layout_of(entry)
        shapes = {False: target.shape, True: target.transposed_shape}
        fitting = [option for option in self._orientations(target, layout) if shapes[option] == entry.shape]
        if len(fitting) == 1:
            return fitting[0]
        if not fitting:
            expected = " or ".join(dict.fromkeys(str(list(shapes[o])) for o in self._orientations(target, layout)))
            other_way = target.role not in (Role.FIXED, Role.TRANSPOSED) and entry.shape in shapes.values()
            advice = f" as in the {layout} layout: {_ASK_FOR_LAYOUT}" if other_way else ""
            if target.local and not other_way:
                advice = f", nor a stack of only this rank's {target.local.shape[0]} experts"
            raise WeightsError(f"{entry.name} has shape {list(entry.shape)}, not {expected}{advice}")
        if layout is None:
            raise WeightsError(f"{entry.name} is square, and nothing shows its orientation: {_ASK_FOR_LAYOUT}")
        # Only a head is left: PaddleNLP stores an untied one as [hidden, vocab], PaddleFormers as [vocab, hidden].
        if self._from_paddlenlp is None:
            raise WeightsError(f"{entry.name} is square, and nothing shows its orientation: send another tensor first")
        return self._from_paddlenlp

    def _orientations(self, target: Target, layout: str | None) -> tuple[bool, ...]:
        """Whether a tensor may be as the engine stores it (False), transposed (True), or either."""
        if target.role is Role.TRANSPOSED:
            return (True,)
        if target.role is Role.ROUTER and not _is_square(target):
            return (False, True)
        tied_head = target.role is Role.HEAD and len(self._tied_parts) > 1
        if target.role is Role.FIXED or layout == "torch" or (tied_head and _is_square(target)):
            return (False,)
        return (True,) if target.role is not Role.HEAD and layout == "paddle" else (False, True)


class CachedPlan:
    """The copies from a source that is all in memory. It refers to tensors by position, and so keeps none alive."""

    def __init__(self, source: NamedTensors, planner: Planner) -> None:
        wanted = [index for index, name in enumerate(source.names) if planner.wants(name)]
        used, self._copies = planner.plan([describe(source.names[index], source.tensors[index]) for index in wanted])
        self.used = [wanted[index] for index in used]  # the tensors that this rank copies from
        self.used_names = [source.names[index] for index in self.used]
        self._key, self._signature = (planner.options, source.names), list(_signature(source.tensors))
        verified = [copy.target for copy in self._copies if copy.verify]
        self._tied = [copy.source for copy in self._copies if copy.target in verified]
        self._writes = [copy for copy in self._copies if not copy.verify]

    def fits(self, source: NamedTensors, options: Any) -> bool:
        same_names = (options, source.names) == self._key
        return same_names and all(map(operator.eq, _signature(source.tensors), self._signature))

    def copies_for(self, used: Sequence[Any]) -> list[Copy]:
        """A tied head is compared with the embedding, unless the two are one tensor."""
        tied = [used[index] for index in self._tied]
        views = [view(tensor) for tensor in tied if len(parts_of(tensor)) == 1]
        return self._writes if len(views) == 2 and views[0][:-1] == views[1][:-1] else self._copies


def _signature(tensors: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """A key for each tensor that changes if its `Entry` does, and is several times quicker to get."""
    for tensor in tensors:
        if isinstance(tensor, Adapted | Scaled):
            yield tuple(_signature(parts_of(tensor)))
        else:
            yield type(tensor), getattr(tensor, "dtype", None), getattr(tensor, "shape", None)


def _is_square(target: Target) -> bool:
    return target.shape == target.transposed_shape
