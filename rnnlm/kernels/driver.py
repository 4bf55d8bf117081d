"""The time loop: runs a table of operations for every step of a sequence, on every thread.

An operation is a row of 64-bit integers: the fields below, then an address, a step stride and a
row stride (in bytes) for each operand. Its kernel is called as
`kernel(operation, step, first_row, rows, first_column, columns, workspace)`.
"""

import ctypes
import functools
import os
import threading
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from rnnlm.kernels import buffers, jit, machine
from rnnlm.kernels.machine import NO_DENORMALS, call_address, longs_at
from rnnlm.kernels.target import PANEL

Table = NDArray[np.int64]

KERNEL, COLUMNS, DEPTH, IS_HEAVY, MULTIPLY, IS_BF16, OPERANDS = range(7)
MAX_OPERANDS = 18
FIELDS = OPERANDS + 3 * MAX_OPERANDS
OPERATION_BYTES = 8 * FIELDS

# Rows that go through the whole sequence together: few enough to stay in the cache.
ROW_BLOCK = 96
WORKSPACE_BYTES = 1 << 20
# Between products whose columns are shared, each thread takes at least so many rows.
_LIGHT_ROWS = 4

# Each part of the work has two counters, far enough apart that cores fetch them separately.
_CLAIMED, _DONE, _COUNTER_BYTES = 0, 128, 256
_SPINS_BEFORE_STEALING, _SPINS_BEFORE_YIELDING = 100, 2000

# Numba's fallback thread pool aborts if two threads enter it at once.
_pool_lock = threading.Lock()


class Job(NamedTuple):
    """Operations to run in order at each step. Threads share the rows or the columns, not both."""

    operations: int
    first_step: int
    steps: int
    direction: int
    rows: int
    row_parts: int
    column_parts: int
    table: int  # its address


_JOB_BYTES = 8 * len(Job._fields)


@jit.helper
def operand(operation: int, number: int, step: int, row: int) -> tuple[int, int]:
    """The address of an operand at a step and row, and its row stride."""
    fields = longs_at(operation + 8 * (OPERANDS + 3 * number))
    return fields[0] + step * fields[1] + row * fields[2], fields[2]


@jit.helper
def _sweep(job: Job, part: int, workspace: int) -> None:
    """One part of the rows, or of the columns."""
    row_part, column_part = (part, 0) if job.row_parts > 1 else (0, part)
    row = job.rows * row_part // job.row_parts
    last_row = job.rows * (row_part + 1) // job.row_parts
    for blocks_left in range((last_row - row + ROW_BLOCK - 1) // ROW_BLOCK, 0, -1):
        block = (last_row - row) // blocks_left
        for index in range(job.steps):
            step = job.first_step + index * job.direction
            for number in range(job.operations):
                operation = job.table + number * OPERATION_BYTES
                fields = longs_at(operation)
                column, end = 0, fields[COLUMNS]
                if job.column_parts > 1:
                    panels = (end + PANEL - 1) // PANEL
                    column = panels * column_part // job.column_parts * PANEL
                    end = min(end, panels * (column_part + 1) // job.column_parts * PANEL)
                if end > column:
                    arguments = operation, step, row, block, column, end - column, workspace
                    call_address(fields[KERNEL], arguments)
        row += block


@jit.helper
def _share(job: Job, ticket: int, thread: int, counters: int, workspace: int, rest: int) -> None:
    """Return when all parts are done. Tickets rise, so counters never need a reset.

    A thread does its own part, and any whose thread is late. So none depends on another's running.
    """
    parts = job.row_parts * job.column_parts
    for turn in range(parts):
        part, spins = (thread + turn) % parts, 0
        counter = counters + part * _COUNTER_BYTES
        while machine.acquire(counter + _DONE) < ticket:
            may_take = part == thread or spins == _SPINS_BEFORE_STEALING
            if may_take and machine.raise_to(counter + _CLAIMED, ticket) < ticket:
                _sweep(job, part, workspace)
                machine.release(counter + _DONE, ticket)
            elif rest and spins > _SPINS_BEFORE_YIELDING:
                call_address(rest, (part,))
            else:
                machine.pause()
            spins += 1


def _work(jobs: int, count: int, thread: int, counters: int, workspaces: int, rest: int) -> None:
    """Threads that share rows meet after a job. Sharing columns, they meet after each operation."""
    mode, ticket = machine.swap_float_mode(NO_DENORMALS), 0
    workspace = workspaces + thread * WORKSPACE_BYTES
    for number in range(count):
        at = longs_at(jobs + number * _JOB_BYTES)
        job = Job(at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7])
        steps, operations = (job.steps, job.operations) if job.column_parts == 1 else (1, 1)
        for index in range(0, job.steps, steps):
            step = job.first_step + index * job.direction
            for first in range(0, job.operations, operations):
                table = job.table + first * OPERATION_BYTES
                row_parts, column_parts = job.row_parts, job.column_parts
                if column_parts > 1 and not longs_at(table)[IS_HEAVY]:
                    row_parts, column_parts = max(min(column_parts, job.rows // _LIGHT_ROWS), 1), 1
                piece = Job(
                    operations, step, steps, job.direction, job.rows, row_parts, column_parts, table
                )
                ticket += 1
                _share(piece, ticket, thread, counters, workspace, rest)
    machine.swap_float_mode(mode)


def _work_together(
    work: int, jobs: int, count: int, threads: int, counters: int, workspaces: int, rest: int
) -> None:
    for thread in numba.prange(threads):
        call_address(work, (jobs, count, np.int64(thread), counters, workspaces, rest))


def available_threads() -> int:
    return int(numba.config.NUMBA_NUM_THREADS)


def run(jobs: int, count: int, parts: int) -> None:
    """Run the `Job`s at this address in order. None has more than `parts` parts."""
    threads = min(parts, available_threads())
    counter_bytes = parts * _COUNTER_BYTES
    counters = buffers.scratch("threads", counter_bytes + threads * WORKSPACE_BYTES)
    ctypes.memset(counters, 0, counter_bytes)
    work, shared = jit.native(_work), (counters, counters + counter_bytes, _give_way())
    if threads == 1:
        work.ctypes(jobs, count, 0, *shared)
        return
    together = jit.threaded(_work_together)
    with _pool_lock:
        numba.set_num_threads(threads)
        together(work.address, jobs, count, threads, *shared)


@functools.cache
def _give_way() -> int:
    """The address of the system's call that lets another thread have this core, or 0."""
    if not hasattr(os, "sched_yield"):
        return 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
