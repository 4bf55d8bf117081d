"""Aligned float32 arrays whose memory is reused.

A training step needs the same large arrays every time. Fresh from the system, each of their pages
would fault on first touch, which costs about as much as the arithmetic.
"""

import collections
import contextlib
import functools
import math
import mmap
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_ALIGNMENT = 64
_SMALLEST_MAPPING = 1 << 18
# An idle block is freed once this many others have been newly allocated without it being wanted.
_PATIENCE = 48


class _Block(NamedTuple):
    memory: memoryview
    address: int


class _Pool:
    def __init__(self) -> None:
        self._idle: dict[int, list[tuple[int, _Block]]] = collections.defaultdict(list)
        # Finalisers can run at any point of any thread, so they only append to this.
        self.returned: collections.deque[_Block] = collections.deque()
        self._allocations = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> _Block:
        with self._lock:
            while self.returned:
                block = self.returned.popleft()
                self._idle[len(block.memory)].append((self._allocations, block))
            if self._idle[size]:
                return self._idle[size].pop()[1]
            self._allocations += 1
            self._free_stale()
        return _allocate(size)

    def clear(self) -> None:
        with self._lock:
            self.returned.clear()
            self._idle.clear()

    def _free_stale(self) -> None:
        for size, blocks in list(self._idle.items()):
            blocks[:] = [entry for entry in blocks if self._allocations - entry[0] < _PATIENCE]
            if not blocks:
                del self._idle[size]


_pool, _scratch = _Pool(), threading.local()


def take(size: int) -> tuple[Floats, int]:
    """So many bytes, and their address. They go back to the pool when their last view is gone."""
    block = _pool.take(size)
    owner = np.frombuffer(block.memory, np.float32)
    weakref.finalize(owner, _pool.returned.append, block).atexit = False
    return owner, block.address


def empty(*shape: int) -> Floats:
    return take(4 * math.prod(shape))[0].reshape(shape)


@functools.cache
def constant(value: float, width: int) -> Floats:
    """It lasts for ever, so a tape may hold its address."""
    return np.full(width, value, np.float32)


def scratch(purpose: str, size: int) -> int:
    """The address of so many bytes, which are this thread's until it asks for them again."""
    blocks: dict[str, _Block] = vars(_scratch)
    if purpose not in blocks or len(blocks[purpose].memory) < size:
        blocks.pop(purpose, None)
        blocks[purpose] = _allocate(size)
    return blocks[purpose].address


def release() -> None:
    """Give idle memory back to the system, before work that needs other sizes."""
    vars(_scratch).clear()
    _pool.clear()


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _allocate(size: int) -> _Block:
    # The C library would keep a large block once it is freed, where a mapping goes straight back.
    if size >= _SMALLEST_MAPPING:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
            mapping.madvise(mmap.MADV_HUGEPAGE)
        raw = np.frombuffer(mapping, np.uint8)
    else:
        raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -address(raw) % _ALIGNMENT
    return _Block(raw[start : start + size].data, address(raw) + start)
