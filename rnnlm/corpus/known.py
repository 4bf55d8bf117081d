"""Tells whether a sample stands in a corpus."""

import array

import numpy as np

from rnnlm.corpus import sources, text


class KnownText:
    """`by_line` compares whole lines, without the space around them. Else any stretch counts."""

    def __init__(
        self, name: str, settings: text.TextSettings, encoding: str, by_line: bool
    ) -> None:
        self.name, self._by_line = name, by_line
        blocks = text.read(sources.find([name]), settings, encoding)
        # Hashes take 8 bytes a line. A clash, once in billions of samples, drops a new one.
        hashes, self._text = array.array("q", [hash("")]), bytearray()
        if by_line:
            hashes.extend(hash(line.strip()) for line in text.lines(blocks, name))
        else:
            for block in blocks:
                self._text += text.to_bytes(block)
        self._hashes = np.sort(hashes)
        self._added: set[int] = set()

    def add(self, sample: str) -> bool:
        """Whether it was neither in the corpus nor added before."""
        wanted = hash(sample.rpartition("\n")[2].strip() if self._by_line else sample)
        is_known = (
            wanted in self._added
            or self._hashes.take(self._hashes.searchsorted(wanted), mode="clip") == wanted
            or (not self._by_line and text.to_bytes(sample) in self._text)
        )
        self._added.add(wanted)
        return not is_known
