"""A cell's forward or backward pass, as a function from one list of arrays to another."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from rnnlm.kernels.cells import CELLS
from rnnlm.kernels.cells.base import Array, Arrays, Forward, Input, Plan
from rnnlm.kernels.inputs import Dense, Lookup


class Pass(NamedTuple):
    """Its arguments start with the source (x, or a table and ids), the weights and the zoneout.

    Forward, the state follows. The results are y, the final state, and what `saves` asks for.
    Backward, what was saved follows, then the gradients of y and the final state. The results are
    the gradients of x or the table, of the weights, and of the state.
    """

    kind: str
    counts: tuple[int, int, int, int]  # of arrays in the source, weights, zoneout and state
    saves: bool
    state_only: bool
    is_backward: bool = False

    def __call__(self, new_plan: Callable[..., Plan], arrays: Arrays) -> list[Array]:
        edges = itertools.pairwise([0, *itertools.accumulate(self.counts[:3]), None])
        source, weights, zoneout, rest = (arrays[start:stop] for start, stop in edges)
        plan = new_plan(*source[-1].shape[:2], saves=self.saves, reverse=self.is_backward)
        x: Input = Dense(*source) if len(source) == 1 else Lookup(*source)
        cell, parts = CELLS[self.kind], self.counts[3]
        if not self.is_backward:
            y, histories, saved = cell.forward(plan, x, rest, weights, zoneout, self.state_only)
            plan.run()
            finals = [plan.copied(history[-1]) for history in histories]
            kept = [*histories, *saved] if self.saves else []
            return [finals[0] if self.state_only else y, *finals, *kept]
        forward = Forward(None, rest[:parts], rest[parts : -1 - parts])
        d_y, d_state = rest[-1 - parts], list(map(plan.copied, rest[-parts:]))
        gradients = cell.backward(plan, x, forward, weights, zoneout, d_y, d_state)
        return [gradients.input, *gradients.weights, *gradients.state]
