"""The recurrent layers, and dropout."""

import contextlib
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from rnnlm.checkpoint import Layer
from rnnlm.nn import cpu, cudnn, reference
from rnnlm.nn.reference import Result, Tensors
from rnnlm.nn.stateful import Stateful


def random_mask(shape: tuple[int, ...], rate: float, kept: float, like: Tensor) -> Tensor:
    """0 with probability `rate`, else `kept`."""
    if like.is_cpu:
        return cpu.random_mask(shape, rate, kept).to(like.dtype)
    return like.new_empty(shape).bernoulli_(1 - rate).mul_(kept)


class Recurrent(Stateful):
    """The state is `(h,)`, or an LSTM's `(h, c)`, each of shape (rows, hidden_dim).

    `weight_dropout` drops weights that read `h`, with one mask for a whole call in training.
    `backend` is "auto", the fastest path for the device, or "reference".
    """

    kind: ClassVar[str]

    def __init__(
        self, input_dim: int, hidden_dim: int, zoneout: float = 0.0, zoneout_depth: float = 0.0,
        *, weight_dropout: float = 0.0, swap_out: bool = False, backend: str = "auto",
    ) -> None:  # fmt: skip
        if not (0 <= zoneout < 1 and 0 <= zoneout_depth < 1):
            raise ValueError("a zoneout rate must be at least 0 and below 1")
        super().__init__(Layer(self.kind, input_dim, hidden_dim, zoneout, zoneout_depth), swap_out)
        self.weight_dropout, self.backend = weight_dropout, backend

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.normal_(
                parameter, std=1 / math.sqrt(self.spec.input_dim + self.spec.hidden_dim)
            )

    @property
    def uses_kernels(self) -> bool:
        return self.backend == "auto" and cpu.supports(self.weights[0])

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
        return self._on_torch(x, state, weights, [z.expand(steps, rows, -1) for z in zoneout])

    def _thinned_weights(self) -> list[Tensor]:
        weights, rate = self.weights, self.weight_dropout
        if rate and self.training:
            index = int(self.kind == "LSTM")
            mask = random_mask(tuple(weights[index].shape), rate, 1 / (1 - rate), weights[index])
            if self.kind != "LSTM":
                mask[: self.spec.input_dim] = 1
            weights[index] = weights[index] * mask
        return weights

    def _on_torch(self, x: Tensor, state: Tensors, weights: Tensors, zoneout: Tensors) -> Result:
        device = x.device.type
        x, dtype = x.to(weights[0].dtype), weights[0].dtype
        with contextlib.ExitStack() as stack:
            # Cast the matrices once, where autocast would do it at every step.
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                dtype = torch.get_autocast_dtype(device)
                stack.enter_context(torch.autocast(device, enabled=False))
            weights = [weight.to(dtype) if weight.dim() == 2 else weight for weight in weights]
            stack.enter_context(self._swapping(weights))
            if x.is_cuda and self.backend == "auto" and self.kind == "LSTM" and not self.spec.rate:
                return cudnn.lstm(x, state, weights, dtype)
            return reference.CELLS[self.kind](x, state, weights, zoneout)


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
