"""Kernels at the two ends of a model: rows looked up by token, and the loss."""

import math

from rnnlm.kernels.driver import DEPTH, operand
from rnnlm.kernels.machine import floats_at, ids_at, longs_at
from rnnlm.kernels.rows import add_row, copy_row, exponentiate, row_maximum


def look_up(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: out, tokens, table. out = table[tokens]."""
    for index in range(row, row + rows):
        token = ids_at(operand(operation, 1, step, index)[0])[0]
        target = operand(operation, 0, step, index)[0] + 4 * column
        copy_row(target, operand(operation, 2, step, token)[0] + 4 * column, columns)


def look_up_gradient(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: table, tokens, gradient. Adds each row of the gradient to its token's row."""
    for index in range(longs_at(operation)[DEPTH]):
        token = ids_at(operand(operation, 1, step, index)[0])[0]
        target = operand(operation, 0, step, token)[0] + 4 * column
        add_row(1, target, operand(operation, 2, step, index)[0] + 4 * column, columns)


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
        maximum = row_maximum(address, columns)
        margin = maximum - logits[target]
        total = exponentiate(maximum, 1, address, columns)
        floats_at(operand(operation, 3, step, index)[0])[0] = margin + math.log(total)
        floats_at(operand(operation, 4, step, index)[0])[0] = margin == 0
        scale = weight / total
        for token in range(columns):
            logits[token] *= scale
        logits[target] -= weight
