"""The time loop: runs a table of operations for every step of a sequence, on every thread.

An operation is a row of 64-bit integers: the fields below, then an address, a step stride and a
row stride (in bytes) for each operand. Its kernel is called as
`kernel(operation, step, first_row, rows, first_column, columns, workspace)`.
"""

import threading

import numba
import numpy as np
from numpy.typing import NDArray

from rnnlm.kernels import buffers, jit
from rnnlm.kernels.machine import NO_DENORMALS, call_address, longs_at, swap_float_mode
from rnnlm.kernels.target import PANEL

KERNEL, COLUMNS, DEPTH, IS_HEAVY, MULTIPLY, IS_BF16, OPERANDS = range(7)
MAX_OPERANDS = 18
FIELDS = OPERANDS + 3 * MAX_OPERANDS
_OPERATION_BYTES = 8 * FIELDS

# Rows that go through the whole sequence together: few enough to stay in the cache.
ROW_BLOCK = 96
WORKSPACE_BYTES = 1 << 20

# Numba's fallback thread pool aborts if two threads enter it at once.
_pool_lock = threading.Lock()


@jit.helper
def operand(operation: int, number: int, step: int, row: int) -> tuple[int, int]:
    """The address of an operand at a step and row, and its row stride."""
    fields = longs_at(operation + 8 * (OPERANDS + 3 * number))
    return fields[0] + step * fields[1] + row * fields[2], fields[2]


def _sweep(
    table: int, count: int, first_step: int, steps: int, direction: int, rows: int,
    row_parts: int, column_parts: int, part: int, workspaces: int,
) -> None:  # fmt: skip
    """One thread's share of the rows, or of the columns."""
    mode = swap_float_mode(NO_DENORMALS)
    workspace = workspaces + part * WORKSPACE_BYTES
    row_part, column_part = part % row_parts, part % column_parts
    row, last_row = rows * row_part // row_parts, rows * (row_part + 1) // row_parts
    blocks = (last_row - row + ROW_BLOCK - 1) // ROW_BLOCK
    for blocks_left in range(blocks, 0, -1):
        block = (last_row - row) // blocks_left
        for index in range(steps):
            step = first_step + index * direction
            for number in range(count):
                operation = table + number * _OPERATION_BYTES
                fields = longs_at(operation)
                column, end = 0, fields[COLUMNS]
                if column_parts > 1:
                    panels = (end + PANEL - 1) // PANEL
                    column = panels * column_part // column_parts * PANEL
                    end = min(end, panels * (column_part + 1) // column_parts * PANEL)
                if end > column:
                    call_address(
                        fields[KERNEL],
                        (operation, step, row, block, column, end - column, workspace),
                    )
        row += block
    swap_float_mode(mode)


def _share(
    sweep: int, table: int, count: int, first_step: int, steps: int, direction: int, rows: int,
    row_parts: int, column_parts: int, workspaces: int,
) -> None:  # fmt: skip
    """Threads that share rows never wait for each other. Sharing columns, they meet every time."""
    span, group = (steps, count) if column_parts == 1 else (1, 1)
    for index in range(0, steps, span):
        step = first_step + index * direction
        for number in range(0, count, group):
            start = table + number * _OPERATION_BYTES
            if column_parts > 1 and not longs_at(start)[IS_HEAVY]:
                call_address(sweep, (start, 1, step, 1, direction, rows, 1, 1, 0, workspaces))
                continue
            for part in numba.prange(row_parts * column_parts):
                call_address(sweep, (
                    start, group, step, span, direction, rows,
                    row_parts, column_parts, np.int64(part), workspaces,
                ))  # fmt: skip


def available_threads() -> int:
    return int(numba.config.NUMBA_NUM_THREADS)


def run(
    table: NDArray[np.int64], steps: int, rows: int, *,
    first: int = 0, reverse: bool = False, row_parts: int = 1, column_parts: int = 1,
) -> None:  # fmt: skip
    """Run the operations in order at each step. Threads share the rows or the columns, not both."""
    parts = row_parts * column_parts
    workspaces = buffers.empty(parts, WORKSPACE_BYTES // 4)
    time = (steps - 1, steps, -1) if reverse else (first, steps, 1)
    job = table.ctypes.data, len(table), *time, rows, row_parts, column_parts
    sweep = jit.native(_sweep)
    if parts == 1:
        sweep.ctypes(*job, 0, workspaces.ctypes.data)
        return
    share = jit.threaded(_share)
    with _pool_lock:
        numba.set_num_threads(min(parts, available_threads()))
        share(sweep.address, *job, workspaces.ctypes.data)
