"""Choosing each row's next token from its logits."""

import math

import numpy as np

from rnnlm.kernels import jit
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.driver import operand
from rnnlm.kernels.machine import floats_at, ids_at, words_at
from rnnlm.kernels.plan import Plan
from rnnlm.kernels.rows import add_row, exponentiate, row_maximum, sum_from

SHARPNESS, TOP_K, TOP_P, MIN_P, HAS_BARRED = range(5)
FREE = -1

# The odds lie between these. Positive floats are in the same order as their bits.
_SMALLEST, _SMALLEST_BITS, _ONE_BITS = 2.0**-126, 0x00800000, 0x3F800000


class Choices:
    """How each row chooses its tokens in the next run of a plan, and what it chose."""

    def __init__(self, steps: int, rows: int, size: int) -> None:
        self.steps, self.rows = steps, rows
        # The first is the row's newest token, and the run fills in the rest.
        self.tokens = np.zeros((steps + 1, rows), np.int32)
        self.forced = np.full((steps, rows), FREE, np.int32)
        self.draws = np.zeros((steps, rows), np.float32)  # uniform in [0, 1)
        # A sharpness is 1 / temperature, and infinity is greedy. A top-k of 0 is none.
        self.filters = np.zeros((rows, HAS_BARRED + 1), np.float32)
        # Each step adds its boost times `favoured` to the logits, and the first adds `barred`.
        self.boosts = np.zeros((steps, rows), np.float32)
        self.favoured, self.barred = np.zeros((2, rows, size), np.float32)

    def add_to(self, plan: Plan, logits: Floats) -> None:
        """The logits are spoiled."""
        by_step = [array[..., None] for array in (self.forced, self.draws, self.boosts)]
        inputs = [logits, self.filters, self.favoured, self.barred, *by_step]
        plan.apply(_choose, inputs, [self.tokens[1:, :, None]])


@jit.helper
def _highest_floor(odds: int, count: int, lift: float, wanted: float, workspace: int) -> float:
    """The highest floor at which `sum_from` is still `wanted`. Bisection needs no sorting."""
    low, high = _SMALLEST_BITS, _ONE_BITS + 1
    while high - low > 1:
        words_at(workspace)[0] = middle = (low + high) // 2
        if sum_from(floats_at(workspace)[0], lift, odds, count) >= wanted:
            low = middle
        else:
            high = middle
    words_at(workspace)[0] = low
    return float(floats_at(workspace)[0])


@jit.helper
def _draw(address: int, count: int, settings: int, draw: float, workspace: int) -> int:
    values, filters = floats_at(address), floats_at(settings)
    maximum, likeliest = row_maximum(address, count), 0
    for token in range(count):
        if values[token] == maximum:
            likeliest = token
            break
    if filters[SHARPNESS] == math.inf:
        return likeliest

    total, floor = exponentiate(maximum, filters[SHARPNESS], address, count), _SMALLEST
    if filters[TOP_K]:
        floor = _highest_floor(address, count, 1.0, filters[TOP_K], workspace)
    if filters[TOP_P] < 1:
        wanted = filters[TOP_P] * sum_from(floor, 0, address, count)
        floor = max(floor, _highest_floor(address, count, 0.0, wanted, workspace))
    floor = max(floor, filters[MIN_P])
    if floor > _SMALLEST:
        total = sum_from(floor, 0, address, count)

    remaining = draw * total
    for token in range(count):
        if values[token] >= floor:
            remaining -= values[token]
            if remaining < 0:
                return token
    return likeliest  # rounding left a remainder


def _choose(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """The operands are as in `Choices.add_to`."""
    for index in range(row, row + rows):
        token = ids_at(operand(operation, 4, step, index)[0])[0]
        if token == FREE:
            logits = operand(operation, 0, step, index)[0]
            filters = operand(operation, 1, step, index)[0]
            draw = np.float64(floats_at(operand(operation, 5, step, index)[0])[0])
            boost = floats_at(operand(operation, 6, step, index)[0])[0]
            if boost:
                add_row(boost, logits, operand(operation, 2, step, index)[0], columns)
            if step == 0 and floats_at(filters)[HAS_BARRED]:
                add_row(1, logits, operand(operation, 3, step, index)[0], columns)
            token = _draw(logits, columns, filters, draw, workspace)
        ids_at(operand(operation, 7, step, index)[0])[0] = token
