"""What a cell provides."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.inputs import Input
from rnnlm.kernels.plan import Plan

Arrays = Sequence[Floats]


class Forward(NamedTuple):
    """Arrays that running the plan fills."""

    output: Floats
    histories: Arrays  # each part of the state: before every step, and after the last
    saved: Arrays


class Gradients(NamedTuple):
    input: Floats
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
        d_output: Floats, d_state: Arrays,
    ) -> Gradients:  # fmt: skip
        """Fill a reversed plan and run it. `d_state` is carried back in place."""


def split(gates: Floats, count: int) -> list[Floats]:
    """Views of equally wide gates that lie side by side."""
    width = gates.shape[-1] // count
    return [gates[..., index * width : (index + 1) * width] for index in range(count)]


def constant(value: float, width: int) -> Floats:
    """An operand with one value for every step, row and unit."""
    return np.full(width, value, np.float32)
