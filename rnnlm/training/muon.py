"""Muon's update: the momentum of a matrix, with all its singular values moved to about 1."""

import math

import torch
from torch import Tensor

MOMENTUM = 0.9

# Each quintic a*s + b*s**3 + c*s**5 is the minimax fit to 1 on the range that the one before
# leaves, starting from [0.005, 1].
_QUINTICS = (
    (8.2924, -24.4021, 18.0655),
    (3.8808, -2.8418, 0.5339),
    (3.1605, -2.3279, 0.4772),
    (2.1892, -1.5474, 0.3946),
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


def update(weight: Tensor, gradient: Tensor, momentum: Tensor, rate: float, decay: float) -> None:
    """One step with Nesterov momentum. A matrix's entries move alike whatever its shape."""
    momentum.lerp_(gradient, 1 - MOMENTUM)
    direction = orthogonalise(gradient.lerp(momentum, MOMENTUM))
    stretch = math.sqrt(max(weight.shape) / min(weight.shape))
    weight.mul_(1 - rate * decay).sub_(direction.mul_(rate * stretch))
