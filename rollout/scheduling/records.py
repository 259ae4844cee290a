"""What the steps have answered so far, kept by cache slot and so paged, and shared, like the cache itself."""

import numpy as np

from rollout_kernels.interface.batch import PAGE_SIZE, Ints


class Records:
    def __init__(self) -> None:
        self._values: np.ndarray | None = None

    def write(self, slots: Ints, values: np.ndarray) -> None:
        if self._values is None:
            self._values = values[:0]
        if slots.max(initial=-1) >= len(self._values):
            more = np.empty_like(values, shape=(slots.max() + 1, *values.shape[1:]))
            self._values = np.concatenate([self._values, more])
        self._values[slots] = values

    def after(self, known: np.ndarray, pages: Ints, slots: np.ndarray) -> np.ndarray:
        """`known`, followed by the records of these slots of a request slot."""
        if self._values is None or not len(slots):
            return known
        found = self._values[pages[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE]
        return np.concatenate([known, found]) if len(known) else found
