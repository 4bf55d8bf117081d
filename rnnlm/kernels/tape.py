"""Records the plans that a function runs, to run them again on other arrays with no Python.

Building a layer's plans takes longer than running them on a small batch.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlm.kernels import buffers, driver
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.driver import Job, Table

_ADDRESSES = slice(driver.OPERANDS, None, 3)


class Run(NamedTuple):
    """A job, with its operations. `offsets` are added to those, and may lead out of an array."""

    job: Job
    table: Table
    offsets: Table | None = None

    @property
    def moved_table(self) -> Table:
        return self.table if self.offsets is None else self.table + self.offsets


class _Recording(threading.local):
    runs: list[Run] | None = None
    arrays: list[NDArray[Any]]


_recording = _Recording()


def empty(*shape: int) -> Floats:
    """An array for a plan. While recording, it only reserves addresses."""
    if _recording.runs is None:
        return buffers.empty(*shape)
    _recording.arrays.append(np.empty(shape, np.float32))
    return _recording.arrays[-1]


def submit(runs: Sequence[Run]) -> None:
    if _recording.runs is not None:
        _recording.runs += runs
    elif runs:
        tables = [run.moved_table for run in runs]
        jobs = [(*run.job[:-1], buffers.address(t)) for run, t in zip(runs, tables, strict=True)]
        driver.run(np.array(jobs, np.int64), _most_parts(runs))


class Tape:
    """`function` takes contiguous arrays of 32-bit values, and returns views of `empty` arrays.

    All its work must be in plans, and any other array that they read must last for ever.
    """

    def __init__(
        self, function: Callable[..., Sequence[Floats]], shapes: Sequence[Sequence[int]]
    ) -> None:
        runs: list[Run] = []
        arrays: list[NDArray[Any]] = []
        _recording.runs, _recording.arrays = runs, arrays
        try:
            results = function(*[empty(*shape) for shape in shapes])
        finally:
            _recording.runs, _recording.arrays = None, []

        # Each array is a slot: the arguments, then the rest. A last one stands for "not ours".
        starts = np.array([*map(buffers.address, arrays), 0])
        sizes = np.array([*(array.nbytes for array in arrays), 0])

        def slots_of(addresses: NDArray[Any]) -> NDArray[Any]:
            is_inside = (starts <= addresses[..., None]) & (addresses[..., None] < starts + sizes)
            return np.where(is_inside.any(-1), is_inside.argmax(-1), len(arrays))

        self._slots = slots_of(np.concatenate([run.table[:, _ADDRESSES] for run in runs]))
        self._tables = np.concatenate([run.moved_table for run in runs])
        self._tables[:, _ADDRESSES] -= starts[self._slots]
        self._jobs, self._parts = np.array([run.job for run in runs], np.int64), _most_parts(runs)
        counts = self._jobs[:, 0]
        self._jobs[:, -1] = (counts.cumsum() - counts) * driver.OPERATION_BYTES

        places = np.array(list(map(buffers.address, results)))
        self._results = [
            (int(slot), int(place - starts[slot]), result.shape, result.strides)
            for slot, place, result in zip(slots_of(places), places, results, strict=True)
        ]
        self._kept = {slot: int(sizes[slot]) // 4 for slot, *_ in self._results}
        # The others last for one call, so they lie end to end in memory that all tapes share.
        self._is_passing = np.ones(len(starts), bool)
        self._is_passing[[*range(len(shapes)), *self._kept, -1]] = False
        spans = buffers.aligned(sizes) * self._is_passing
        self._places, self._bytes = (spans.cumsum() - spans) * self._is_passing, int(spans.sum())

    def __call__(self, *arguments: NDArray[Any]) -> list[Floats]:
        kept = {slot: buffers.empty(size) for slot, size in self._kept.items()}
        starts = self._places + buffers.scratch("tapes", self._bytes) * self._is_passing
        for slot, array in (*enumerate(arguments), *kept.items()):
            starts[slot] = buffers.address(array)
        tables, jobs = self._tables.copy(), self._jobs.copy()
        tables[:, _ADDRESSES] += starts[self._slots]
        jobs[:, -1] += buffers.address(tables)
        driver.run(jobs, self._parts)
        return [
            np.ndarray(shape, np.float32, kept[slot], offset, strides)
            for slot, offset, shape, strides in self._results
        ]


def _most_parts(runs: Sequence[Run]) -> int:
    return max(run.job.row_parts * run.job.column_parts for run in runs)
