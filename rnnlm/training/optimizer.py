"""Checks and clips the gradients, then steps with AdamW or Muon."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adamw import adamw

from rnnlm.nn.layers import Recurrent
from rnnlm.nn.model import LanguageModel
from rnnlm.training import muon
from rnnlm.training.options import TrainOptions


class Optimizer:
    """AdamW is PyTorch's fused function. Its class would import the compiler, a second's wait."""

    def __init__(self, model: LanguageModel, options: TrainOptions) -> None:
        self.parameters, self._options = list(model.parameters()), options
        inner = {id(p): layer for layer in list(model.layers)[1:-1] for p in layer.parameters()}
        # For each parameter: Muon's momentum, or AdamW's mean, mean square and count.
        self.state: list[list[Tensor]] = []
        self._muon: dict[int, list[int]] = {}
        self._adamw: dict[tuple[torch.device, bool], list[int]] = {}
        for index, p in enumerate(self.parameters):
            if options.optimizer == "muon" and p.dim() == 2 and id(p) in inner:
                self._muon[index] = _row_blocks(inner[id(p)], p)
                self.state.append([torch.zeros_like(p)])
            else:
                self._adamw.setdefault((p.device, p.dim() == 2), []).append(index)
                self.state.append([torch.zeros_like(p), torch.zeros_like(p), p.new_zeros(())])

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, factor: float) -> bool:
        """Step at `factor` times the rates. If a gradient is not finite, return False instead."""
        options = self._options
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        # Before clamping, which would turn an infinity into a plausible number.
        norm = torch.stack(
            [gradient.norm().to(gradients[0].device) for gradient in gradients]
        ).norm()
        if not norm.isfinite():
            return False
        scale = options.clip_norm / max(norm.item(), options.clip_norm) if options.clip_norm else 1
        for gradient in gradients:
            if scale < 1:
                gradient.mul_(scale)
            if options.grad_clip:
                gradient.clamp_(-options.grad_clip, options.grad_clip)

        for index, blocks in self._muon.items():
            tensors = self.parameters[index], gradients[index], self.state[index][0]
            for weight, gradient, momentum in zip(*(t.split(blocks) for t in tensors), strict=True):
                muon.update(
                    weight, gradient, momentum, options.muon_rate * factor, options.weight_decay
                )
        for (device, is_matrix), members in self._adamw.items():
            means, squares, counts = map(list, zip(*(self.state[i] for i in members), strict=True))
            adamw(
                [self.parameters[i] for i in members], [gradients[i] for i in members],
                means, squares, [], counts,
                fused=device.type in ("cpu", "cuda"), foreach=False, amsgrad=False, maximize=False,
                lr=options.learning_rate * factor, beta1=0.9, beta2=0.999, eps=1e-8,
                weight_decay=options.weight_decay * is_matrix,
            )  # fmt: skip
        return True

    def export(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.numpy(force=True) for name, tensor in self._named_state().items()}

    def restore(self, arrays: dict[str, NDArray[Any]]) -> None:
        for name, tensor in self._named_state().items():
            tensor.copy_(torch.from_numpy(arrays[name]))

    def _named_state(self) -> dict[str, Tensor]:
        return {
            f"optimizer.{index}.{kind}": tensor
            for index, tensors in enumerate(self.state)
            for kind, tensor in zip(("mean", "square", "count"), tensors, strict=False)
        }


def _row_blocks(layer: torch.nn.Module, matrix: Tensor) -> list[int]:
    """Where a cell stacks its input and recurrent weights, Muon treats them apart."""
    if isinstance(layer, Recurrent) and layer.kind != "LSTM":
        return [layer.spec.input_dim, layer.spec.hidden_dim]
    return [len(matrix)]
