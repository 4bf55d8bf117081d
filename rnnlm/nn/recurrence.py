"""Joins a cell's two passes to autograd, whichever device runs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnnlm.kernels.passes import Pass
from rnnlm.nn.reference import Result, Tensors

Backend = Callable[[Pass, Tensors], list[Tensor]]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, one_pass: Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, parts = backend(one_pass, tensors), one_pass.counts[3]
        ctx.backend, ctx.one_pass = backend, one_pass._replace(is_backward=True)
        # y may share memory with a history. An empty view lets autograd notice a change to it.
        ctx.save_for_backward(results[0].detach()[:0], *tensors[:-parts], *results[1 + parts :])
        return tuple(results[: 1 + parts])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        sources, weights, zoneouts, _ = ctx.one_pass.counts
        # Some operators send back zeros that have no memory behind them.
        real = [d.new_zeros(d.shape) if d._is_zerotensor() else d for d in d_results]
        d_x, *rest = ctx.backend(ctx.one_pass, [*ctx.saved_tensors[1:], *real])
        skipped = [None] * (sources - 1), [None] * zoneouts
        return None, None, d_x, *skipped[0], *rest[:weights], *skipped[1], *rest[weights:]


def recur(
    backend: Backend, kind: str, source: Tensors, state: Tensors, weights: Tensors,
    zoneout: Tensors, state_only: bool,
) -> Result:  # fmt: skip
    tensors = [source[0].float(), *source[1:], *weights, *zoneout, *(p.float() for p in state)]
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    counts = len(source), len(weights), len(zoneout), len(state)
    one_pass = Pass(kind, counts, saves, state_only and not saves)
    if saves:
        y, *final = _Recurrence.apply(backend, one_pass, *tensors)  # type: ignore[no-untyped-call]
    else:
        y, *final = backend(one_pass, tensors)
    return y, tuple(final)
