"""Joins the Triton kernels to autograd, and lets cuDNN have the shapes at which it is faster."""

import contextlib
import functools
import os

import torch
from torch import Tensor

from rnnlm import extras
from rnnlm.gpu.plan import Plan
from rnnlm.kernels.passes import Pass
from rnnlm.nn import cudnn, recurrence
from rnnlm.nn.reference import Result, Tensors


def supports(weight: Tensor) -> bool:
    is_interpreted = weight.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    return (weight.is_cuda or is_interpreted) and weight.dtype == torch.float32


def recur(
    kind: str, x: Tensor, state: Tensors, weights: Tensors, zoneout: Tensors, state_only: bool,
    bf16: bool,
) -> Result:  # fmt: skip
    extras.require("triton", "--backend triton")
    new_plan = functools.partial(Plan, device=x.device, bf16=bf16)

    def run(one_pass: Pass, tensors: Tensors) -> list[Tensor]:
        # Triton launches on the current device, wherever the tensors are.
        current = torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()
        with current, torch.autocast(x.device.type, enabled=False):
            return one_pass(new_plan, [tensor.detach().contiguous() for tensor in tensors])

    return recurrence.recur(run, kind, [x], state, weights, zoneout, state_only)


@functools.cache
def is_cudnn_faster(
    shape: torch.Size, hidden: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """For a plain LSTM's two passes, each replayed from a graph as in training."""
    timed = extras.require("triton.testing", "--backend triton").do_bench_cudagraph
    shapes = shape, (4 * hidden, shape[-1]), (4 * hidden, hidden), (4 * hidden,), (4 * hidden,)
    state, z = [torch.zeros(shape[1], hidden, device=device)] * 2, torch.ones(hidden, device=device)
    values = [torch.zeros(each, device=device) for each in shapes]

    def both_passes(on_cudnn: bool) -> None:
        x, *weights = leaves = [each.detach().requires_grad_() for each in values]
        if on_cudnn:
            y, _ = cudnn.lstm(x, state, weights, dtype)
        else:
            y, _ = recur("LSTM", x, state, weights, [z], False, dtype == torch.bfloat16)
        torch.autograd.grad(y.sum(), leaves)

    with torch.cuda.device(device), torch.enable_grad(), cudnn.exact_float32():
        return bool(timed(lambda: both_passes(True)) < timed(lambda: both_passes(False)))
