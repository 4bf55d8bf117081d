"""Kernels at the two ends of a model: rows looked up by token, and the softmax over tokens."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from rnnlm.kernels import jit
from rnnlm.kernels.driver import DEPTH, operand
from rnnlm.kernels.machine import floats_at, ids_at, instructions, longs_at
from rnnlm.kernels.target import LANES
from rnnlm.kernels.vectors import (
    FLOAT,
    FLOATS,
    INT64,
    Lanes,
    Vector,
    along_row,
    call,
    exp_of_negative,
    spread,
)


@instructions(types.void)
def _copy_row(builder: Any, target: Any, source: Any, count: Any) -> None:
    def body(lanes: Lanes, column: Any) -> None:
        lanes.store(target, column, lanes.load(source, column))

    along_row(builder, INT64(0), count, body)


@instructions(types.void)
def _add_row(builder: Any, target: Any, source: Any, count: Any) -> None:
    def body(lanes: Lanes, column: Any) -> None:
        lanes.store(target, column, lanes.load(target, column) + lanes.load(source, column))

    along_row(builder, INT64(0), count, body)


def _fold_row(
    builder: Any, count: Any, initial: float, fold: Callable[[Vector, Lanes, Any], Vector]
) -> Any:
    slot = cgutils.alloca_once_value(builder, FLOATS([initial] * LANES))

    def body(lanes: Lanes, column: Any) -> None:
        builder.store(fold(Vector(builder, builder.load(slot)), lanes, column).value, slot)

    along_row(builder, INT64(0), count, body)
    return builder.load(slot)


@instructions(types.float32)
def _row_maximum(builder: Any, address: Any, count: Any) -> Any:
    def fold(best: Vector, lanes: Lanes, column: Any) -> Vector:
        values = lanes.load(address, column, -math.inf)
        return best.replace_if("<", values, values)

    maxima = _fold_row(builder, count, -math.inf, fold)
    return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, maxima)


@instructions(types.float32, types.float32, types.float32)
def _exponentiate(builder: Any, maximum: Any, scale: Any, address: Any, count: Any) -> Any:
    """Replace each x by e**((x - maximum) * scale), and return their sum."""
    shift, factor = (Vector(builder, spread(builder, value)) for value in (maximum, scale))

    def fold(total: Vector, lanes: Lanes, column: Any) -> Vector:
        power = exp_of_negative((lanes.load(address, column, -math.inf) - shift) * factor)
        lanes.store(address, column, power)
        return total + power

    totals = _fold_row(builder, count, 0.0, fold)
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(0), totals)


@jit.helper
def _first_equal(address: int, count: int, value: float) -> int:
    values = floats_at(address)
    for index in range(count):
        if values[index] == value:
            return index
    return 0


def look_up(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: out, tokens, table. out = table[tokens]."""
    for index in range(row, row + rows):
        token = ids_at(operand(operation, 1, step, index)[0])[0]
        target = operand(operation, 0, step, index)[0] + 4 * column
        _copy_row(target, operand(operation, 2, step, token)[0] + 4 * column, columns)


def look_up_gradient(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: table, tokens, gradient. Adds each row of the gradient to its token's row."""
    for index in range(longs_at(operation)[DEPTH]):
        token = ids_at(operand(operation, 1, step, index)[0])[0]
        target = operand(operation, 0, step, token)[0] + 4 * column
        _add_row(target, operand(operation, 2, step, index)[0] + 4 * column, columns)


def score(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: logits, targets, weights, losses, hits.

    A hit is 1 if the target has the top logit. The logits become the gradient of weight * loss.
    """
    for index in range(row, row + rows):
        address = operand(operation, 0, step, index)[0]
        logits = floats_at(address)
        target = ids_at(operand(operation, 1, step, index)[0])[0]
        weight = floats_at(operand(operation, 2, step, index)[0])[0]
        maximum = _row_maximum(address, columns)
        margin = maximum - logits[target]
        total = _exponentiate(maximum, 1, address, columns)
        floats_at(operand(operation, 3, step, index)[0])[0] = margin + math.log(total)
        floats_at(operand(operation, 4, step, index)[0])[0] = margin == 0
        scale = weight / total
        for token in range(columns):
            logits[token] *= scale
        logits[target] -= weight


def choose(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: logits (spoiled), 1 / temperature, uniform draws in [0, 1), the chosen tokens."""
    for index in range(row, row + rows):
        address = operand(operation, 0, step, index)[0]
        sharpness = floats_at(operand(operation, 1, step, index)[0])[0]
        maximum = _row_maximum(address, columns)
        token = _first_equal(address, columns, maximum)
        if sharpness < math.inf:
            draw = np.float64(floats_at(operand(operation, 2, step, index)[0])[0])
            remaining = draw * _exponentiate(maximum, sharpness, address, columns)
            odds = floats_at(address)
            # If rounding leaves a remainder, the likeliest token takes it.
            for candidate in range(columns):
                remaining -= odds[candidate]
                if remaining < 0:
                    token = candidate
                    break
        ids_at(operand(operation, 3, step, index)[0])[0] = token
