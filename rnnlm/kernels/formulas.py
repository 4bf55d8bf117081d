"""Point-wise formulas. Each device runs one on its own kind of `Value`, which writes its code."""

import inspect
from collections.abc import Callable
from typing import Protocol, Self


class Value(Protocol):
    def __add__(self, other: "Self | float") -> Self: ...
    def __sub__(self, other: "Self | float") -> Self: ...
    def __mul__(self, other: "Self | float") -> Self: ...
    def __rsub__(self, other: float) -> Self: ...
    def __rmul__(self, other: float) -> Self: ...
    def tanh(self) -> Self: ...


class Pointwise:
    """Decorates a formula. Its operands are its parameters, then its results."""

    def __init__(self, function: Callable[..., tuple[Value, ...]]) -> None:
        self.function, self.inputs = function, len(inspect.signature(function).parameters)
        self.name = f"{function.__module__.rpartition('.')[2]}_{function.__name__}"


def tanh(x: Value) -> Value:
    return x.tanh()


def sigmoid(x: Value) -> Value:
    return 0.5 * tanh(0.5 * x) + 0.5
