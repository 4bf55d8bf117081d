"""Replays a function from a CUDA graph, so that the host launches nothing and waits for nothing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Function = Callable[[list[Tensor]], list[Tensor]]

# Real calls before a capture. They compile the kernels, and let the libraries set themselves up.
WARM_UP_CALLS = 2


class Replayed:
    """`function` must not read a tensor on the host, or depend on any Python value that changes.

    It is captured again when the shapes change. Results last until the next call.
    """

    def __init__(self, function: Function, device: torch.device) -> None:
        self._function, self._device = function, device
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._calls = 0
        self._stream = torch.cuda.Stream(device)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if [each.shape for each in inputs] != [each.shape for each in self._inputs]:
            self._graph, self._outputs, self._calls = None, [], 0
            self._inputs = [each.new_empty(each.shape, device=self._device) for each in inputs]
        for fixed, each in zip(self._inputs, inputs, strict=True):
            # A copy from memory that is not pinned would wait for the GPU.
            is_upload = each.is_cpu and fixed.is_cuda
            fixed.copy_(each.pin_memory() if is_upload else each, non_blocking=True)
        self._calls += 1
        with torch.cuda.device(self._device):
            if self._calls <= WARM_UP_CALLS:
                return self._warm_up()
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._outputs = self._function(self._inputs)
            self._graph.replay()
        return self._outputs

    def _warm_up(self) -> list[Tensor]:
        """On the stream of the capture, since autograd remembers where a gradient was summed."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            outputs = self._function(self._inputs)
        torch.cuda.synchronize()
        return outputs


def download(tensor: Tensor) -> Callable[[], list[float]]:
    """Start a copy to the host. The function that is returned waits for it alone."""
    if not tensor.is_cuda:
        return tensor.to("cpu", copy=True).tolist
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    host.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> list[float]:
        copied.synchronize()
        return host.tolist()

    return read
