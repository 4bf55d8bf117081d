"""Arithmetic on SIMD registers. Running Python code on `Vector`s writes its LLVM instructions.

Numba's own vectoriser gives up on loops over many arrays that may overlap, as a cell's do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rnnlm.kernels.target import LANES

FLOAT_BYTES = 4
FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def prefetch(builder: Any, address: Any) -> None:
    """Start to fetch a cache line. Any address is safe."""
    pointer = builder.inttoptr(address, FLOAT.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


def spread(builder: Any, scalar: Any) -> Any:
    """Copy a scalar into every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, INTS([0] * LANES))


@dataclass(frozen=True)
class Vector:
    """A register of floats."""

    builder: Any
    value: Any

    def _lift(self, other: "Vector | float") -> Any:
        return other.value if isinstance(other, Vector) else FLOATS([float(other)] * LANES)

    def _emit(self, operation: str, left: "Vector | float", right: "Vector | float") -> "Vector":
        emit = getattr(self.builder, operation)
        return Vector(self.builder, emit(self._lift(left), self._lift(right), flags=["contract"]))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._emit("fadd", self, other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._emit("fsub", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._emit("fsub", other, self)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._emit("fmul", self, other)

    def __truediv__(self, other: "Vector") -> "Vector":
        return self._emit("fdiv", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def tanh(self) -> "Vector":
        x = self.clamped(-_TANH_LIMIT, _TANH_LIMIT)
        square = x * x
        return x * _polynomial(square, _TANH_ODD) / _polynomial(square, _TANH_EVEN)

    def clamped(self, low: float, high: float) -> "Vector":
        return self.replace_if(">", high, high).replace_if("<", low, low)

    def replace_if(
        self, comparison: str, bound: "Vector | float", replacement: "Vector | float"
    ) -> "Vector":
        """Replace the lanes that are `<` or `>` the bound. NaN is neither, so it survives."""
        chosen = self.builder.fcmp_ordered(comparison, self.value, self._lift(bound))
        return Vector(
            self.builder, self.builder.select(chosen, self._lift(replacement), self.value)
        )


@dataclass(frozen=True)
class Lanes:
    """Loads and stores whole registers or, given a mask, only the lanes inside a row."""

    builder: Any
    mask: Any = None

    @classmethod
    def first(cls, builder: Any, count: Any) -> "Lanes":
        limit = spread(builder, builder.trunc(count, INT32))
        return cls(builder, builder.icmp_signed("<", INTS(list(range(LANES))), limit))

    def _pointer(self, address: Any, column: Any) -> Any:
        start = self.builder.inttoptr(address, FLOAT.as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [column]), FLOATS.as_pointer())

    def load(self, address: Any, column: Any, padding: float = 0.0) -> Vector:
        pointer = self._pointer(address, column)
        if self.mask is None:
            return Vector(self.builder, self.builder.load(pointer, align=FLOAT_BYTES))
        arguments = pointer, INT32(FLOAT_BYTES), self.mask, FLOATS([padding] * LANES)
        name = f"llvm.masked.load.v{LANES}f32.p0"
        return Vector(self.builder, call(self.builder, name, FLOATS, *arguments))

    def store(self, address: Any, column: Any, vector: Vector) -> None:
        pointer = self._pointer(address, column)
        if self.mask is None:
            self.builder.store(vector.value, pointer, align=FLOAT_BYTES)
        else:
            arguments = vector.value, pointer, INT32(FLOAT_BYTES), self.mask
            call(self.builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


def along_row(builder: Any, start: Any, stop: Any, body: Callable[[Lanes, Any], None]) -> None:
    """Emit `body(lanes, column)` for each register of the columns from `start` to `stop`."""
    rest = builder.and_(builder.sub(stop, start), INT64(LANES - 1))
    tail = builder.sub(stop, rest)
    with cgutils.for_range_slice(builder, start, tail, INT64(LANES)) as (column, _):
        body(Lanes(builder), column)
    with builder.if_then(builder.icmp_signed(">", rest, INT64(0))):
        body(Lanes.first(builder, rest), tail)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


# The minimax rational tanh that Eigen and XLA use, highest power first. Its error is under 5e-7.
_TANH_ODD = (
    -2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08,
    1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03,
)  # fmt: skip
_TANH_EVEN = 1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03
_TANH_LIMIT = 7.99881172180175781


def exp_of_negative(x: Vector) -> Vector:
    """e**x for x <= 0, as 2**n * e**r with a small r. It is exactly 0 below about -87.7."""
    builder = x.builder
    x = x.replace_if("<", -88.0, -88.0)
    # Adding 1.5 * 2**23 rounds to an integer, and leaves n + 127 in the low bits.
    rounder = 1.5 * 2**23 + 127
    shifted = x * 1.4426950408889634 + rounder
    n = shifted - rounder
    r = x - n * 0.693359375 + n * 2.12194440e-4  # ln 2 in two parts, to keep precision
    power = builder.shl(builder.bitcast(shifted.value, INTS), INTS([23] * LANES))
    series = _polynomial(r, (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1))
    return series * Vector(builder, builder.bitcast(power, FLOATS))
