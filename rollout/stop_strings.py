"""Stop strings, found without decoding most tokens."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class StopStrings(NamedTuple):
    strings: tuple[str, ...]
    closers: NDArray[np.bool_]  # by token id: whether it could complete one
    window: int  # tokens that are sure to hold the longest
    tokenizer: "Tokenizer"

    def completed_by_last(self, token_ids: list[int]) -> str | None:
        """The string that the last token completes; of several, the first in the text."""
        before, after = (self.tokenizer.decode(ids, skip_special_tokens=False) for ids in (token_ids[:-1], token_ids))
        new = [string for string in self.strings if after.rfind(string) > before.rfind(string)]
        return min(new, key=after.rfind, default=None)


class StopCompiler:
    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.compile = lru_cache(64)(self._compile)

    @cached_property
    def _pieces(self) -> list[str]:
        """Each token twice over, because a decoder may drop the space before a text's first token."""
        twice = [[token, token] for token in range(self._vocab_size)]
        return self._tokenizer.decode_batch(twice, skip_special_tokens=False)

    def _compile(self, strings: tuple[str, ...]) -> StopStrings:
        endings = {string[-1] for string in strings}
        if not all(ending.isascii() for ending in endings):
            endings.add("\N{REPLACEMENT CHARACTER}")  # what part of a character decodes to
        closers = np.fromiter((not endings.isdisjoint(piece) for piece in self._pieces), bool)
        return StopStrings(strings, closers, max(len(string.encode()) for string in strings) + 1, self._tokenizer)
