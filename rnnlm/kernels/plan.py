"""The CPU's plan: operations on NumPy views, and how threads share them. See `cells.base.Plan`."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rnnlm.corpus.tokens import Ids
from rnnlm.kernels import buffers, jit, products, tape, tiles, tokens
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.formulas import Pointwise, Value
from rnnlm.kernels.pointwise import Kernel, kernel_of
from rnnlm.kernels.stages import EFFICIENT_ROWS, MOVE_COST, Operand, Operation, Stage
from rnnlm.kernels.target import PANEL

# The backward pass alternates with the weight gradients, whose operands then stay in the cache.
TOKENS_A_CHUNK = 768


@Pointwise
def _add(one: Value, other: Value) -> tuple[Value, ...]:
    return (one + other,)


class Plan:
    """Operations on `rows` independent sequences of `steps` steps.

    With enough rows, each thread takes its own through every operation of a step, while they are in
    its cache. With few, operations outside `recurrence()` run apart, for many steps at once.
    `feedback` forbids that, for when a step's input is the output of the step before.
    """

    def __init__(
        self, steps: int, rows: int, *, threads: int, bf16: bool = False, saves: bool = False,
        reverse: bool = False, feedback: bool = False, chunk: int = TOKENS_A_CHUNK,
    ) -> None:  # fmt: skip
        self.steps, self.rows, self.threads, self.bf16 = steps, rows, threads, bf16
        self._saves, self._reverse = saves, reverse
        self._chunk = min(max(chunk // rows, 1), steps)
        self._is_fused = feedback or rows >= EFFICIENT_ROWS * threads
        self._packing: list[Operation] = []
        self._each_step: list[Operation] = []
        self._gradients: list[Operation] = []
        self._stages: list[Stage] | None = None
        self._passing: list[Floats] = []
        self._is_recurrent = False

    def sequence(self, width: int) -> Floats:
        return tape.empty(self.steps, self.rows, width)

    def scratch(self, width: int) -> Floats:
        return tape.empty(self.rows, width) if self._is_fused else self.sequence(width)

    def saved(self, width: int) -> Floats:
        return self.sequence(width) if self._saves else self.scratch(width)

    def passing(self, width: int) -> Floats:
        self._passing.append(tape.empty(self._chunk, self.rows, width))
        return self._passing[-1]

    def history(self, initial: Floats) -> Floats:
        states = tape.empty(self.steps + 1, *initial.shape)
        self._add_now(states[0], initial)
        return states

    constant = staticmethod(buffers.constant)

    def zeros(self, *shape: int) -> Floats:
        array = tape.empty(*shape)
        self._add_now(array.reshape(-1, shape[-1]), self.constant(0, shape[-1]))
        return array

    def added(self, one: Floats, other: Floats) -> Floats:
        total = tape.empty(*one.shape)
        self._add_now(total, one, other)
        return total

    def copied(self, array: Floats) -> Floats:
        return self.added(array, self.constant(0, array.shape[-1]))

    @contextlib.contextmanager
    def recurrence(self) -> Iterator[None]:
        self._is_recurrent = True
        yield
        self._is_recurrent = False

    def apply(
        self, formula: Pointwise | Kernel, inputs: Sequence[Operand], outputs: Sequence[Any]
    ) -> None:
        """A kernel that works row by row will do too. The first input gives the columns."""
        kernel = kernel_of(formula) if isinstance(formula, Pointwise) else formula
        columns = np.shape(inputs[0])[-1]
        operands = [*inputs, *outputs]
        self._each_step.append(self._operation(kernel, operands, columns, 0, columns * MOVE_COST))

    def look_up(self, out: Floats, table: Floats, ids: Ids) -> None:
        """out = table[ids]"""
        self.apply(tokens.look_up, [out, ids[..., None], table], [])

    def product(
        self, out: Floats, left: Floats, weight: Floats, base: Floats | None = None
    ) -> None:
        depth, columns = weight.shape
        if (left.shape[-1], out.shape[-1]) != weight.shape:
            raise ValueError(f"cannot multiply {left.shape} by {weight.shape} into {out.shape}")
        words = (depth + 1) // 2 if self.bf16 else depth
        panels = tape.empty(-(-columns // PANEL), words * PANEL)
        kernel, source = (
            (products.pack_transposed, weight.T)
            if _is_transposed(weight)
            else (products.pack, weight)
        )
        self._packing.append(self._operation(kernel, [panels, source], columns, depth, weight.size))
        operands = [out, self.constant(0, columns) if base is None else base, left, panels]
        operation = self._operation(products.product, operands, columns, depth, weight.size)
        self._each_step.append(operation)

    def weight_gradient(
        self, out: Floats, left: Floats, right: Floats, sums: Floats | None = None
    ) -> None:
        both_sums: list[Operand] = [0, 0 if sums is None else sums]
        if _is_transposed(out):
            out, left, right, both_sums = out.T, right, left, both_sums[::-1]
        operands = [out, left, right, *both_sums, *out.shape]
        operation = self._operation(products.weight_gradient, operands, max(out.shape), 1, out.size)
        self._gradients.append(operation)

    def look_up_gradient(self, table: Floats, ids: Ids, gradient: Floats) -> None:
        """table[ids] += gradient, over all steps and rows."""
        operands, columns = [table, ids[..., None], gradient], table.shape[1]
        operation = self._operation(
            tokens.look_up_gradient, operands, columns, 1, columns * MOVE_COST
        )
        self._gradients.append(operation)

    def run(self, steps: int | None = None, rows: int | None = None, first: int = 0) -> None:
        """Run the plan, or some of its steps. Weights are read on the first run only.

        A plan with `feedback` can also run only its first `rows`.
        """
        steps, rows, runs = self.steps if steps is None else steps, rows or self.rows, []
        if self._stages is None:
            stages = itertools.groupby(self._each_step, lambda o: self._is_fused or o.is_recurrent)
            self._stages = [self._stage(list(stage), is_stepwise) for is_stepwise, stage in stages]
            runs += [self._stage(self._packing).once()] if self._packing else []
        gradients = self._stage(self._gradients) if self._gradients else None
        chunk = self._chunk if self._passing else steps
        for start in range(first, first + steps, chunk)[:: -1 if self._reverse else 1]:
            count = min(chunk, first + steps - start)
            runs += [stage.over(start, count, rows, self._reverse) for stage in self._stages]
            runs += [gradients.summing(start, count * rows)] if gradients else []
        tape.submit(runs)

    def _stage(self, operations: list[Operation], is_stepwise: bool = False) -> Stage:
        return Stage(operations, self._passing, self.threads, is_stepwise)

    def _add_now(self, total: Floats, one: Floats, other: Floats | None = None) -> None:
        plan = Plan(1, len(total) if total.ndim > 1 else 1, threads=self.threads)
        plan.apply(
            _add, [one, self.constant(0, one.shape[-1]) if other is None else other], [total]
        )
        plan.run()

    def _operation(
        self, kernel: Kernel, operands: Sequence[Operand], columns: int, depth: int, cost: int
    ) -> Operation:
        multiply = jit.native(tiles.multiplier(self.bf16)).address if depth else 0
        return Operation(
            jit.native(kernel).address, columns, depth, multiply, self.bf16, operands, cost,
            self._is_recurrent,
        )  # fmt: skip


def _is_transposed(matrix: Floats) -> bool:
    return matrix.strides[1] != matrix.itemsize
