"""What a cell provides, and what it may ask of a plan.

A cell only slices and transposes its arrays. So they can be NumPy's, with the CPU's `Plan`, or
PyTorch's, with the GPU's.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rnnlm.kernels.formulas import Pointwise

Array = Any
Arrays = Sequence[Array]


class Plan(Protocol):
    """Records what to do at one time step, then runs it for the whole sequence.

    An operand of shape (steps, rows, width) moves along with the step. One of shape (rows, width)
    is the same memory at every step, and one of shape (width,) is also the same for all rows.
    """

    def sequence(self, width: int) -> Array:
        """An array that keeps every step."""

    def scratch(self, width: int) -> Array:
        """An array that need only last through one step."""

    def saved(self, width: int) -> Array:
        """An array that the backward pass reads, if there is to be one."""

    def passing(self, width: int) -> Array:
        """An array that need only last until `weight_gradient` has read it."""

    def history(self, initial: Array) -> Array:
        """A state before each step, and after the last."""

    def constant(self, value: float, width: int) -> Array:
        """An operand with one value for every step, row and unit."""

    def zeros(self, *shape: int) -> Array: ...

    def added(self, one: Array, other: Array) -> Array:
        """The sum of two vectors, worked out at once."""

    def copied(self, array: Array) -> Array:
        """As it stands now."""

    def recurrence(self) -> contextlib.AbstractContextManager[None]:
        """Marks the operations that need the previous step's results."""

    def apply(self, formula: Pointwise, inputs: Arrays, outputs: Arrays) -> None:
        """Outputs may be inputs too."""

    def product(self, out: Array, left: Array, weight: Array, base: Array = None) -> None:
        """out = base + left @ weight. The base may be `out` itself, a bias, or None for zero."""

    def weight_gradient(self, out: Array, left: Array, right: Array, sums: Array = None) -> None:
        """out += left.T @ right, and sums += right, over all steps and rows."""

    def run(self) -> None: ...


class Input(Protocol):
    """A layer's input, and the product with the input weights that every cell starts with."""

    def read(self, plan: Any) -> Array: ...

    def project(self, plan: Any, out: Array, weight: Array, bias: Array) -> None:
        """out = input @ weight + bias"""

    def finish_backward(
        self, plan: Any, d_out: Array, weight: Array, d_weight: Array, d_bias: Array,
        d_input: Array = None,
    ) -> Array:  # fmt: skip
        """Run a backward plan to its end through `project`, and return the input's gradient.

        `d_input` is what has reached the input by other paths.
        """


class Forward(NamedTuple):
    """Arrays that running the plan fills."""

    output: Array
    histories: Arrays  # each part of the state: before every step, and after the last
    saved: Arrays


class Gradients(NamedTuple):
    input: Array
    state: Arrays
    weights: Arrays


class Cell(Protocol):
    """`weights` are in checkpoint order. `zoneout` holds z and, for GRIDGRU, zd."""

    def forward(
        self, plan: Plan, x: Input, state: Arrays, weights: Arrays, zoneout: Arrays,
        state_only: bool,
    ) -> Forward:  # fmt: skip
        """Add the forward step to the plan. With `state_only` the output may be left out."""

    def backward(
        self, plan: Plan, x: Input, forward: Forward, weights: Arrays, zoneout: Arrays,
        d_output: Array, d_state: Arrays,
    ) -> Gradients:  # fmt: skip
        """Fill a reversed plan and run it. `d_state` is carried back in place."""


def split(gates: Array, count: int) -> list[Array]:
    """Views of equally wide gates that lie side by side."""
    width = gates.shape[-1] // count
    return [gates[..., index * width : (index + 1) * width] for index in range(count)]
