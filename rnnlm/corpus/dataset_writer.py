"""Writes a dataset whose size is known only once the text has been read."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rnnlm.corpus import dataset
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.progress import Progress

_BLOCK = 1 << 20


def id_type(vocabulary_size: int) -> np.dtype[Any]:
    """The narrowest type that pytorch-rnn can load too: it has no wide unsigned ones."""
    return np.dtype(
        "u1" if vocabulary_size <= 1 << 8 else "<i2" if vocabulary_size <= 1 << 15 else "<i4"
    )


class Spool:
    """An array on disk whose length, and widest type, are known only at the end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._counts: dict[np.dtype[Any], int] = {}  # types only widen, so this keeps their order

    def __len__(self) -> int:
        return sum(self._counts.values())

    @property
    def dtype(self) -> np.dtype[Any]:
        return list(self._counts)[-1]

    def append(self, values: NDArray[Any]) -> None:
        self._file.write(values.data)
        self._counts[values.dtype] = self._counts.get(values.dtype, 0) + len(values)

    def blocks(self) -> Iterator[NDArray[Any]]:
        self._file.seek(0)
        for dtype, count in self._counts.items():
            for start in range(0, count, _BLOCK):
                content = self._file.read(min(_BLOCK, count - start) * dtype.itemsize)
                yield np.frombuffer(content, dtype).astype(self.dtype, copy=False)


def write_h5(
    path: Path, spools: dict[str, Spool], sizes: dict[str, int], vocabulary: Vocabulary
) -> None:
    checksum = hashlib.sha256()
    # The 1.8 format checksums its own structure, and every reader since 2008 opens it.
    with (
        ThreadPoolExecutor(1) as helper,
        path.open("w+b") as raw,
        h5py.File(raw, "w", libver=("v108", "v108")) as file,
        Progress("Writing", sum(map(len, spools.values())), "values") as progress,
    ):
        for suffix, spool in spools.items():
            arrays = [
                file.create_dataset(name + suffix, (size,), spool.dtype)
                for name, size in sizes.items()
            ]
            offset = 0
            for block in spool.blocks():
                hashing = helper.submit(checksum.update, block.data)
                start = offset
                for array in arrays:
                    part = block[max(-start, 0) : max(len(array) - start, 0)]
                    if len(part):
                        array[max(start, 0) : max(start, 0) + len(part)] = part
                    start -= len(array)
                hashing.result()
                offset += len(block)
                progress.advance(len(block))
        file.attrs[dataset.CONTENT_ATTRIBUTE] = np.bytes_(checksum.hexdigest())
        file.attrs[dataset.VOCABULARY_ATTRIBUTE] = np.bytes_(vocabulary.digest())
