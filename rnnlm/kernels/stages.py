"""Turns operations that run together into the driver's tables and jobs, and shares them out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlm.kernels import buffers, driver
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.driver import Job
from rnnlm.kernels.tape import Run

Operand = NDArray[Any] | int  # a number takes the place of an address

# With fewer rows a thread, products wait for their weights instead of multiplying.
EFFICIENT_ROWS = 8
# It takes more where the weights are too many for the caches.
_ROWS_FROM_MEMORY, _CACHED_WEIGHTS = 24, 1 << 20
# Costs are in multiply-adds. Moving a float from memory costs about this many.
MOVE_COST = 16
# What repays another thread: its share of a whole job, and of the weights read at each step.
_COST_A_THREAD, _WEIGHTS_A_THREAD = 1 << 19, 1 << 15
# Smaller products are quicker done by one thread than handed round.
_HEAVY_WEIGHTS = 1 << 12


class Operation(NamedTuple):
    kernel: int
    columns: int
    depth: int  # 0 if threads cannot share its columns
    multiply: int
    is_bf16: bool
    operands: Sequence[Operand]
    cost: int  # for a row
    is_recurrent: bool

    @property
    def is_heavy(self) -> bool:
        return self.depth > 0 and self.cost >= _HEAVY_WEIGHTS


class Stage:
    """The `passing` arrays hold only the steps of one job, from its first."""

    def __init__(
        self, operations: list[Operation], passing: list[Floats], threads: int, is_stepwise: bool
    ) -> None:
        self._threads, self._is_stepwise = threads, is_stepwise
        self._cost = sum(operation.cost for operation in operations)
        self._weights = sum(operation.cost for operation in operations if operation.is_heavy)
        self._table = np.zeros((len(operations), driver.FIELDS), np.int64)
        self._rewind = np.zeros_like(self._table) if passing else None
        for number, each in enumerate(operations):
            fields = [each.kernel, each.columns, each.depth, each.is_heavy, *each[3:5]]
            for operand in each.operands:
                fields += _describe(operand)
                if self._rewind is not None and _is_in(operand, passing):
                    self._rewind[number, len(fields) - 3] = -fields[-2]
            self._table[number, : len(fields)] = fields

    def over(self, first: int, steps: int, rows: int, reverse: bool) -> Run:
        """Step by step, or else with all those steps as rows of one."""
        offsets = None if self._rewind is None else first * self._rewind
        if not self._is_stepwise:
            steps, rows = 1, steps * rows
        row_parts = min(self._parts(steps * rows * self._cost), rows)
        column_parts = min(self._weights // _WEIGHTS_A_THREAD, self._threads)
        rows_a_thread = EFFICIENT_ROWS if self._weights < _CACHED_WEIGHTS else _ROWS_FROM_MEMORY
        if column_parts > max(rows / rows_a_thread, 1):
            row_parts = 1
        else:
            column_parts = 1
        time = (first + steps - 1, steps, -1) if reverse else (first, steps, 1)
        job = Job(len(self._table), *time, rows, row_parts, column_parts, 0)
        return Run(job, self._table, offsets)

    def once(self) -> Run:
        """For operations on weights alone."""
        job = Job(len(self._table), 0, 1, 1, 1, 1, self._parts(self._cost * MOVE_COST), 0)
        return Run(job, self._table)

    def summing(self, first: int, tokens: int) -> Run:
        """For gradients. Their depth is the tokens from step `first` on."""
        table = self._table.copy()
        table[:, driver.DEPTH], table[:, driver.IS_HEAVY] = tokens, True
        job = Job(len(table), first, 1, 1, 1, 1, self._parts(self._cost * tokens), 0)
        return Run(job, table, None if self._rewind is None else first * self._rewind)

    def _parts(self, cost: int) -> int:
        return min(max(cost // _COST_A_THREAD, 1), self._threads)


def _is_in(operand: Operand, arrays: list[Floats]) -> bool:
    return not isinstance(operand, int) and any(np.may_share_memory(operand, a) for a in arrays)


def _describe(operand: Operand) -> tuple[int, int, int]:
    """An operand's address, step stride and row stride."""
    if isinstance(operand, int):
        return operand, 0, 0
    if operand.itemsize != 4 or (operand.strides[-1] != 4 and operand.shape[-1] > 1):
        raise ValueError("an operand's rows must be contiguous 32-bit values")
    by_step, by_row = (0, 0, *operand.strides[:-1])[-2:]
    if operand.ndim == 3 and operand.shape[1] == 1:
        by_row = by_step  # NumPy gives an axis of one any stride, and steps may be run as rows
    return buffers.address(operand), by_step, by_row
