"""A plan records what to do at one time step, then runs it for the whole sequence.

Operands are NumPy views. One of shape (steps, rows, width) moves along with the step; one of shape
(rows, width) is the same memory at every step; one of shape (width,) is also the same for all rows.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnlm.corpus.tokens import Ids
from rnnlm.kernels import buffers, driver, jit, products, tiles, tokens
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.pointwise import Kernel
from rnnlm.kernels.target import PANEL

_Operand = NDArray[Any] | int

# With fewer rows a thread, products wait for their weights instead of multiplying.
_EFFICIENT_ROWS = 8
# Multiply-adds that repay waking the other threads. Moving a float from memory costs about 16.
_WORTH_SHARING = 1 << 20
_MOVE_COST = 16


@dataclass(frozen=True)
class _Operation:
    fields: list[int]
    cost: int
    is_recurrent: bool


@dataclass(frozen=True)
class _Stage:
    """Operations that run together."""

    table: NDArray[np.int64]
    cost: int
    is_heavy: bool
    is_stepwise: bool

    @classmethod
    def of(cls, operations: list[_Operation], is_stepwise: bool) -> "_Stage":
        table, cost = _table(operations), sum(operation.cost for operation in operations)
        return cls(table, cost, bool(table[:, driver.IS_HEAVY].any()), is_stepwise)


class Plan:
    """Operations on `rows` independent sequences of `steps` steps.

    With enough rows, each thread takes its own through every operation of a step, while they are in
    its cache. With few, operations outside `recurrence()` run first or last, for all steps at once.
    `feedback` forbids that, for when a step's input is the output of the step before.
    """

    def __init__(
        self, steps: int, rows: int, *, threads: int, bf16: bool = False,
        saves: bool = False, reverse: bool = False, feedback: bool = False,
    ) -> None:  # fmt: skip
        self.steps, self.rows, self.threads, self.bf16 = steps, rows, threads, bf16
        self._saves, self._reverse = saves, reverse
        self._is_fused = feedback or rows >= _EFFICIENT_ROWS * threads
        self._multiply = jit.native(tiles.multiplier(bf16)).address
        self._packing: list[_Operation] = []
        self._each_step: list[_Operation] = []
        self._gradients: list[_Operation] = []
        self._stages: list[_Stage] | None = None
        self._is_recurrent = False
        self._operands: list[_Operand] = []  # keeps alive the memory behind the raw addresses

    def sequence(self, width: int) -> Floats:
        """An array that keeps every step."""
        return buffers.empty(self.steps, self.rows, width)

    def scratch(self, width: int) -> Floats:
        """An array that need only last through one step."""
        return buffers.empty(self.rows, width) if self._is_fused else self.sequence(width)

    def saved(self, width: int) -> Floats:
        """An array that the backward pass reads, if there is to be one."""
        return self.sequence(width) if self._saves else self.scratch(width)

    def history(self, initial: Floats) -> Floats:
        """A state before each step, and after the last."""
        states = buffers.empty(self.steps + 1, *initial.shape)
        states[0] = initial
        return states

    @contextlib.contextmanager
    def recurrence(self) -> Iterator[None]:
        """Marks the operations that need the previous step's results."""
        self._is_recurrent = True
        yield
        self._is_recurrent = False

    def apply(self, kernel: Kernel, inputs: Sequence[_Operand], outputs: Sequence[Any]) -> None:
        """Run a kernel that works row by row. Its first input gives the number of columns."""
        columns = np.shape(inputs[0])[-1]
        self._add_step(kernel, [*inputs, *outputs], columns, cost=columns * _MOVE_COST)

    def look_up(self, out: Floats, table: Floats, ids: Ids) -> None:
        """out = table[ids]"""
        self.apply(tokens.look_up, [out, ids[..., None], table], [])

    def product(
        self, out: Floats, left: Floats, weight: Floats, base: Floats | None = None
    ) -> None:
        """out = base + left @ weight. The base may be `out` itself, a bias, or None for zero."""
        depth, columns = weight.shape
        if (left.shape[-1], out.shape[-1]) != weight.shape:
            raise ValueError(f"cannot multiply {left.shape} by {weight.shape} into {out.shape}")
        words = (depth + 1) // 2 if self.bf16 else depth
        panels = buffers.empty(-(-columns // PANEL), words * PANEL)
        is_plain = weight.strides[1] == weight.itemsize
        kernel, source = (
            (products.pack, weight) if is_plain else (products.pack_transposed, weight.T)
        )
        cost = weight.size * _MOVE_COST
        self._packing.append(self._operation(kernel, [panels, source], columns, depth, cost))
        operands = [out, np.zeros(columns, np.float32) if base is None else base, left, panels]
        self._add_step(products.product, operands, columns, depth, weight.size)

    def weight_gradient(
        self, out: Floats, left: Floats, right: Floats, sums: Floats | None = None
    ) -> None:
        """At the end: out += left.T @ right, and sums += right, over all steps and rows."""
        height, columns = out.shape
        operands = [out, _flat(left), _flat(right), 0 if sums is None else sums, height]
        self._add_gradient(products.weight_gradient, operands, columns, out.size)

    def look_up_gradient(self, table: Floats, ids: Ids, gradient: Floats) -> None:
        """At the end: table[ids] += gradient."""
        operands = [table, _flat(ids[..., None]), _flat(gradient)]
        columns = table.shape[1]
        self._add_gradient(tokens.look_up_gradient, operands, columns, columns * _MOVE_COST)

    def run(self, steps: int | None = None, rows: int | None = None, first: int = 0) -> None:
        """Run the plan, or some of its steps. Weights are read on the first run only.

        A plan with `feedback` can also run only its first `rows`, or start at step `first`.
        """
        steps, rows = self.steps if steps is None else steps, rows or self.rows
        self._run_by_columns(self._packing)
        self._packing.clear()
        if self._stages is None:
            stages = itertools.groupby(self._each_step, lambda o: self._is_fused or o.is_recurrent)
            self._stages = [_Stage.of(list(stage), is_stepwise) for is_stepwise, stage in stages]
        for stage in self._stages:
            self._run_stage(
                stage, *((steps, rows) if stage.is_stepwise else (1, steps * rows)), first
            )
        self._run_by_columns(self._gradients)

    def _add_step(
        self, kernel: Kernel, operands: Sequence[_Operand], columns: int, depth: int = 0,
        cost: int = 0,
    ) -> None:  # fmt: skip
        self._each_step.append(self._operation(kernel, operands, columns, depth, cost))

    def _add_gradient(
        self, kernel: Kernel, operands: Sequence[_Operand], columns: int, cost: int
    ) -> None:
        depth = self.steps * self.rows
        self._gradients.append(self._operation(kernel, operands, columns, depth, cost * depth))

    def _operation(
        self, kernel: Kernel, operands: Sequence[_Operand], columns: int, depth: int, cost: int
    ) -> _Operation:
        # Only kernels with a depth can share their columns among threads.
        weight = cost * _MOVE_COST if kernel is products.product else cost
        is_heavy = depth > 0 and weight >= _WORTH_SHARING
        fields = [jit.native(kernel).address, columns, depth, is_heavy, self._multiply, self.bf16]
        for operand in operands:
            fields += _describe(operand)
        fields += [0] * (driver.FIELDS - len(fields))
        self._operands += operands
        return _Operation(fields, cost, self._is_recurrent)

    def _run_stage(self, stage: _Stage, steps: int, rows: int, first: int) -> None:
        row_parts = column_parts = 1
        if rows < _EFFICIENT_ROWS * self.threads and stage.is_heavy:
            column_parts = self.threads
        elif steps * rows * stage.cost >= _WORTH_SHARING:
            row_parts = min(self.threads, rows)
        driver.run(
            stage.table, steps, rows, first=first, reverse=self._reverse,
            row_parts=row_parts, column_parts=column_parts,
        )  # fmt: skip

    def _run_by_columns(self, operations: list[_Operation]) -> None:
        if operations:
            table = _table(operations)
            parts = self.threads if table[:, driver.IS_HEAVY].any() else 1
            driver.run(table, 1, 1, column_parts=parts)


def _table(operations: list[_Operation]) -> NDArray[np.int64]:
    return np.array([operation.fields for operation in operations], np.int64)


def _flat(sequence: NDArray[Any]) -> NDArray[Any]:
    """Steps and rows as one axis. A copy would be made before the values exist, so forbid it."""
    return sequence.reshape(-1, sequence.shape[-1], copy=False)


def _describe(operand: _Operand) -> tuple[int, int, int]:
    """An operand's address, step stride and row stride."""
    if isinstance(operand, int):
        return operand, 0, 0
    if operand.itemsize != 4 or (operand.strides[-1] != 4 and operand.shape[-1] > 1):
        raise ValueError("an operand's rows must be contiguous 32-bit values")
    by_step, by_row = (0, 0, *operand.strides[:-1])[-2:]
    if operand.ndim == 3 and operand.shape[1] == 1:
        by_row = by_step  # NumPy gives an axis of one any stride, and steps may be run as rows
    return operand.ctypes.data, by_step, by_row
