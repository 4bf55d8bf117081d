"""A second device for machines that have none.

Its tensors say that they are on `meta` but hold real numbers. As on a GPU, mixing them with CPU
tensors is an error, and NumPy cannot see them.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("used outside SecondDevice")

    def numpy(self, force=False):
        assert force, "NumPy cannot see this device"
        return self.detach().cpu().numpy()


class SecondDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.values_swapped_out = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
        if operation is torch.ops.aten.copy_.default:
            self.values_swapped_out += args[0].numel() * (is_remote and args[0].is_cpu)
        elif is_remote and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            raise RuntimeError(f"{operation} got tensors on two devices")
        if kwargs.get("device") is not None:
            is_remote, kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        if operation._schema.is_mutable and result is not None:
            return args[0]
        return tree_map_only(torch.Tensor, Remote, result) if is_remote else result
