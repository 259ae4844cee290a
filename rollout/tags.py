"""Finds a session's jobs by their tags, in time that does not depend on how many are pending."""

import dataclasses
import json
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any

from rollout.scheduling.jobs import Job


class TagIndex:
    """A tag is read only when one is first looked for, so submitting costs nothing however large the tags are."""

    def __init__(self) -> None:
        self._unread: dict[Job, None] = {}
        self._keys: dict[Job, set[Hashable]] = {}
        self._jobs: dict[Hashable, dict[Job, None]] = {}

    def add(self, jobs: Iterable[Job]) -> None:
        self._unread.update(dict.fromkeys(jobs))

    def discard(self, job: Job) -> None:
        self._unread.pop(job, None)
        for key in self._keys.pop(job, ()):
            self._jobs[key].pop(job, None)
            if not self._jobs[key]:
                del self._jobs[key]

    def find(self, tags: Iterable[Any]) -> list[Job]:
        """In order of arrival, for each tag."""
        for job in self._unread:
            keys = _keys_of(job.group.tag)
            for key in keys:
                self._jobs.setdefault(key, {})[job] = None
            self._keys[job] = set(keys)
        self._unread = {}
        keys = dict.fromkeys(key for tag in tags for key in _keys_of(tag))
        return list(dict.fromkeys(job for key in keys for job in self._jobs.get(key, ())))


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
