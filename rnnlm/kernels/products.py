"""Kernels for matrix products: packing weights, applying them, and their gradients."""

from typing import Any

from numba import types

from rnnlm.kernels import jit
from rnnlm.kernels.driver import DEPTH, IS_BF16, MULTIPLY, operand
from rnnlm.kernels.machine import call_address, instructions, longs_at, words_at
from rnnlm.kernels.target import LANES, PANEL
from rnnlm.kernels.tiles import LINE_BYTES, PANEL_BYTES
from rnnlm.kernels.vectors import INT64, INTS, Lanes, Vector, prefetch

# Blocks that keep a panel in the first-level cache, and a packed block in the second.
_DEPTH_BLOCK = 512
_GRADIENT_DEPTH = 192
_GRADIENT_ROWS = 128
_GRADIENT_COLUMNS = 384
_TRANSPOSE_BLOCK = 64
_ROWS_AHEAD = 6
# One spare row, or all of a gradient's panels would compete for the same sets of the cache.
_PANEL_STRIDE = (_GRADIENT_DEPTH + 1) * PANEL_BYTES

_FLOAT_ONE = 0x3F800000
_BFLOAT_ONES = 0x3F803F80


@instructions(types.void)
def _copy_panel_row(builder: Any, target: Any, source: Any, columns: Any, later: Any) -> None:
    """Copy up to a panel's width of floats, and pad with zeros. Fetch the row `later`."""
    for offset in range(0, PANEL_BYTES, LINE_BYTES):
        prefetch(builder, builder.add(later, INT64(offset)))
    starts = [INT64(column) for column in range(0, PANEL, LANES)]
    with builder.if_else(builder.icmp_signed(">=", columns, INT64(PANEL))) as (whole, ragged):
        with whole:
            for start in starts:
                Lanes(builder).store(target, start, Lanes(builder).load(source, start))
        with ragged:
            for start in starts:
                inside = Lanes.first(builder, builder.sub(columns, start))
                Lanes(builder).store(target, start, inside.load(source, start))


