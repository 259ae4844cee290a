"""Stop strings, found without decoding most tokens."""

from functools import lru_cache, partial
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
        # Each token twice over, because a decoder may drop the space before a text's first token.
        pieces = tokenizer.decode_batch([[token, token] for token in range(vocab_size)], skip_special_tokens=False)
        self._tokenizer, self._closers = tokenizer, lru_cache(256)(partial(_holding_any, pieces))

    def compile(self, strings: tuple[str, ...]) -> StopStrings:
        """Strings that end alike share one pass over the vocabulary, and its result."""
        endings = frozenset(string[-1] for string in strings)
        if not all(ending.isascii() for ending in endings):
            endings |= {"\N{REPLACEMENT CHARACTER}"}  # what part of a character decodes to
        window = max(len(string.encode(errors="replace")) for string in strings) + 1
        return StopStrings(strings, self._closers(endings), window, self._tokenizer)


def _holding_any(pieces: list[str], characters: frozenset[str]) -> NDArray[np.bool_]:
    return np.fromiter((not characters.isdisjoint(piece) for piece in pieces), bool)
