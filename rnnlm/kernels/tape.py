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
_SMALL_BYTES = 1 << 17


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
        words = np.array(jobs, np.int64)
        driver.run(buffers.address(words), len(runs), _most_parts(runs))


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

        slots = np.full((sum(len(run.table) for run in runs), driver.FIELDS), len(arrays))
        slots[:, _ADDRESSES] = slots_of(np.concatenate([run.table[:, _ADDRESSES] for run in runs]))
        tables = np.concatenate([run.moved_table for run in runs]) - starts[slots]
        self._count, self._parts = len(runs), _most_parts(runs)

        # One array holds the jobs and then their tables, and is itself the last slot.
        jobs = np.array([run.job for run in runs], np.int64)
        jobs[:, -1] = jobs.nbytes + (jobs[:, 0].cumsum() - jobs[:, 0]) * driver.OPERATION_BYTES
        self._words = np.concatenate([jobs.ravel(), tables.ravel()])
        in_tables = np.flatnonzero(slots != len(arrays))
        in_jobs = np.arange(1, len(jobs) + 1) * jobs.shape[1] - 1
        self._moving = np.concatenate([in_jobs, jobs.size + in_tables])
        self._slots = np.concatenate([np.full(len(jobs), -1), slots.ravel()[in_tables]])

        # Arrays lie end to end in blocks. Block 0 lasts for one call, and all tapes share it.
        # Small results share block 1. A large one has its own, so that it can be freed by itself.
        addresses = np.array(list(map(buffers.address, results)))
        kept = slots_of(addresses).tolist()
        self._blocks, self._places = np.full(len(starts), -1), np.zeros_like(starts)
        self._sizes = [0, 0]
        for slot in range(len(shapes), len(arrays)):
            block = int(slot in kept)
            if block and sizes[slot] > _SMALL_BYTES:
                block = len(self._sizes)
                self._sizes.append(0)
            self._blocks[slot], self._places[slot] = block, self._sizes[block]
            self._sizes[block] += buffers.aligned(int(sizes[slot]))
        offsets = (addresses - starts[kept] + self._places[kept]).tolist()
        self._results = [
            (int(self._blocks[slot]) - 1, offset, result.shape, result.strides)
            for slot, offset, result in zip(kept, offsets, results, strict=True)
        ]

    def __call__(self, addresses: Sequence[int]) -> list[Floats]:
        """Run it on the arguments at these addresses, which must have the recorded shapes."""
        blocks, taken = zip(*map(buffers.take, self._sizes[1:]), strict=True)
        passing, words = buffers.scratch("tapes", self._sizes[0]), self._words.copy()
        jobs = buffers.address(words)
        starts = np.array([passing, *taken, jobs])[self._blocks] + self._places
        starts[: len(addresses)] = addresses
        words[self._moving] += starts[self._slots]
        driver.run(jobs, self._count, self._parts)
        return [
            np.ndarray(shape, np.float32, blocks[block], offset, strides)
            for block, offset, shape, strides in self._results
        ]


def _most_parts(runs: Sequence[Run]) -> int:
    return max(run.job.row_parts * run.job.column_parts for run in runs)
