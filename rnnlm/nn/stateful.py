"""What all layers with a state have in common."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from rnnlm.checkpoint import Layer
from rnnlm.nn.reference import Tensors
from rnnlm.nn.swap import hiding_copies, swapping_out


class Stateful(nn.Module):
    """`y, state = layer(x, state)`, with `x` of shape (steps, rows, input_dim).

    A state is a tuple of tensors of shape (rows, width). None stands for zeros.
    """

    def __init__(self, spec: Layer, swap_out: bool = False) -> None:
        super().__init__()
        self.spec, self.swap_out = spec, swap_out
        self._names = list(spec.shapes)
        for name, shape in spec.shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{self.spec.input_dim}, {self.spec.hidden_dim}"

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._names]

    def _checked_state(self, input_shape: Sequence[int], state: Tensors | None) -> Tensors:
        if len(input_shape) != 3 or input_shape[2] != self.spec.input_dim or 0 in input_shape:
            raise ValueError(f"expected (steps, rows, {self.spec.input_dim}), not {input_shape}")
        shapes = [(input_shape[1], width) for width in self.spec.state_widths]
        if state is None:
            return list(map(getattr(self, self._names[0]).new_zeros, shapes))
        if [part.shape for part in state] != shapes:
            raise ValueError(f"expected a tuple of {len(shapes)} states, of shapes {shapes}")
        return state

    @contextlib.contextmanager
    def _swapping(self, weights: Tensors) -> Iterator[None]:
        with hiding_copies(), swapping_out(weights) if self.swap_out else contextlib.nullcontext():
            yield
