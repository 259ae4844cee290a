"""The KV cache's pages, and the prefixes that it remembers."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from rollout.scheduling.sequence import Sequence
from rollout_kernels.interface.sequence_table import PAGE_SIZE, Ints, pages_for

UNUSED_BYTES = 2**30  # unused pages may make the cache this much larger than the running samples need

Key = tuple[Hashable, bytes]  # the page before these tokens, or a root, and the tokens


class Parked(NamedTuple):
    """The private pages of a sample that may come back for another turn."""

    shared: list[int]  # its own pages before them, which stay cached as long: parked pages are evicted first
    pages: list[int]


class Allocation(NamedTuple):
    pages: list[int]  # the prefix's, and then the sequence's own
    computed: int  # how many of its tokens they hold already, or will by an earlier sequence's prefill


class KVCacheManager:
    """A page is free, private to a sample, or shared. Parked pages, and shared ones that nobody uses, can be evicted.

    Shared pages hold prompts, and the earlier tokens of samples that came back. A run of them is given back from its
    end, so a page is always evicted before the one that its key names. Pages are found only under the same *root*,
    which stands for all that they were computed from, besides their tokens and the weights, and is no page's number.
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
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        # Runs of shared pages, and how many of their users have left. These are subtracted only when pages are short,
        # so a sample that comes back takes its run over without a visit to each page.
        self._released: OrderedDict[Hashable, tuple[list[int], int]] = OrderedDict()
        self._parked: OrderedDict[Key, Parked] = OrderedDict()  # by the root and all of the sample's own tokens
        self._parked_pages = 0

    @property
    def available(self) -> int:
        self._settle_released()
        return len(self._free) + len(self._idle) + self._parked_pages

    def allocate(self, sequence: Sequence, spare: int) -> Allocation | None:
        """Pages for all its tokens, if there is room for them and `spare` more."""
        group, done = sequence.group, len(sequence.tokens)
        keys, own_ids = group.cache_keys[:-1], sequence.own_cached_ids()
        if not group.admitted:
            group.pages = self._hold_cached(sequence.root, keys, (sequence.own_root, pages_for(len(keys))))
        cached = min(len(group.pages) * PAGE_SIZE, len(keys))
        own, kept = self._claim(sequence.own_root, own_ids, sequence.parked_lengths()) if done else ([], 0)
        missing = pages_for(len(keys)) - len(group.pages), sequence.own_pages_after(1) - len(own)
        group.admitted += 1
        if not self.reserve(sum(missing), spare):
            self._leave(sequence, own_ids[:kept], own)
            return None
        group.pages += self.take(missing[0])
        own += self.take(missing[1])
        self._share(sequence.root, keys, group.pages)
        self._share(sequence.own_root, own_ids, own[: done // PAGE_SIZE])  # with other branches of this turn
        # Own pages are let go before their prefix's, and so evicted before them: if any are left, the prefix is whole.
        return Allocation(group.pages + own, cached + kept)

    def free(self, sequence: Sequence, own_pages: list[int]) -> None:
        used = pages_for(len(sequence.tokens))
        self._free += own_pages[used:]
        self._leave(sequence, sequence.own_cached_ids(), own_pages[:used])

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

    def _leave(self, sequence: Sequence, own_ids: Ints, own_pages: list[int]) -> None:
        self._park(sequence.own_root, own_ids, own_pages)
        sequence.group.admitted -= 1
        if not sequence.group.admitted:
            self._release((sequence.own_root, len(sequence.group.pages)), sequence.group.pages)
            sequence.group.pages = []

    def _hold_cached(self, root: Hashable, prefix: Ints, run: Hashable, known: Iterable[int] = ()) -> list[int]:
        """The leading pages of a prefix that are cached already. The first may be `known`, or a released `run`."""
        held, users = self._released.get(run, ([], 0))
        if users > 1:
            self._released[run] = held, users - 1
        elif users:
            del self._released[run]
        pages = list(held or known)
        for index in range(len(pages), pages_for(len(prefix))):
            page = self._by_key.get(_key(root, prefix, pages, index))
            if page is None:
                break
            pages.append(page)
        for page in pages[len(held) :]:
            self._users[page] += 1
            self._idle.pop(page, None)
        return pages

    def _share(self, root: Hashable, token_ids: Ints, pages: list[int]) -> None:
        """Pages that no step will add to. Steps run in order, so others may match them at once."""
        for index in range(self._count_shared(pages), len(pages)):
            page, key = pages[index], _key(root, token_ids, pages, index)
            self._keys[page], self._by_key[key], self._users[page] = key, page, 1

    def _release(self, run: Hashable, pages: list[int]) -> None:
        if pages:
            self._released[run] = pages, self._released.pop(run, ([], 0))[1] + 1

    def _settle_released(self) -> None:
        while self._released:
            pages, users = self._released.popitem(last=False)[1]
            for page in reversed(pages):
                self._users[page] -= users
                if not self._users[page]:
                    self._idle[page] = None

    def _park(self, root: Hashable, token_ids: Ints, pages: list[int]) -> None:
        """Give up the pages with a sample's own tokens, for which it may come back."""
        shared = self._count_shared(pages)
        self._release(tuple(pages[shared - 1 : shared]), pages[:shared])
        if private := pages[shared:]:  # nothing would ever evict an empty entry
            self._free.extend(self._unpark(key := (root, token_ids.tobytes())))
            self._parked[key] = Parked(pages[:shared], private)
            self._parked_pages += len(private)

    def _claim(self, root: Hashable, token_ids: Ints, lengths: Iterable[int]) -> tuple[list[int], int]:
        """Leading pages for a sample's own tokens, and how many tokens they hold. It may have been parked when it had
        one of these `lengths`."""
        whole = token_ids[: len(token_ids) // PAGE_SIZE * PAGE_SIZE]
        keys = ((length, (root, token_ids[:length].tobytes())) for length in lengths)
        length, key = next((pair for pair in keys if pair[1] in self._parked), (0, None))
        shared = self._parked[key].shared if key else []
        pages = self._hold_cached(root, whole, tuple(shared[-1:]), shared)
        if key and len(pages) < pages_for(length):
            known = len(pages) - len(shared)  # another sample has shared the same since
            parked = self._unpark(key)
            self._free.extend(parked[:known])
            return pages + parked[known:], length
        return pages, len(pages) * PAGE_SIZE

    def _count_shared(self, pages: list[int]) -> int:
        """They come first."""
        return bisect_left(pages, True, key=lambda page: page not in self._keys)

    def _unpark(self, key: Key) -> list[int]:
        pages = self._parked.pop(key).pages if key in self._parked else []
        self._parked_pages -= len(pages)
        return pages

    def _evict_until_free(self, count: int) -> None:
        while len(self._free) < count and self._parked:
            self._free.extend(self._unpark(next(iter(self._parked))))
        while len(self._free) < count:
            self._settle_released()
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
            self._free.append(page)


def _key(root: Hashable, token_ids: Ints, pages: list[int], index: int) -> Key:
    return pages[index - 1] if index else root, token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE].tobytes()
