"""Stop strings, found without decoding most tokens."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class StopStrings(NamedTuple):
    strings: tuple[str, ...]
    closers: NDArray[np.bool_]  # by token id: whether it could complete one
    window: int  # tokens that are sure to hold the longest
    decode: Callable[[list[int]], str]

    def completed_by_last(self, token_ids: list[int]) -> str | None:
        """The string that the last token completes; of several, the first in the text."""
        before, after = self.decode(token_ids[:-1]), self.decode(token_ids)
        new = [string for string in self.strings if after.rfind(string) > before.rfind(string)]
        return min(new, key=after.rfind, default=None)


class StopCompiler:
    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        # Each token twice over, because a decoder may drop the space before a text's first token.
        pieces = tokenizer.decode_batch([[token, token] for token in range(vocab_size)], skip_special_tokens=False)
        self._closers = lru_cache(256)(partial(_holding_any, pieces))
        self._decode: Callable[[list[int]], str] = partial(tokenizer.decode, skip_special_tokens=False)
        if tokenizer.decoder and tokenizer.decoder.decode(["<0x41>"]) == "A":
            byte_values = {tokenizer.token_to_id(f"<0x{value:02X}>"): value for value in range(256)}
            self._decode = partial(_decode_with_byte_fallback, tokenizer, byte_values)

    def compile(self, strings: tuple[str, ...]) -> StopStrings:
        """Strings that end alike share one pass over the vocabulary, and its result."""
        endings = frozenset(string[-1] for string in strings)
        if not all(ending.isascii() for ending in endings):
            endings |= {"\N{REPLACEMENT CHARACTER}"}  # what part of a character decodes to
        window = max(len(string.encode(errors="replace")) for string in strings) + 1
        return StopStrings(strings, self._closers(endings), window, self._decode)


def _decode_with_byte_fallback(tokenizer: "Tokenizer", byte_values: dict[int | None, int], token_ids: list[int]) -> str:
    """The tokenizer's own decoder spoils a whole run of byte tokens if any of it is only part of a character."""
    pieces: list[str] = []
    for are_bytes, run in groupby(token_ids, byte_values.__contains__):
        if are_bytes:
            pieces.append(bytes(byte_values[token] for token in run).decode(errors="replace"))
        else:
            pieces += filter(None, map(tokenizer.id_to_token, run))
    return tokenizer.decoder.decode(pieces)


def _holding_any(pieces: list[str], characters: frozenset[str]) -> NDArray[np.bool_]:
    return np.fromiter((not characters.isdisjoint(piece) for piece in pieces), bool)
