"""The cells as plain autograd loops. They run on any device, and every other path must equal them.

Matrices may be bfloat16, which makes the products bfloat16. All else keeps the type of `x`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, sigmoid, tanh

Tensors = Sequence[Tensor]
Result = tuple[Tensor, tuple[Tensor, ...]]


def _dot(values: Tensor, matrix: Tensor) -> Tensor:
    return (values.to(matrix.dtype) @ matrix).to(values.dtype)


def rnn(x: Tensor, state: Tensors, weights: Tensors, zoneout: Tensors) -> Result:
    (h,), (weight, bias) = state, weights
    w_x, w_h = weight.split([x.shape[-1], h.shape[-1]])
    outputs = []
    for from_x, z in zip(_dot(x, w_x) + bias, zoneout[0], strict=True):
        h = (1 - z) * h + z * tanh(from_x + _dot(h, w_h))
        outputs.append(h)
    return torch.stack(outputs), (h,)


def lstm(x: Tensor, state: Tensors, weights: Tensors, zoneout: Tensors) -> Result:
    (h, c), (w_ih, w_hh, b_ih, b_hh) = state, weights
    outputs = []
    for from_x, z in zip(_dot(x, w_ih.T) + b_ih + b_hh, zoneout[0], strict=True):
        i, f, g, o = (from_x + _dot(h, w_hh.T)).chunk(4, -1)
        cell = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = (1 - z) * h + z * sigmoid(o) * tanh(cell)
        c = (1 - z) * c + z * cell
        outputs.append(h)
    return torch.stack(outputs), (h, c)


def gru(x: Tensor, state: Tensors, weights: Tensors, zoneout: Tensors) -> Result:
    (h,), (weight, bias) = state, weights
    w_x, w_h = weight.split([x.shape[-1], h.shape[-1]])
    w_hu, w_hr, w_hc = w_h.chunk(3, -1)
    outputs = []
    for from_x, z in zip(_dot(x, w_x) + bias, zoneout[0], strict=True):
        x_u, x_r, x_c = from_x.chunk(3, -1)
        u = sigmoid(x_u + _dot(h, w_hu)) * z
        r = sigmoid(x_r + _dot(h, w_hr))
        c = tanh(x_c + _dot(r * h, w_hc))
        h = (1 - u) * h + u * c
        outputs.append(h)
    return torch.stack(outputs), (h,)


def gridgru(x: Tensor, state: Tensors, weights: Tensors, zoneout: Tensors) -> Result:
    width, hidden = x.shape[-1], state[0].shape[-1]
    (w_time, w_depth), (b_time, b_depth) = (w.split([3 * hidden, 3 * width], -1) for w in weights)
    h, final = gru(x, state, (w_time, b_time), zoneout)
    w_xu, w_xr, w_xc = w_depth[:width].chunk(3, -1)
    h_u, h_r, h_c = (_dot(h, w_depth[width:]) + b_depth).chunk(3, -1)
    u = sigmoid(_dot(x, w_xu) + h_u) * zoneout[1]
    r = sigmoid(_dot(x, w_xr) + h_r)
    c = tanh(_dot(r * x, w_xc) + h_c)
    return (1 - u) * x + u * c, final


CELLS: dict[str, Callable[[Tensor, Tensors, Tensors, Tensors], Result]] = {
    "GRIDGRU": gridgru, "GRU": gru, "LSTM": lstm, "RNN": rnn,
}  # fmt: skip
