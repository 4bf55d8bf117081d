"""An LSTM with no zoneout through PyTorch's own operator, which is cuDNN on CUDA."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rnnlm.nn.reference import Result, Tensors


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """PyTorch lets cuDNN round float32 to 10 bits. This must span the backward pass too."""
    settings: Any = getattr(torch.backends.cudnn, "rnn")  # noqa: B009  # it has no type stub
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def lstm(x: Tensor, state: Tensors, weights: Tensors, dtype: torch.dtype) -> Result:
    # cuDNN wants the weights in one block of memory.
    block = torch.cat([weight.to(dtype).flatten() for weight in weights])
    parts = block.split([weight.numel() for weight in weights])
    output, h, c = torch.lstm(
        x.to(dtype),
        [part.to(dtype).unsqueeze(0).contiguous() for part in state],
        [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)],
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),  # cuDNN has no backward pass otherwise
        bidirectional=False,
        batch_first=False,
    )
    return output.to(x.dtype), (h[0].to(x.dtype), c[0].to(x.dtype))
