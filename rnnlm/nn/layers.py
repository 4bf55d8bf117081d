"""The recurrent layers, and dropout."""

import contextlib
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from rnnlm.checkpoint import Layer
from rnnlm.nn import cpu, cudnn, gpu, reference
from rnnlm.nn.reference import Result, Tensors
from rnnlm.nn.stateful import Stateful
from rnnlm.options import EngineOptions


def random_mask(shape: tuple[int, ...], rate: float, kept: float, like: Tensor) -> Tensor:
    """0 with probability `rate`, else `kept`."""
    if like.is_cpu:
        return cpu.random_mask(shape, rate, kept).to(like.dtype)
    return like.new_empty(shape).bernoulli_(1 - rate).mul_(kept)


class Recurrent(Stateful):
    """The state is `(h,)`, or an LSTM's `(h, c)`, each of shape (rows, hidden_dim).

    `weight_dropout` drops weights that read `h`, with one mask for a whole call in training.
    `backend` is "auto", the fastest proven path for the device, "triton" or "reference".
    """

    kind: ClassVar[str]

    def __init__(
        self, input_dim: int, hidden_dim: int, zoneout: float = 0.0, zoneout_depth: float = 0.0,
        *, weight_dropout: float = 0.0, swap_out: bool = False, backend: str = "auto",
    ) -> None:  # fmt: skip
        if not (0 <= zoneout < 1 and 0 <= zoneout_depth < 1):
            raise ValueError("a zoneout rate must be at least 0 and below 1")
        EngineOptions(backend)
        super().__init__(Layer(self.kind, input_dim, hidden_dim, zoneout, zoneout_depth), swap_out)
        self.weight_dropout, self.backend = weight_dropout, backend

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.normal_(
                parameter, std=1 / math.sqrt(self.spec.input_dim + self.spec.hidden_dim)
            )

    @property
    def uses_kernels(self) -> bool:
        """Those for the CPU."""
        weight = getattr(self, self._names[0])
        return self.backend != "reference" and cpu.supports(weight) and not self._uses_triton

    @property
    def _uses_triton(self) -> bool:
        return self.backend == "triton" and gpu.supports(self.weights[0])

    def forward(
        self, x: Tensor | cpu.Embedded, state: Tensors | None = None, *, state_only: bool = False
    ) -> Result:
        """With `state_only`, `y` may be left uncomputed and must not be used."""
        weights, spec = self._thinned_weights(), self.spec
        shape = (*x.ids.shape, x.table.shape[-1]) if isinstance(x, cpu.Embedded) else x.shape
        state = self._checked_state(tuple(shape), state)
        steps, rows, _ = shape
        zoneout = [
            random_mask((steps, rows, width), rate, 1, weights[0])
            if rate and self.training
            else weights[0].new_full((width,), 1 - rate)
            for rate, width in spec.zoneout
        ]
        if self.uses_kernels:
            return cpu.recur(spec.kind, x, state, weights, zoneout, state_only)
        assert isinstance(x, Tensor)
        return self._on_device(x, state, weights, zoneout, state_only)

    def _thinned_weights(self) -> list[Tensor]:
        weights, rate = self.weights, self.weight_dropout
        if rate and self.training:
            index = int(self.kind == "LSTM")
            mask = random_mask(tuple(weights[index].shape), rate, 1 / (1 - rate), weights[index])
            if self.kind != "LSTM":
                mask[: self.spec.input_dim] = 1
            weights[index] = weights[index] * mask
        return weights

    def _on_device(
        self, x: Tensor, state: Tensors, weights: Tensors, zoneout: Tensors, state_only: bool
    ) -> Result:
        device = x.device.type
        x, dtype = x.to(weights[0].dtype), weights[0].dtype
        with contextlib.ExitStack() as stack:
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                dtype = torch.get_autocast_dtype(device)
                stack.enter_context(torch.autocast(device, enabled=False))
            on_cudnn = self._prefers_cudnn(x, dtype)
            if self._uses_triton and not on_cudnn:
                stack.enter_context(self._swapping(weights))
                is_rounded = dtype != torch.float32
                return gpu.recur(self.kind, x, state, weights, zoneout, state_only, is_rounded)
            # Cast the matrices once, where autocast would do it at every step.
            weights = [weight.to(dtype) if weight.dim() == 2 else weight for weight in weights]
            stack.enter_context(self._swapping(weights))
            if on_cudnn:
                return cudnn.lstm(x, state, weights, dtype)
            zoneout = [z.expand(*x.shape[:2], -1) for z in zoneout]
            return reference.CELLS[self.kind](x, state, weights, zoneout)

    def _prefers_cudnn(self, x: Tensor, dtype: torch.dtype) -> bool:
        if not x.is_cuda or self.backend == "reference" or self.kind != "LSTM" or self.spec.rate:
            return False
        if not (self._uses_triton and self.training):  # the choice is timed for training only
            return True
        # cuDNN saves all in one block, so none of it could come back early.
        hidden = self.spec.hidden_dim
        return not self.swap_out and gpu.is_cudnn_faster(x.shape, hidden, dtype, x.device)


class GRIDGRU(Recurrent):
    """A GRU along time and another along depth. Its output is as wide as its input."""

    kind = "GRIDGRU"


class GRU(Recurrent):
    """Unlike `torch.nn.GRU`, its reset gate acts before the recurrent product."""

    kind = "GRU"


class LSTM(Recurrent):
    """`torch.nn.LSTM`'s equations and weights."""

    kind = "LSTM"


class RNN(Recurrent):
    """h' = tanh(x Wx + h Wh + b)"""

    kind = "RNN"


RECURRENT: dict[str, type[Recurrent]] = {cls.kind: cls for cls in (GRIDGRU, GRU, LSTM, RNN)}


class Dropout(nn.Module):
    """As `torch.nn.Dropout`, with a quicker mask on the CPU, and a device of its own."""

    anchor: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("anchor", torch.empty(0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        return x * random_mask(tuple(x.shape), self.rate, 1 / (1 - self.rate), x)
