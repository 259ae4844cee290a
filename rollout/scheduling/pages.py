"""The pool of cache pages, and the prefixes that it remembers."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollout_kernels.batch import PAGE_SIZE, Ints, pages_for

UNUSED_BYTES = 2**30  # unused pages may make the cache this much larger than the running samples need

Key = tuple[int, bytes]  # the page before it, or a root, and its own tokens


class Parked(NamedTuple):
    """The own pages of a sample that may come back for another turn."""

    root: int
    token_ids: Ints  # whose keys and values are cached: the prefix, and then the sample's own
    pages: list[int]


class PagePool:
    """A page is free, a sample's own, or a prefix's. Parked pages, and prefix pages that nobody uses, can be evicted.

    A prefix is given back from its end, so a page is always evicted before the one that its key names. Pages are found
    only under the same *root*, a negative number.
    """

    def __init__(self, grow: Callable[[int], int], page_bytes: int) -> None:
        self._grow = grow
        self._allowance = UNUSED_BYTES // page_bytes
        self.thrifty = True  # evict rather than take more memory, once the allowance is unused
        self.capacity = 0
        self.exhausted = False  # the device had no more to give
        self._free: list[int] = []
        self._by_key: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._parked: OrderedDict[int, Parked] = OrderedDict()  # by the sample's key
        self._parked_pages = 0

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle) + self._parked_pages

    def reserve(self, count: int, spare: int = 0) -> bool:
        """Make sure that `take(count)` will succeed. Once memory is exhausted, `spare` more must be available too."""
        if self.thrifty:
            self._evict_until_free(min(count, self.available - self._allowance))
        if count > len(self._free) and not self.exhausted:
            wanted = self.capacity + count - len(self._free)
            held = self._grow(wanted)
            self._free.extend(range(held - 1, self.capacity - 1, -1))
            self.capacity, self.exhausted = held, held < wanted
        if self.exhausted and count + spare > self.available:
            return False
        self._evict_until_free(count)
        return True

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free.extend(pages)

    def hold_cached(self, root: int, prefix: Ints) -> list[int]:
        """The leading pages of a prefix that are cached already."""
        pages: list[int] = []
        for _ in range(pages_for(len(prefix))):
            page = self._by_key.get(_next_key(root, prefix, pages))
            if page is None:
                break
            self._users[page] += 1
            self._idle.pop(page, None)
            pages.append(page)
        return pages

    def hold_rest(self, root: int, prefix: Ints, pages: list[int]) -> None:
        """Append new pages for the rest of the prefix. Steps run in order, so others may match them at once."""
        for page in self.take(pages_for(len(prefix)) - len(pages)):
            key = self._keys[page] = _next_key(root, prefix, pages)
            self._by_key[key] = page
            self._users[page] = 1
            pages.append(page)

    def let_go(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None

    def park(self, key: int, parked: Parked) -> None:
        if key in self._parked:
            self.give_back(self._unpark(key).pages)
        if parked.pages:  # or nothing would ever evict it
            self._parked[key] = parked
            self._parked_pages += len(parked.pages)

    def claim(self, key: int, root: int, token_ids: Ints) -> Parked | None:
        """What was parked for a sample, if these tokens go on from it. Its pages are then the caller's."""
        parked = self._parked.get(key)
        if parked and parked.root == root and np.array_equal(parked.token_ids, token_ids[: len(parked.token_ids)]):
            return self._unpark(key)
        return None

    def _unpark(self, key: int) -> Parked:
        self._parked_pages -= len(self._parked[key].pages)
        return self._parked.pop(key)

    def _evict_until_free(self, count: int) -> None:
        while len(self._free) < count and self._parked:
            self.give_back(self._unpark(next(iter(self._parked))).pages)
        while len(self._free) < count:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
            self._free.append(page)


def _next_key(root: int, prefix: Ints, pages: list[int]) -> Key:
    start = len(pages) * PAGE_SIZE
    return pages[-1] if pages else root, prefix[start : start + PAGE_SIZE].tobytes()
