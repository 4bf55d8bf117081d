"""The GPU's plan: operations on float32 tensors. See `kernels.cells.base.Plan`.

Products outside the recurrence go to cuBLAS, for all steps at once. All else is Triton.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rnnlm.gpu import source
from rnnlm.gpu.source import Operation, Place, Tile
from rnnlm.kernels.formulas import Pointwise

# Up to this width one program holds all units, so the whole time loop is one launch. Past it,
# programs share the units, and the end of a launch is their barrier before each product.
WIDEST_LOOP = 128
ROUNDED = torch.bfloat16
_SHARED_TILE = Tile(rows=16, units=32, depth=32, warps=4)
_POINTWISE_TILE = Tile(rows=8, units=128, depth=0, warps=4)


class _Step(NamedTuple):
    formula: Pointwise | None
    operands: Sequence[Tensor]
    is_ahead: bool = False


class Plan:
    def __init__(
        self, steps: int, rows: int, *, device: torch.device, bf16: bool, saves: bool, reverse: bool
    ) -> None:
        self._steps, self._rows, self._device, self._reverse = steps, rows, device, reverse
        self._matrix_type = ROUNDED if bf16 else torch.float32
        self._work: list[Callable[[], None]] = []
        self._gradients: list[Callable[[], None]] = []
        self._recurrent: list[_Step] | None = None

    def sequence(self, width: int) -> Tensor:
        return self._empty(self._steps, self._rows, width)

    scratch = saved = passing = sequence

    def history(self, initial: Tensor) -> Tensor:
        states = self._empty(self._steps + 1, *initial.shape)
        states[0] = initial
        return states

    def constant(self, value: float, width: int) -> Tensor:
        return self._empty(width).fill_(value)

    def zeros(self, *shape: int) -> Tensor:
        return self._empty(*shape).zero_()

    def added(self, one: Tensor, other: Tensor) -> Tensor:
        return one + other

    def copied(self, array: Tensor) -> Tensor:
        return array.clone()

    @contextlib.contextmanager
    def recurrence(self) -> Iterator[None]:
        self._recurrent = []
        yield
        self._work.append(functools.partial(self._recur, self._recurrent))
        self._recurrent = None

    def apply(
        self, formula: Pointwise, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        operands = [*inputs, *outputs]
        if self._recurrent is not None:
            self._recurrent.append(_Step(formula, operands))
            return
        flat = [_flat(operand) for operand in operands]
        launch = _launcher([_Step(formula, flat)], len(flat[0]), flat[0].shape[-1], _POINTWISE_TILE)
        self._work.append(functools.partial(launch, 0, 1, 1))

    def product(
        self, out: Tensor, left: Tensor, weight: Tensor, base: Tensor | None = None
    ) -> None:
        if self._recurrent is None:
            self._work.append(lambda: self._multiply(_flat(out), _flat(left), weight, base))
            return
        base = self.constant(0, out.shape[-1]) if base is None else base
        matrix = torch.empty(weight.shape, dtype=self._matrix_type, device=self._device)
        self._recurrent.append(_Step(None, [out, base, left, matrix.copy_(weight)]))

    def weight_gradient(
        self, out: Tensor, left: Tensor, right: Tensor, sums: Tensor | None = None
    ) -> None:
        def add() -> None:
            self._multiply(out, _flat(left).T, _flat(right), out)
            if sums is not None:
                sums.add_(_flat(right).sum(0))

        self._gradients.append(add)

    def run(self) -> None:
        # Each closure holds its arrays, and some hold this plan. Dropping them frees the memory.
        work, self._work, self._gradients = self._work + self._gradients, [], []
        while work:
            work.pop(0)()

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._device)

    def _multiply(self, out: Tensor, left: Tensor, right: Tensor, base: Tensor | None) -> None:
        if self._matrix_type != torch.float32:
            product = left.to(self._matrix_type) @ right.to(self._matrix_type)
            out.copy_(product) if base is None else torch.add(_flat(base), product, out=out)
        elif base is None:
            torch.mm(left, right, out=out)
        else:
            (out if base.data_ptr() == out.data_ptr() else out.copy_(_flat(base))).addmm_(
                left, right
            )

    def _recur(self, steps: list[_Step]) -> None:
        units = min(step.operands[0].shape[-1] for step in steps)
        order, direction = range(self._steps), 1
        if self._reverse:
            order, direction = order[::-1], -1
        if units <= WIDEST_LOOP:
            width = max(1 << (units - 1).bit_length(), 16)
            tile = Tile(rows=16, units=width, depth=16, warps=8 if width > 64 else 4)
            _launcher(steps, self._rows, units, tile)(order[0], self._steps, direction)
            return

        def launcher(phase: list[_Step]) -> Callable[[int, int, int], None]:
            return _launcher(phase, self._rows, units, _SHARED_TILE)

        # Formulas before the first product join the last launch of the step before.
        cuts = [index for index, step in enumerate(steps) if not step.formula]
        lead, *phases = (steps[a:b] for a, b in itertools.pairwise([0, *cuts, len(steps)]))
        ahead = [step._replace(is_ahead=True) for step in lead]
        last = list(map(launcher, phases))
        earlier = [*last[:-1], launcher(phases[-1] + ahead)]
        if lead:
            launcher(lead)(order[0], 1, direction)
        for step in order:
            for launch in last if step == order[-1] else earlier:
                launch(step, 1, direction)


def _flat(operand: Tensor) -> Tensor:
    """Steps and rows as one axis."""
    return operand.view(-1, operand.shape[-1]) if operand.dim() == 3 else operand


def _launcher(
    steps: Sequence[_Step], rows: int, units: int, tile: Tile
) -> Callable[[int, int, int], None]:
    """A function of the first step, the number of steps and their direction."""
    arrays: dict[tuple[int, int, int], tuple[int, Tensor]] = {}

    def place(operand: Tensor) -> Place:
        by_step, by_row = (0, 0, *operand.stride()[:-1])[-2:]
        # The gates of one array are one argument, but two steps of it are two.
        which_step = operand.storage_offset() // max(by_step, 1)
        key = operand.untyped_storage().data_ptr(), by_step, which_step
        number, first = arrays.setdefault(key, (len(arrays), operand))
        offset = int(operand.storage_offset() - first.storage_offset())
        return Place(number, offset, by_row, operand.dim() == 3)

    operations = tuple(
        Operation(
            formula, tuple(map(place, operands)), 0 if formula else len(operands[3]),
            operands[0].shape[-1] // units, is_ahead,
        )
        for formula, operands, is_ahead in steps
    )  # fmt: skip
    grid = -(-rows // tile.rows), -(-units // tile.units)
    kernel = source.kernel_of(operations, units, tile)[grid]
    arguments = [
        each for (_, by_step, _), (_, array) in arrays.items() for each in (array, by_step)
    ]
    return lambda *time: kernel(*time, rows, *arguments, num_warps=tile.warps)