@instructions(types.void)
def _transpose_square(builder: Any, target: Any, source: Any, stride: Any) -> None:
    """From rows `stride` bytes apart into a panel. Each round interleaves the two halves."""
    starts = (builder.add(source, builder.mul(stride, INT64(row))) for row in range(LANES))
    rows, half = [Lanes(builder).load(start, INT64(0)).value for start in starts], LANES // 2
    orders = [INTS([at + n // 2 + n % 2 * LANES for n in range(LANES)]) for at in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.shuffle_vector(*pair, order) for pair in pairs for order in orders]
    for number, row in enumerate(rows):
        Lanes(builder).store(target, INT64(number * PANEL), Vector(builder, row))


@jit.helper
def _pair(low: int, high: int) -> int:
    """Round the bits of two floats to bfloat16, ties to even, and join them in one word."""
    low = (low + 0x7FFF + ((low >> 16) & 1)) >> 16
    high = (high + 0x7FFF + ((high >> 16) & 1)) >> 16
    return (low & 0xFFFF) | (high << 16)


@jit.helper
def _pack_rows(
    target: int, panel_stride: int, source: int, stride: int, depth: int, columns: int, bf16: int
) -> None:
    """Pack a matrix whose rows are contiguous."""
    for word in range((depth + bf16) >> bf16):
        index = word << bf16
        for panel in range((columns + PANEL - 1) // PANEL):
            row = target + panel * panel_stride + word * PANEL_BYTES
            start = source + index * stride + panel * PANEL_BYTES
            width = columns - panel * PANEL
            _copy_panel_row(row, start, width, start + _ROWS_AHEAD * stride)
            if bf16:
                packed, below = words_at(row), words_at(start + stride)
                paired = min(width, PANEL) if index + 1 < depth else 0
                for column in range(paired):
                    packed[column] = _pair(packed[column], below[column])
                for column in range(paired, PANEL):
                    packed[column] = _pair(packed[column], 0)


@jit.helper
def _round_row(target: int, source: int, count: int) -> None:
    packed, values = words_at(target), words_at(source)
    for word in range(count // 2):
        packed[word] = _pair(values[2 * word], values[2 * word + 1])
    if count % 2:
        packed[count // 2] = _pair(values[count - 1], 0)


def pack(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: the panels, and a matrix of depth by columns."""
    fields = longs_at(operation)
    target, panel_stride = operand(operation, 0, step, column // PANEL)
    source, stride = operand(operation, 1, step, row)
    _pack_rows(
        target, panel_stride, source + 4 * column, stride, fields[DEPTH], columns, fields[IS_BF16]
    )


def pack_transposed(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: the panels, and a matrix of columns by depth."""
    fields = longs_at(operation)
    depth, bf16 = fields[DEPTH], fields[IS_BF16]
    for first in range(column, column + columns, PANEL):
        panel = operand(operation, 0, step, first // PANEL)[0]
        width = min(PANEL, column + columns - first)
        corner, stride = operand(operation, 1, step, first)
        in_squares = depth // LANES * LANES if width == PANEL and not bf16 else 0
        for start in range(0, in_squares, LANES):
            for lane in range(0, PANEL, LANES):
                place = panel + start * PANEL_BYTES + 4 * lane
                _transpose_square(place, corner + lane * stride + 4 * start, stride)
        for start in range(in_squares, depth, _TRANSPOSE_BLOCK):
            count = min(_TRANSPOSE_BLOCK, depth - start)
            target = words_at(panel + (start >> bf16) * PANEL_BYTES)
            for lane in range(PANEL):
                # Lanes past the last column repeat it: their results are never stored.
                source = corner + min(lane, width - 1) * stride + 4 * start
                if bf16:
                    _round_row(workspace, source, count)
                values = words_at(workspace if bf16 else source)
                for word in range((count + bf16) >> bf16):
                    target[word * PANEL + lane] = values[word]


def product(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: out, base, left and the panels of right. out = base + left @ right."""
    fields = longs_at(operation)
    depth, bf16 = fields[DEPTH], fields[IS_BF16]
    out, out_stride = operand(operation, 0, step, row)
    base, base_stride = operand(operation, 1, step, row)
    left, left_stride = operand(operation, 2, step, row)
    right, right_stride = operand(operation, 3, step, column // PANEL)
    for start in range(0, depth, _DEPTH_BLOCK):
        count = min(_DEPTH_BLOCK, depth - start)
        block, block_stride = left + 4 * start, left_stride
        if bf16:
            for index in range(rows):
                _round_row(workspace + index * 2 * _DEPTH_BLOCK, block + index * left_stride, count)
            block, block_stride = workspace, 2 * _DEPTH_BLOCK
        call_address(fields[MULTIPLY], (
            out + 4 * column, out_stride, base + 4 * column, base_stride, block, block_stride, 4,
            right + (start >> bf16) * PANEL_BYTES, right_stride,
            rows, columns, (count + bf16) >> bf16,
        ))  # fmt: skip
        base, base_stride = out, out_stride


@jit.helper
def _add_sums(multiply: int, one: int, total: int, packed: int, width: int, words: int) -> None:
    """The sums of packed columns are their product with a row of ones."""
    call_address(multiply, (total, 0, total, 0, one, 0, 0, packed, _PANEL_STRIDE, 1, width, words))


def weight_gradient(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: out, left, right, the sums of each or 0, then the height and width of out.

    out += left.T @ right, and a side's sums += its columns' sums. Threads share out's longer side.
    """
    fields = longs_at(operation)
    depth, bf16, multiply = fields[DEPTH], fields[IS_BF16], fields[MULTIPLY]
    out, out_stride = operand(operation, 0, step, row)
    left, left_stride = operand(operation, 1, step, row)
    right, right_stride = operand(operation, 2, step, row)
    left_sums, right_sums = operand(operation, 3, step, row)[0], operand(operation, 4, step, row)[0]
    height, breadth = operand(operation, 5, step, row)[0], operand(operation, 6, step, row)[0]
    share = column, column + columns
    (top, bottom), (begin, end) = (
        (share, (0, breadth)) if height > breadth else ((0, height), share)
    )

    packed_left = workspace
    packed_right = packed_left + _GRADIENT_ROWS // PANEL * _PANEL_STRIDE
    one = packed_right + _GRADIENT_COLUMNS // PANEL * _PANEL_STRIDE
    words_at(one)[0] = _BFLOAT_ONES if bf16 else _FLOAT_ONE

    for first in range(begin, end, _GRADIENT_COLUMNS):
        width = min(_GRADIENT_COLUMNS, end - first)
        for start in range(0, depth, _GRADIENT_DEPTH):
            count = min(_GRADIENT_DEPTH, depth - start)
            words = (count + bf16) >> bf16
            source = right + start * right_stride + 4 * first
            _pack_rows(packed_right, _PANEL_STRIDE, source, right_stride, count, width, bf16)
            if right_sums and top == 0:
                _add_sums(multiply, one, right_sums + 4 * first, packed_right, width, words)
            for line in range(top, bottom, _GRADIENT_ROWS):
                tall = min(_GRADIENT_ROWS, bottom - line)
                source = left + start * left_stride + 4 * line
                _pack_rows(packed_left, _PANEL_STRIDE, source, left_stride, count, tall, bf16)
                if left_sums and first == 0:
                    _add_sums(multiply, one, left_sums + 4 * line, packed_left, tall, words)
                for lane in range(0, tall, PANEL):
                    total = out + (line + lane) * out_stride + 4 * first
                    call_address(multiply, (
                        total, out_stride, total, out_stride,
                        packed_left + lane // PANEL * _PANEL_STRIDE, 4, PANEL_BYTES,
                        packed_right, _PANEL_STRIDE, min(PANEL, tall - lane), width, words,
                    ))  # fmt: skip
