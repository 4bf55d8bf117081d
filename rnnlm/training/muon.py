"""Muon's update: the momentum of a matrix, with all its singular values moved to about 1."""

import math

import torch
from torch import Tensor

MOMENTUM = 0.9

# Each quintic a*s + b*s**3 + c*s**5 is the minimax fit to 1 on the range that the one before
# leaves, starting from [0.015, 1]. A fourth step costs more time than it wins.
_QUINTICS = (
    (7.8937, -22.8304, 16.8162),
    (3.3817, -2.4894, 0.4949),
    (2.3778, -1.7128, 0.4115),
)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz steps on the small Gram matrix, in float32.

    `torch.optim.Muon` works in bfloat16, which is 100 times slower on a CPU that lacks it.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
    scale = gram.norm() + 1e-20
    gram = gram / scale
    whitener: Tensor | None = None
    for number, (a, b, c) in enumerate(_QUINTICS, 1):
        step = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        step.diagonal().add_(a)
        whitener = step if whitener is None else step @ whitener
        if number < len(_QUINTICS):
            gram = step @ gram @ step
    assert whitener is not None
    whitener = whitener / scale.sqrt()
    return matrix.mm(whitener.T) if is_tall else whitener.mm(matrix)


def update(
    weight: Tensor, gradient: Tensor, momentum: Tensor, rate: Tensor, decay: float, gate: Tensor
) -> None:
    """One step with Nesterov momentum, or none if `gate` is 0 and not 1.

    A matrix's entries move alike whatever its shape.
    """
    momentum.lerp_(gradient, (1 - MOMENTUM) * gate)
    direction = orthogonalise(gradient.lerp(momentum, MOMENTUM))
    stretch, rate = math.sqrt(max(weight.shape) / min(weight.shape)), rate * gate
    weight.mul_(1 - rate * decay).addcmul_(direction, rate, value=-stretch)
