"""Marks the characters that `--mask-regex` matches, in text that arrives in blocks."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from rnnlm.errors import UserError
from rnnlm.limits import MAX_MASK_MATCH

Mask = NDArray[np.uint8]
MaskedText = tuple[str, Mask | None]


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"--mask-regex is not a valid regular expression: {error}") from error


def mark(
    texts: Iterable[str], pattern: re.Pattern[str] | None, reach: int = MAX_MASK_MATCH
) -> Iterator[MaskedText]:
    """Pair text with 0 for each matched character and 1 for the others.

    A match is settled only with `reach` characters in view on either side of its start, so the
    result is that of one search over the whole text.
    """
    if pattern is None:
        yield from zip(texts, itertools.repeat(None))
        return
    window, start = "", 0
    for text in itertools.chain(texts, [None]):
        window += text or ""
        if text is not None and len(window) - start < 2 * reach:
            continue
        settled = len(window) if text is None else len(window) - reach
        mask = bytearray(b"\1") * len(window)
        stop = settled
        for match in pattern.finditer(window, start):
            first, last = match.span()
            if first >= settled:
                break
            if last - first > reach:
                raise UserError(
                    f"--mask-regex matches over {reach:,} characters at once; make it match less"
                )
            mask[first:last] = bytes(last - first)
            stop = max(settled, last)
        yield window[start:stop], np.frombuffer(mask, np.uint8)[start:stop]
        start = min(stop, reach)
        window = window[stop - start :]
