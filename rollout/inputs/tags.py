"""Finds a session's sequences by their tags, in time that does not depend on how many are pending."""

import dataclasses
import json
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

from rollout.scheduling.sequence import Sequence


class TagIndex:
    """A tag is read only when one is first looked for, so submitting costs nothing however large the tags are."""

    def __init__(self) -> None:
        self._unread: dict[Sequence, None] = {}
        self._keys: dict[Sequence, set[Hashable]] = {}
        self._sequences: dict[Hashable, dict[Sequence, None]] = {}

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._unread.update(dict.fromkeys(sequences))

    def discard(self, sequence: Sequence) -> None:
        self._unread.pop(sequence, None)
        for key in self._keys.pop(sequence, ()):
            self._sequences[key].pop(sequence, None)
            if not self._sequences[key]:
                del self._sequences[key]

    def find(self, tags: Iterable[Any]) -> list[Sequence]:
        """In order of arrival, for each tag."""
        for sequence in self._unread:
            keys = _keys_of(sequence.group.tag)
            for key in keys:
                self._sequences.setdefault(key, {})[sequence] = None
            self._keys[sequence] = set(keys)
        self._unread = {}
        keys = dict.fromkeys(key for tag in tags for key in _keys_of(tag))
        return list(dict.fromkeys(sequence for key in keys for sequence in self._sequences.get(key, ())))


def _keys_of(tag: Any) -> Iterable[Hashable]:
    """By value, and by identity for a tag that its owner has changed since, or that contains itself."""
    try:
        return _frozen(tag), (id, id(tag))
    except RecursionError:
        return [(id, id(tag))]


def _frozen(value: Any) -> Any:
    """Equal for equal values, whether they come as tuples, lists, arrays or tensors, or have been through JSON."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, Mapping):
        names = (json.dumps(key) if isinstance(key, int | float | None) else key for key in value)
        return Mapping, frozenset(zip(names, map(_frozen, value.values()), strict=True))
    if isinstance(value, Set):
        return frozenset(value)
    try:
        hash(value)
    except TypeError:
        if dataclasses.is_dataclass(value):
            return type(value), _frozen([getattr(value, field.name) for field in dataclasses.fields(value)])
        return _Unhashable(value)
    return value


@dataclasses.dataclass(frozen=True)
class _Unhashable:
    """All hash alike, and so are compared one by one."""

    value: Any = dataclasses.field(hash=False)
