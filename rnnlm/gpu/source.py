"""Writes a Triton kernel for a list of operations.

A program owns a tile of rows and units. It does every operation for those units, in each gate, so
only a product's left side comes from other programs.
"""

import functools
import hashlib
import itertools
import linecache
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rnnlm.kernels.formulas import Pointwise

_TEMPLATE = """\
import triton
import triton.language as tl

@triton.jit(do_not_specialize=["first", "steps", "direction", "count"])
def kernel(first, steps, direction, count, {parameters}):
    row = (tl.program_id(0).to(tl.int64) * {tile.rows} + tl.arange(0, {tile.rows}))[:, None]
    unit = (tl.program_id(1) * {tile.units} + tl.arange(0, {tile.units}))[None, :]
    inside = (row < count) & (unit < {units})
    index = steps * 0
    while index < steps:
        step = (first + index * direction).to(tl.int64)
{body}
        index += 1
"""

_PRODUCT = """\
{bases}
for start in range(0, {depth}, {tile.depth}):
    along = start + tl.arange(0, {tile.depth})
    mask = (row < count) & (along[None, :] < {depth})
    left = tl.load({left} + along[None, :], mask, 0.0).to({weight}.dtype.element_ty)
    weights = {weight} + along[:, None] * {columns} + unit
    mask = (along[:, None] < {depth}) & (unit < {units})
{dots}
tl.debug_barrier()
{stores}"""


class Tile(NamedTuple):
    rows: int
    units: int
    depth: int
    warps: int


class Place(NamedTuple):
    """Where an operand is: an offset from an array that the kernel is given, in elements."""

    array: int
    offset: int
    by_row: int
    moves: bool  # with the step, by a stride that the kernel is given too


class Operation(NamedTuple):
    """A formula's places are its inputs, then its outputs.

    With no formula it is a product, whose places are out, base, left and a contiguous weight.
    """

    formula: Pointwise | None
    places: tuple[Place, ...]
    depth: int = 0
    gates: int = 1
    is_ahead: bool = False  # it belongs to the next step


class _Text:
    """A `Value` that is a variable of the kernel."""

    def __init__(self, lines: list[str], expression: str) -> None:
        self._lines, self.name = lines, f"value{len(lines)}"
        lines.append(f"{self.name} = {expression}")

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: "_Text | float") -> "_Text":
        return _Text(self._lines, f"{self} + {other}")

    def __sub__(self, other: "_Text | float") -> "_Text":
        return _Text(self._lines, f"{self} - {other}")

    def __rsub__(self, other: float) -> "_Text":
        return _Text(self._lines, f"{other} - {self}")

    def __mul__(self, other: "_Text | float") -> "_Text":
        return _Text(self._lines, f"{self} * {other}")

    __rmul__ = __mul__

    def tanh(self) -> "_Text":
        return _Text(self._lines, f"1 - 2 / (tl.exp(2 * {self}) + 1)")


@functools.cache
def kernel_of(operations: tuple[Operation, ...], units: int, tile: Tile) -> Any:
    """Its arguments are the first step, the steps, their direction and the number of rows.

    Then come the arrays, each followed by its stride from step to step.
    """
    arrays = 1 + max(place.array for each in operations for place in each.places)
    lines: list[str] = []
    for operation in operations:
        if operation.formula:
            _write_formula(lines, operation.formula, [*_addresses(operation)])
        else:
            lines += _product(operation, units, tile).splitlines()
        lines.append("tl.debug_barrier()")  # the next may read what another warp has just stored
    source = _TEMPLATE.format(
        parameters=", ".join(f"array{n}, by_step{n}" for n in range(arrays)),
        tile=tile, units=units, body=textwrap.indent("\n".join(lines), " " * 8),
    )  # fmt: skip
    # Triton reads a kernel's source through `inspect`, which looks in this cache.
    name = f"<rnnlm kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return scope["kernel"]


def _addresses(operation: Operation) -> Iterator[str]:
    """Of the start of each row."""
    step = "(step + direction)" if operation.is_ahead else "step"
    for array, offset, by_row, moves in operation.places:
        by_step = f" + {step} * by_step{array}" * moves
        yield f"array{array} + {offset}{by_step} + row * {by_row}"


def _write_formula(lines: list[str], formula: Pointwise, addresses: Sequence[str]) -> None:
    loads = (f"tl.load({address} + unit, inside, 0.0)" for address in addresses[: formula.inputs])
    results = formula.function(*[_Text(lines, load) for load in loads])
    # Two warps may hold the same element, and one must not store it before the other has read it.
    lines.append("tl.debug_barrier()")
    for address, result in zip(addresses[formula.inputs :], results, strict=True):
        lines.append(f"tl.store({address} + unit, {result}, inside)")


def _product(operation: Operation, units: int, tile: Tile) -> str:
    out, base, left = itertools.islice(_addresses(operation), 3)

    def each_gate(line: str) -> str:
        return "\n".join(line.format(g=gate, at=gate * units) for gate in range(operation.gates))

    # Three TF32 products keep float32's precision. The setting does not touch bfloat16.
    dot = 'tl.dot(left, tl.load(weights + {at}, mask, 0.0), total{g}, input_precision="tf32x3")'
    return _PRODUCT.format(
        bases=each_gate(f"total{{g}} = tl.load({base} + {{at}} + unit, inside, 0.0)"),
        dots=each_gate(f"    total{{g}} = {dot}"),
        stores=each_gate(f"tl.store({out} + {{at}} + unit, total{{g}}, inside)"),
        left=left, weight=f"array{operation.places[3].array}", depth=operation.depth,
        columns=operation.gates * units, units=units, tile=tile,
    )  # fmt: skip
