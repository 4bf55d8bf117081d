"""Joins the CPU kernels to autograd. Tensors and arrays share their memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rnnlm.corpus.tokens import Ids
from rnnlm.kernels import buffers, noise, output, target
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.cells import CELLS
from rnnlm.kernels.cells.base import Forward
from rnnlm.kernels.inputs import Dense, Input, Lookup
from rnnlm.kernels.plan import Plan
from rnnlm.nn.reference import Result, Tensors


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


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().contiguous().numpy()


def _arrays(tensors: Iterable[Tensor]) -> list[Floats]:
    return list(map(_array, tensors))


def _tensors(arrays: Iterable[Floats]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))


def random_mask(shape: tuple[int, ...], rate: float, kept: float) -> Tensor:
    seed = int(torch.randint(2**62, ()))
    rows = math.prod(shape[:-1])
    mask = noise.mask(rows, shape[-1], rate, kept, seed, torch.get_num_threads())
    return torch.from_numpy(mask).view(shape)


@dataclass(frozen=True)
class _Call:
    kind: str
    ids: Ids | None
    state_parts: int
    zoneout: Tensors
    bf16: bool
    saves: bool
    state_only: bool

    def start(self, x: Tensor, reverse: bool) -> tuple[Plan, Input]:
        steps, rows = x.shape[:2] if self.ids is None else self.ids.shape
        plan = Plan(
            steps, rows, threads=torch.get_num_threads(), bf16=self.bf16,
            saves=self.saves, reverse=reverse,
        )  # fmt: skip
        return plan, Dense(_array(x)) if self.ids is None else Lookup(_array(x), self.ids)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        state, weights = tensors[: call.state_parts], tensors[call.state_parts :]
        plan, source = call.start(x, reverse=False)
        result = CELLS[call.kind].forward(
            plan, source, _arrays(state), _arrays(weights), _arrays(call.zoneout), call.state_only
        )
        plan.run()
        y = torch.from_numpy(result.output)
        if call.saves:
            ctx.call, ctx.weight_count = call, len(weights)
            # y may share memory with a history; saving it lets autograd notice in-place changes.
            ctx.save_for_backward(x, y, *weights, *_tensors([*result.histories, *result.saved]))
        return y, *_tensors(history[-1].copy() for history in result.histories)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor, *d_state: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        x, *saved = ctx.saved_tensors
        y, *arrays = map(_array, saved)
        weights, kept = arrays[: ctx.weight_count], arrays[ctx.weight_count :]
        plan, source = call.start(x, reverse=True)
        gradients = CELLS[call.kind].backward(
            plan,
            source,
            Forward(y, kept[: call.state_parts], kept[call.state_parts :]),
            weights,
            _arrays(call.zoneout),
            _array(d_y),
            [buffers.copy(_array(part)) for part in d_state],
        )
        return None, *_tensors([gradients.input, *gradients.state, *gradients.weights])


def recur(
    kind: str, x: Tensor | Embedded, state: Tensors, weights: Tensors, zoneout: Tensors,
    state_only: bool,
) -> Result:  # fmt: skip
    ids = None
    if isinstance(x, Embedded):
        ids, x = np.ascontiguousarray(x.ids.numpy(), np.int32), x.table
    tensors = [tensor.float() for tensor in (x, *state, *weights)]
    saves = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    call = _Call(kind, ids, len(state), zoneout, _wants_bf16(), saves, state_only and not saves)
    y, *final = _Recurrence.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return y, tuple(final)


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, shares: Tensor
    ) -> tuple[Tensor, Tensor]:
        value, accuracy, *gradients = output.weighted_loss(
            _array(x), _array(weight), _array(bias), targets.int().numpy(), _array(shares),
            torch.get_num_threads(), _wants_bf16(),
        )  # fmt: skip
        ctx.save_for_backward(*_tensors(gradients))
        hits = torch.tensor(accuracy, dtype=torch.float32)
        ctx.mark_non_differentiable(hits)
        return torch.tensor(value, dtype=torch.float32), hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        is_last = d_loss.item() == 1
        return *(saved if is_last else saved * d_loss for saved in ctx.saved_tensors), None, None


def output_loss(
    x: Tensor, layer: torch.nn.Linear, targets: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """Sums of `shares` times the cross-entropy of `layer(x)`, and times its hits."""
    if not 0 <= int(targets.min()) <= int(targets.max()) < layer.out_features:
        raise IndexError("a target is outside the vocabulary")
    arguments = x.float(), layer.weight, layer.bias, targets, shares
    loss, accuracy = _OutputLoss.apply(*arguments)  # type: ignore[no-untyped-call]
    return loss, accuracy
