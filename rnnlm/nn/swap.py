"""Swap-out: what autograd saves waits in host memory until the backward pass."""

import torch
from torch import Tensor

from rnnlm.nn.reference import Tensors


def swapping_out(weights: Tensors) -> torch.autograd.graph.saved_tensors_hooks:
    """`torch.autograd.graph.save_on_cpu` would also copy the weights, once for every time step."""
    staying = {id(_owner(weight)) for weight in weights}

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        if tensor.is_cpu or id(_owner(tensor)) in staying:
            return tensor.detach(), tensor.device
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        return host.copy_(tensor, non_blocking=tensor.is_cuda), tensor.device

    def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
        tensor, device = packed
        return tensor.to(device, non_blocking=True)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
