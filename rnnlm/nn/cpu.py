"""Joins the CPU kernels to autograd. Tensors and arrays share their memory."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnnlm.kernels import buffers, noise, output, target
from rnnlm.kernels.passes import Pass
from rnnlm.kernels.plan import Plan
from rnnlm.kernels.tape import Tape
from rnnlm.nn import recurrence
from rnnlm.nn.reference import Result, Tensors

_WORDS = torch.float32, torch.int32
_LARGE_TABLE = 1 << 19


class Embedded(NamedTuple):
    """`table[ids]`, left for the next layer's kernels to look up."""

    table: Tensor
    ids: Tensor


def supports(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def has_bf16() -> bool:
    return target.HAS_BF16


def _wants_bf16() -> bool:
    is_asked = (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    )
    return is_asked and has_bf16()


def _run(tape: Tape, tensors: Iterable[Tensor]) -> list[Tensor]:
    held = [tensor.contiguous() for tensor in tensors]
    if not all(tensor.is_cpu and tensor.dtype in _WORDS and tensor.data_ptr() for tensor in held):
        raise TypeError("the layer is float32 on the CPU, so its input and state must be too")
    return list(map(torch.from_numpy, tape([tensor.data_ptr() for tensor in held])))


def check_ids(ids: Tensor, size: int) -> None:
    """Kernels use them as addresses."""
    lowest, highest = map(int, ids.aminmax())
    if lowest < 0 or highest >= size:
        raise IndexError("a token is outside the vocabulary")


def random_mask(shape: tuple[int, ...], rate: float, kept: float) -> Tensor:
    seed = int(torch.randint(2**62, ()))
    rows = math.prod(shape[:-1])
    mask = noise.mask(rows, shape[-1], rate, kept, seed, torch.get_num_threads())
    return torch.from_numpy(mask).view(shape)


class _Kernels:
    """A `recurrence.Backend`. It records each pass once for its shapes, and then replays it."""

    def __init__(self) -> None:
        self._settings = torch.get_num_threads(), _wants_bf16()

    def __call__(self, one_pass: Pass, tensors: Tensors) -> list[Tensor]:
        shapes = tuple(tensor.shape for tensor in tensors)
        return _run(_record(one_pass, shapes, *self._settings), tensors)


@functools.lru_cache(256)
def _record(one_pass: Pass, shapes: tuple[torch.Size, ...], threads: int, bf16: bool) -> Tape:
    new_plan = functools.partial(Plan, threads=threads, bf16=bf16)
    return Tape(lambda *arrays: one_pass(new_plan, arrays), shapes)


def recur(
    kind: str, x: Tensor | Embedded, state: Tensors, weights: Tensors, zoneout: Tensors,
    state_only: bool,
) -> Result:  # fmt: skip
    source = (x.table, x.ids.int()) if isinstance(x, Embedded) else (x,)
    return recurrence.recur(_Kernels(), kind, source, state, weights, zoneout, state_only)


class _Rows(torch.autograd.Function):
    """`table[ids]`. PyTorch's takes fresh memory for the table's gradient at every step."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.shape, ctx.ids = table.shape, ids
        return torch.embedding(table, ids)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:
        d_table = torch.from_numpy(buffers.empty(*ctx.shape)).zero_()
        return d_table.index_add_(0, ctx.ids.flatten(), d_rows.flatten(0, -2)), None


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    if table.numel() < _LARGE_TABLE or not torch.is_grad_enabled():
        return torch.embedding(table, ids)
    rows: Tensor = _Rows.apply(table, ids)  # type: ignore[no-untyped-call]
    return rows


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        tape = output.weighted_loss(*x.shape, len(bias), torch.get_num_threads(), _wants_bf16())
        losses, hits, *gradients = _run(tape, [x, weight, bias, targets.int(), shares])
        ctx.save_for_backward(*gradients)
        accuracy = hits.dot(shares)
        ctx.mark_non_differentiable(accuracy)
        return (losses * shares).sum(), accuracy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        is_last = d_loss.item() == 1
        return *(saved if is_last else saved * d_loss for saved in ctx.saved_tensors), None, None


def output_loss(
    x: Tensor, layer: torch.nn.Linear, targets: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """Sums of `shares` times the cross-entropy of `layer(x)`, and times its hits."""
    check_ids(targets, layer.out_features)
    arguments = x.float(), layer.weight, layer.bias, targets, shares.float()
    loss, accuracy = _OutputLoss.apply(*arguments)  # type: ignore[no-untyped-call]
    return loss, accuracy
