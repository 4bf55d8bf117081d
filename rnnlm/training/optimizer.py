"""AdamW with clamped gradients, and the schedule of its rate."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adamw import adamw

from rnnlm.training.options import TrainOptions


def learning_rate(options: TrainOptions, epoch: int, updates: int) -> float:
    warmed = min(updates / options.warmup_iters, 1) if options.warmup_iters else 1
    decay = options.lrdecay_factor ** (epoch // options.lrdecay_every)
    return options.learning_rate * decay * (0.1 + 0.9 * warmed)


class AdamW:
    """PyTorch's fused update. Its `Optimizer` class would import the compiler, a second's wait."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float, clip: float) -> None:
        self.parameters = list(parameters)
        self._weight_decay, self._clip = weight_decay, clip
        self.state = {
            "mean": [torch.zeros_like(p) for p in self.parameters],
            "square": [torch.zeros_like(p) for p in self.parameters],
            "count": [p.new_zeros(()) for p in self.parameters],
        }

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, rate: float) -> bool:
        """Update the weights. If a gradient is not finite, change nothing and return False."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        # Before clamping, which would turn an infinity into a plausible number.
        totals = [gradient.sum().to(gradients[0].device) for gradient in gradients]
        if not torch.stack(totals).isfinite().all():
            return False
        if self._clip:
            for gradient in gradients:
                gradient.clamp_(-self._clip, self._clip)

        groups: dict[tuple[torch.device, bool], list[int]] = {}
        for index, parameter in enumerate(self.parameters):
            groups.setdefault((parameter.device, parameter.dim() > 1), []).append(index)
        for (device, is_matrix), members in groups.items():
            weights, grads, means, squares, counts = (
                [tensors[index] for index in members]
                for tensors in (self.parameters, gradients, *self.state.values())
            )
            adamw(
                weights, grads, means, squares, [], counts,
                fused=device.type in ("cpu", "cuda"), foreach=False, amsgrad=False, maximize=False,
                lr=rate, beta1=0.9, beta2=0.999, eps=1e-8,
                weight_decay=self._weight_decay * is_matrix,
            )  # fmt: skip
        return True

    def export(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.numpy(force=True) for name, tensor in self._named_state().items()}

    def restore(self, arrays: dict[str, NDArray[Any]]) -> None:
        for name, tensor in self._named_state().items():
            tensor.copy_(torch.from_numpy(arrays[name]))

    def _named_state(self) -> dict[str, Tensor]:
        return {
            f"optimizer.{kind}.{index}": tensor
            for kind, tensors in self.state.items()
            for index, tensor in enumerate(tensors)
        }
