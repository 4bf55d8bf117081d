"""Turns a formula into a CPU kernel that maps it over its operands."""

import functools
from collections.abc import Callable
from typing import Any

from numba import extending, types
from numba.core import cgutils

from rnnlm.kernels.driver import MAX_OPERANDS, OPERANDS
from rnnlm.kernels.formulas import Pointwise
from rnnlm.kernels.vectors import INT64, Lanes, along_row

Kernel = Callable[[int, int, int, int, int, int, int], None]

# Kernels find their formula by name, since Numba cannot cache one that closes over a function.
_formulas: dict[str, Pointwise] = {}


@functools.cache
def kernel_of(formula: Pointwise) -> Kernel:
    name = formula.name
    _formulas[name] = formula

    def kernel(
        operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
    ) -> None:
        _map(name, (operation, step, row, row + rows, column, column + columns))

    kernel.__name__ = name
    return kernel


@extending.intrinsic(prefer_literal=True)
def _map(_: Any, name: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        _emit_map(builder, _formulas[name.literal_value], cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(name, arguments), generate


def _emit_map(builder: Any, formula: Pointwise, values: list[Any]) -> None:
    operation, step, first_row, last_row, first_column, last_column = values
    inputs = formula.inputs
    fields = builder.inttoptr(operation, INT64.as_pointer())
    # LLVM drops the loads for operands that the formula does not have.
    operands = [
        [builder.load(builder.gep(fields, [INT64(start + field)])) for field in range(3)]
        for start in range(OPERANDS, OPERANDS + 3 * MAX_OPERANDS, 3)
    ]
    with cgutils.for_range_slice(builder, first_row, last_row, INT64(1)) as (row, _):
        addresses = [
            builder.add(address, builder.add(builder.mul(step, by_step), builder.mul(row, by_row)))
            for address, by_step, by_row in operands
        ]

        def body(lanes: Lanes, column: Any) -> None:
            loaded = (lanes.load(address, column) for address in addresses[:inputs])
            results: Any = formula.function(*loaded)
            for address, result in zip(addresses[inputs:], results, strict=False):
                lanes.store(address, column, result)

        along_row(builder, first_column, last_column, body)
