"""Aligned float32 arrays whose memory is reused.

A training step needs the same large arrays every time. Fresh from the system, each of their pages
would fault on first touch, which costs about as much as the arithmetic.
"""

import collections
import math
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_ALIGNMENT = 64
# An idle block is freed once this many others have been newly allocated without it being wanted.
_PATIENCE = 48


class _Pool:
    def __init__(self) -> None:
        self._idle: dict[int, list[tuple[int, memoryview]]] = collections.defaultdict(list)
        # Finalisers can run at any point of any thread, so they only append to this.
        self.returned: collections.deque[memoryview] = collections.deque()
        self._allocations = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> memoryview:
        with self._lock:
            while self.returned:
                block = self.returned.popleft()
                self._idle[len(block)].append((self._allocations, block))
            if self._idle[size]:
                return self._idle[size].pop()[1]
            self._allocations += 1
            self._free_stale()
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size].data

    def _free_stale(self) -> None:
        for size, blocks in list(self._idle.items()):
            blocks[:] = [entry for entry in blocks if self._allocations - entry[0] < _PATIENCE]
            if not blocks:
                del self._idle[size]


_pool = _Pool()


def empty(*shape: int) -> Floats:
    """An uninitialised array. Its memory goes back to the pool when its last view is gone."""
    block = _pool.take(4 * math.prod(shape))
    owner = np.frombuffer(block, np.float32)
    weakref.finalize(owner, _pool.returned.append, block).atexit = False
    return owner.reshape(shape)


def zeros(*shape: int) -> Floats:
    array = empty(*shape)
    array.fill(0)
    return array


def copy(source: Floats) -> Floats:
    array = empty(*source.shape)
    array[...] = source
    return array
