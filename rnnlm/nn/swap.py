"""Swap-out: what autograd saves waits in host memory until the backward pass.

On CUDA the copies run on a stream of their own, beside the next layer's arithmetic. A layer's
tensors leave while the next one runs. They come back while that one runs backward, except for the
largest, which would undo most of the saving.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rnnlm.nn.reference import Tensors


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _copy_aside(target: Tensor, source: Tensor, device: torch.device) -> Any:
    """Start a copy after the work so far. Returns the event of its end, if it has not ended."""
    if device.type != "cuda":
        target.copy_(source)
        return None
    stream = _copy_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        target.copy_(source, non_blocking=True)
    return stream.record_event()


class _Swapped:
    def __init__(self, tensor: Tensor, layer: "_Layer") -> None:
        self.layer, self._device = layer, tensor.device
        # The memory is copied as it lies, since some backward kernels rely on its strides.
        self._layout = tensor.shape, tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(*self._layout, strict=True))
        self.host = torch.empty(span, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        # Held while a copy runs, or its memory could be given to another tensor.
        self._held: Tensor | None = tensor.detach().as_strided([span], [1])
        self._copied = _copy_aside(self.host, self._held, self._device)

    def let_go(self) -> Tensor | None:
        if self._copied is not None:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
        held, self._held, self._copied = self._held, None, None
        return held

    def fetch(self) -> None:
        if self._held is None:
            self._held = torch.empty_like(self.host, device=self._device, pin_memory=False)
            self._copied = _copy_aside(self._held, self.host, self._device)

    def take(self) -> Tensor:
        self.fetch()
        memory = self.let_go()
        assert memory is not None
        return memory.as_strided(*self._layout)

    def __del__(self) -> None:
        self.let_go()


class _Layer:
    """One call of one layer. Autograd owns its tensors, and through them the layer."""

    def __init__(self, before: "_Layer | None") -> None:
        self.before, self.has_left = before, False
        self.tensors: weakref.WeakSet[_Swapped] = weakref.WeakSet()


class _Latest(threading.local):
    layer: "weakref.ref[_Layer] | None" = None


_latest = _Latest()


@contextlib.contextmanager
def hiding_copies() -> Iterator[None]:
    """Around long work. After it, the layers that were swapped before it give up their memory."""
    layer = _latest.layer() if _latest.layer else None
    yield
    while layer and not layer.has_left:
        for swapped in layer.tensors:
            swapped.let_go()
        layer.has_left, layer = True, layer.before


@contextlib.contextmanager
def swapping_out(weights: Tensors) -> Iterator[None]:
    """`torch.autograd.graph.save_on_cpu` would also copy the weights, once for every time step."""
    staying = {id(_owner(weight)) for weight in weights}
    layer = _Layer(_latest.layer() if _latest.layer else None)

    def pack(tensor: Tensor) -> Tensor | _Swapped:
        if not tensor.numel():
            return tensor.new_empty(tensor.shape)  # an empty view would hold all its memory
        if tensor.is_cpu or id(_owner(tensor)) in staying:
            return tensor.detach()
        layer.tensors.add(swapped := _Swapped(tensor, layer))
        return swapped

    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
        yield
    if layer.tensors:
        _latest.layer = weakref.ref(layer)


def _unpack(packed: Tensor | _Swapped) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    layer = packed.layer
    if before := layer.before:
        layer.before = None
        for swapped in [*layer.tensors, *sorted(before.tensors, key=_size)[:-1]]:
            swapped.fetch()
    return packed.take()


def _size(swapped: _Swapped) -> int:
    return swapped.host.numel()


def _owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
