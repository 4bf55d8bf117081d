"""The innermost matrix product: a tile of the result is summed in registers.

Every element is summed in the order of the depth, whatever tile it falls in. So a row's result
does not depend on the other rows, or on the number of threads.

In bfloat16, each 32-bit word holds two neighbouring depths, and sums stay float32.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from rnnlm.kernels.target import HAS_BF16, LANES, PANEL, TILE_ROWS, TILE_VECTORS
from rnnlm.kernels.vectors import FLOAT, FLOATS, INT64, INTS, Lanes, Vector, call, prefetch, spread

PANEL_BYTES = 4 * PANEL
LINE_BYTES = 64

# One or two rows of one panel are too few sums to hide the latency of a multiply-add.
_PANELS_FOR_ONE_ROW = 8 // TILE_VECTORS
_PANELS_FOR_TWO_ROWS = 4 // TILE_VECTORS


def _multiply_add(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, total)


def _multiply_add_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    if HAS_BF16:
        pairs = (builder.bitcast(side, _Bfloats()) for side in (left, right))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
    # What that instruction does, so that the layout can be checked on any processor.
    words = [builder.bitcast(side, INTS) for side in (left, right)]
    high = [builder.and_(word, INTS([-1 << 16] * LANES)) for word in words]
    low = [builder.shl(word, INTS([16] * LANES)) for word in words]
    for one, other in (high, low):
        total = _multiply_add(
            builder, builder.bitcast(one, FLOATS), builder.bitcast(other, FLOATS), total
        )
    return total


class _Bfloats(ir.Type):
    """A register of bfloat16, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return f"<{2 * LANES} x bfloat>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloats)

    def __hash__(self) -> int:
        return hash(_Bfloats)


def _emit_tile(builder: Any, rows: int, panels: int, bf16: bool, values: list[Any]) -> None:
    out, out_stride, base, base_stride, left, left_stride, left_step = values[:7]
    right, right_stride, ahead, ahead_step, depth, columns = values[7:]
    vectors = panels * TILE_VECTORS
    zero = FLOATS([0.0] * LANES)
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(vectors)] for _ in range(rows)]
    multiply_add = _multiply_add_pairs if bf16 else _multiply_add

    def advance(address: Any, stride: Any, count: Any) -> Any:
        return builder.add(
            address, builder.mul(stride, INT64(count) if isinstance(count, int) else count)
        )

    # The base is added last, which gives it and the result time to reach the cache.
    for address, stride in ((base, base_stride), (out, out_stride)):
        for row, line in itertools.product(range(rows), range(panels * PANEL_BYTES // LINE_BYTES)):
            prefetch(builder, advance(advance(address, stride, row), INT64(LINE_BYTES), line))

    with cgutils.for_range(builder, depth) as loop:
        if rows > 2:
            prefetch(builder, advance(ahead, ahead_step, loop.index))
        right_row = advance(right, INT64(PANEL_BYTES), loop.index)
        weights = [
            Lanes(builder).load(advance(right_row, right_stride, panel), INT64(column))
            for panel in range(panels)
            for column in range(0, PANEL, LANES)
        ]
        for row in range(rows):
            address = advance(advance(left, left_stride, row), left_step, loop.index)
            factor = spread(builder, builder.load(builder.inttoptr(address, FLOAT.as_pointer())))
            for weight, slot in zip(weights, sums[row], strict=True):
                builder.store(multiply_add(builder, factor, weight.value, builder.load(slot)), slot)

    def finish(lanes_at: Callable[[Any], Lanes]) -> None:
        for vector in range(vectors):
            column = INT64(vector * LANES)
            lanes = lanes_at(column)
            for row in range(rows):
                total = Vector(builder, builder.load(sums[row][vector]))
                total += lanes.load(advance(base, base_stride, row), column)
                lanes.store(advance(out, out_stride, row), column, total)

    is_whole = builder.icmp_signed(">=", columns, INT64(vectors * LANES))
    with builder.if_else(is_whole, likely=True) as (whole, ragged):
        with whole:
            finish(lambda _: Lanes(builder))
        with ragged:
            finish(lambda column: Lanes.first(builder, builder.sub(columns, column)))


@extending.intrinsic(prefer_literal=True)
def _tile(_: Any, rows: Any, panels: Any, bf16: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        shape = rows.literal_value, panels.literal_value, bf16.literal_value
        _emit_tile(builder, *shape, cgutils.unpack_tuple(builder, values[3]))
        return context.get_dummy_value()

    return types.void(rows, panels, bf16, arguments), generate


@functools.cache
def multiplier(bf16: bool) -> Callable[..., None]:
    def multiply(
        out: int, out_stride: int, base: int, base_stride: int,
        left: int, left_stride: int, left_step: int, right: int, right_stride: int,
        rows: int, columns: int, depth: int,
    ) -> None:  # fmt: skip
        """out = base + left @ right. `right` is in panels, `right_stride` bytes apart."""
        # Tiles of nearly equal height, since a last tile of one or two rows would be slow.
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        short, taller = rows // tiles, rows % tiles
        wide = _PANELS_FOR_ONE_ROW if rows == 1 else _PANELS_FOR_TWO_ROWS if rows == 2 else 1
        # The tiles of one panel share the work of fetching the next.
        ahead_step = (PANEL_BYTES + tiles - 1) // tiles
        column = 0
        while column < columns:
            panels = wide if columns - column >= wide * PANEL else 1
            row, panel = 0, right + column // PANEL * right_stride
            for number in range(tiles):
                height = short + (number < taller)
                tile = (
                    out + row * out_stride + 4 * column, out_stride,
                    base + row * base_stride + 4 * column, base_stride,
                    left + row * left_stride, left_stride, left_step,
                    panel, right_stride,
                    panel + right_stride + number * depth * ahead_step, ahead_step,
                    depth, columns - column,
                )  # fmt: skip
                if height == 6:
                    _tile(6, 1, bf16, tile)
                elif height == 5:
                    _tile(5, 1, bf16, tile)
                elif height == 4:
                    _tile(4, 1, bf16, tile)
                elif height == 3:
                    _tile(3, 1, bf16, tile)
                elif height == 2 and panels > 1:
                    _tile(2, _PANELS_FOR_TWO_ROWS, bf16, tile)
                elif height == 2:
                    _tile(2, 1, bf16, tile)
                elif panels > 1:
                    _tile(1, _PANELS_FOR_ONE_ROW, bf16, tile)
                else:
                    _tile(1, 1, bf16, tile)
                row += height
            column += panels * PANEL

    multiply.__name__ += "_bf16" * bf16
    return multiply
