"""The pool of cache pages, and the prefixes that it remembers."""

from collections import Counter, OrderedDict
from collections.abc import Callable

from rollout_kernels.batch import PAGE_SIZE, Ints, pages_for

Key = tuple[int, bytes]  # the page before it, or -1, and its own tokens


class PagePool:
    """Each page is free, a sample's own, or a prefix's. A prefix page that nobody uses is idle: it can be evicted.

    A prefix is given back from its end, so a page is always evicted before the one that its key names.
    """

    def __init__(self, grow: Callable[[int], int], idle_allowance: int) -> None:
        self._grow = grow
        self._idle_allowance = idle_allowance  # beyond this many idle pages, evict rather than take more memory
        self.capacity = 0
        self.exhausted = False  # the device had no more to give
        self._free: list[int] = []
        self._by_key: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def reserve(self, count: int, spare: int = 0) -> bool:
        """Make sure that `take(count)` will succeed. Once memory is exhausted, `spare` more must be available too."""
        self._evict(min(count - len(self._free), len(self._idle) - self._idle_allowance))
        if count > len(self._free) and not self.exhausted:
            wanted = self.capacity + count - len(self._free)
            held = self._grow(wanted)
            self._free.extend(range(held - 1, self.capacity - 1, -1))
            self.capacity, self.exhausted = held, held < wanted
        if self.exhausted and count + spare > self.available:
            return False
        self._evict(count - len(self._free))
        return True

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, pages: list[int]) -> None:
        self._free.extend(pages)

    def hold_cached(self, prefix: Ints) -> list[int]:
        """The leading pages of a prefix that are cached already."""
        pages: list[int] = []
        for _ in range(pages_for(len(prefix))):
            page = self._by_key.get(_next_key(prefix, pages))
            if page is None:
                break
            self._users[page] += 1
            self._idle.pop(page, None)
            pages.append(page)
        return pages

    def hold_rest(self, prefix: Ints, pages: list[int]) -> None:
        """Append new pages for the rest of the prefix. Steps run in order, so others may match them at once."""
        for page in self.take(pages_for(len(prefix)) - len(pages)):
            key = self._keys[page] = _next_key(prefix, pages)
            self._by_key[key] = page
            self._users[page] = 1
            pages.append(page)

    def let_go(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._idle[page] = None

    def _evict(self, count: int) -> None:
        for _ in range(count):
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
            self._free.append(page)


def _next_key(prefix: Ints, pages: list[int]) -> Key:
    start = len(pages) * PAGE_SIZE
    return pages[-1] if pages else -1, prefix[start : start + PAGE_SIZE].tobytes()
