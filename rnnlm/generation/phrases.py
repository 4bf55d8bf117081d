"""Finds stop texts and bad words in a stream of tokens, wherever the tokens' edges fall."""

import bisect
import codecs
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import AnyStr, Generic

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]

_REMEMBERED = 128  # sets of tokens, each of which takes a pass over the vocabulary


class _Beginnings(Generic[AnyStr]):
    def __init__(self, texts: Iterable[AnyStr]) -> None:
        self._texts: list[AnyStr] = sorted(texts)
        self._firsts: set[object] = {text[0] for text in self._texts}
        self.longest = max(map(len, self._texts))

    def at_end(self, data: AnyStr) -> AnyStr:
        """The longest end of `data` that may yet grow into one of the texts."""
        if self.longest == 1:
            return data[:0]
        for start in range(max(len(data) - self.longest + 1, 0), len(data)):
            if data[start] in self._firsts:
                after = bisect.bisect_right(self._texts, data[start:])
                if after < len(self._texts) and self._texts[after].startswith(data[start:]):
                    return data[start:]
        return data[:0]


class Stops:
    """Texts that end a stream."""

    def __init__(self, texts: Sequence[bytes], tokens: Sequence[bytes]) -> None:
        self._texts, self._any = texts, re.compile(b"|".join(map(re.escape, texts)))
        self.begun = _Beginnings(texts).at_end
        begun, finishes = self.begun, self._any.search  # not self, which would make a cycle

        @functools.lru_cache(_REMEMBERED)
        def favoured(before: bytes) -> Flags:
            """The tokens that finish a stop that began as `before`, or bring one nearer."""
            texts = (before + token for token in tokens)
            return np.array([bool(finishes(t)) or len(begun(t)) > len(before) for t in texts])

        self.favoured = favoured

    def find(self, data: bytes) -> tuple[int, int] | None:
        """The end and the start of the stop that is whole first."""
        if not self._any.search(data):
            return None
        starts = ((data.find(text), len(text)) for text in self._texts)
        return min((start + size, start) for start, size in starts if start >= 0)


class BadWords:
    """`tail` is the end of the text so far. A word that is already whole in it is no offence."""

    def __init__(self, words: Sequence[str], tokens: Sequence[bytes]) -> None:
        from ahocorasick_rs import AhoCorasick, Implementation  # late: most samples have none

        folded = [word.casefold() for word in words]
        # Its default for a short list is a table of up to 30 MB.
        matcher = AhoCorasick(folded, implementation=Implementation.ContiguousNFA)
        self._beginnings = _Beginnings(folded)

        def offends(begun: str, more: bytes) -> bool:
            matches = matcher.find_matches_as_indexes(begun + _fold(more)[0], overlapping=True)
            return bool(matches) and matches[-1][2] > len(begun)

        @functools.lru_cache(_REMEMBERED)
        def barred(begun: str, unfinished: bytes) -> Flags:
            return np.array([offends(begun, unfinished + token) for token in tokens])

        self._offends, self._barred = offends, barred

    def clean_count(self, tail: bytes, pieces: Sequence[bytes]) -> int:
        """How many of the pieces can follow before one finishes a word."""
        begun, unfinished = self._begun(tail)
        data = unfinished + b"".join(pieces)
        if not self._offends(begun, data):
            return len(pieces)
        ends = list(itertools.accumulate(map(len, pieces), initial=len(unfinished)))[1:]
        return bisect.bisect(ends, False, key=lambda end: self._offends(begun, data[:end]))

    def barred(self, tail: bytes) -> Flags:
        """The tokens that would finish a word."""
        return self._barred(*self._begun(tail))

    def _begun(self, tail: bytes) -> tuple[str, bytes]:
        folded, unfinished = _fold(tail[-4 * self._beginnings.longest :])
        return self._beginnings.at_end(folded), unfinished


def _fold(data: bytes) -> tuple[str, bytes]:
    """The whole characters without their case, and the start of one more."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text.casefold(), data[used:]
