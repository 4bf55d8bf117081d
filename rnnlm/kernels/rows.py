"""Vector loops along one row of floats, for kernels to call."""

import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from rnnlm.kernels.machine import instructions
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
def copy_row(builder: Any, target: Any, source: Any, count: Any) -> None:
    def body(lanes: Lanes, column: Any) -> None:
        lanes.store(target, column, lanes.load(source, column))

    along_row(builder, INT64(0), count, body)


@instructions(types.void, types.float32)
def add_row(builder: Any, scale: Any, target: Any, source: Any, count: Any) -> None:
    """target += scale * source"""
    factor = Vector(builder, spread(builder, scale))

    def body(lanes: Lanes, column: Any) -> None:
        total = lanes.load(target, column) + factor * lanes.load(source, column)
        lanes.store(target, column, total)

    along_row(builder, INT64(0), count, body)


_Fold = Callable[[Vector, Lanes, Any], Vector]


def _fold_row(builder: Any, count: Any, initial: float, fold: _Fold) -> Any:
    slot = cgutils.alloca_once_value(builder, FLOATS([initial] * LANES))

    def body(lanes: Lanes, column: Any) -> None:
        builder.store(fold(Vector(builder, builder.load(slot)), lanes, column).value, slot)

    along_row(builder, INT64(0), count, body)
    return builder.load(slot)


def _sum_row(builder: Any, count: Any, fold: _Fold) -> Any:
    totals = _fold_row(builder, count, 0.0, fold)
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", FLOAT, FLOAT(0), totals)


@instructions(types.float32)
def row_maximum(builder: Any, address: Any, count: Any) -> Any:
    def fold(best: Vector, lanes: Lanes, column: Any) -> Vector:
        values = lanes.load(address, column, -math.inf)
        return best.replace_if("<", values, values)

    maxima = _fold_row(builder, count, -math.inf, fold)
    return call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", FLOAT, maxima)


@instructions(types.float32, types.float32, types.float32)
def exponentiate(builder: Any, maximum: Any, scale: Any, address: Any, count: Any) -> Any:
    """Replace each x by e**((x - maximum) * scale), and return their sum."""
    shift, factor = (Vector(builder, spread(builder, value)) for value in (maximum, scale))

    def fold(total: Vector, lanes: Lanes, column: Any) -> Vector:
        power = exp_of_negative((lanes.load(address, column, -math.inf) - shift) * factor)
        lanes.store(address, column, power)
        return total + power

    return _sum_row(builder, count, fold)


@instructions(types.float32, types.float32, types.float32)
def sum_from(builder: Any, floor: Any, lift: Any, address: Any, count: Any) -> Any:
    """The sum of max(x, lift) over the x of at least `floor`, which must be above 0."""
    bound, least = (Vector(builder, spread(builder, value)) for value in (floor, lift))

    def fold(total: Vector, lanes: Lanes, column: Any) -> Vector:
        kept = lanes.load(address, column).replace_if("<", bound, 0)
        return total + kept.replace_if(">", 0, kept.replace_if("<", least, least))

    return _sum_row(builder, count, fold)
