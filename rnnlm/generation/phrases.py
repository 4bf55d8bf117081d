"""Finds stop texts and bad words in a stream of tokens, wherever the tokens' edges fall."""

import bisect
import codecs
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]

_REMEMBERED = 64


class Stops:
    """Texts that end a stream."""

    def __init__(self, texts: Sequence[bytes], tokens: Sequence[bytes]) -> None:
        self._texts, self._tokens = texts, tokens
        self._longest = max(map(len, texts))
        self.favoured = functools.lru_cache(_REMEMBERED)(self._favoured)

    def find(self, data: bytes) -> tuple[int, int] | None:
        """The end and the start of the stop that is whole first."""
        starts = ((data.find(text), len(text)) for text in self._texts)
        return min(((start + size, start) for start, size in starts if start >= 0), default=None)

    def begun(self, data: bytes) -> bytes:
        """The longest end of `data` that may yet become a stop."""
        for size in range(min(self._longest - 1, len(data)), 0, -1):
            end = data[-size:]
            if any(text.startswith(end) for text in self._texts):
                return end
        return b""

    def _favoured(self, begun: bytes) -> Flags:
        """The tokens that finish a stop after `begun`, or bring one nearer."""
        continued = (begun + token for token in self._tokens)
        return np.array(
            [bool(self.find(data)) or len(self.begun(data)) > len(begun) for data in continued]
        )


class BadWords:
    """`tail` is the end of the text so far. A word that is already whole in it is no offence."""

    def __init__(self, words: Sequence[str], tokens: Sequence[bytes]) -> None:
        import ahocorasick_rs  # late: most samples have no bad words

        folded = [word.casefold() for word in words]
        self._matcher, self._tokens = ahocorasick_rs.AhoCorasick(folded), tokens
        self._longest = max(map(len, folded))
        self.barred = functools.lru_cache(_REMEMBERED)(self._barred)

    def tail(self, data: bytes) -> bytes:
        return data[-4 * self._longest :]

    def clean_count(self, tail: bytes, pieces: Sequence[bytes]) -> int:
        """How many of the pieces can follow before one finishes a word."""
        data, seen = tail + b"".join(pieces), len(_fold(tail))
        if not self._offends(data, seen):
            return len(pieces)
        ends = list(itertools.accumulate(map(len, pieces)))
        return bisect.bisect(ends, False, key=lambda n: self._offends(data[: len(tail) + n], seen))

    def _barred(self, tail: bytes) -> Flags:
        """The tokens that would finish a word."""
        seen = len(_fold(tail))
        return np.array([self._offends(tail + token, seen) for token in self._tokens])

    def _offends(self, data: bytes, seen: int) -> bool:
        start = max(seen - self._longest + 1, 0)
        matches = self._matcher.find_matches_as_indexes(_fold(data)[start:], overlapping=True)
        return bool(matches) and start + matches[-1][2] > seen


def _fold(data: bytes) -> str:
    """A character that is not yet whole is left out."""
    return codecs.utf_8_decode(data, "replace", False)[0].casefold()
