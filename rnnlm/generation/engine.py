"""What sampling and scoring ask of a model, whatever it runs on."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rnnlm.checkpoint import Layer
from rnnlm.checkpoint.layers import runs_on_kernels
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.plan import Ids

# For each layer that has a state, its parts, each of shape (rows, width).
State = list[list[Floats]]


class Scores(NamedTuple):
    losses: Floats
    hits: Floats  # 1 where the target was the likeliest token
    state: State


class Engine(Protocol):
    """Tokens have shape (steps, rows). The state that is passed in is left unchanged."""

    layers: Sequence[Layer]

    def score(self, inputs: Ids, targets: Ids, state: State) -> Scores:
        """The loss of each target, given the inputs up to its position."""

    def generate(
        self, last: Ids, state: State, sharpness: float, draws: Floats
    ) -> tuple[Ids, State]:
        """A token for each uniform draw. `last` is each row's newest token, not yet in the state.

        `sharpness` is 1 / temperature, and infinity is greedy.
        """


def zero_state(layers: Sequence[Layer], rows: int) -> State:
    return [
        [np.zeros((rows, width), np.float32) for width in layer.state_widths]
        for layer in layers
        if layer.has_state
    ]


def open_engine(
    layers: Sequence[Layer], device: str = "cpu", backend: str = "auto", threads: int | None = None
) -> Engine:
    if device == "cpu" and backend == "auto" and runs_on_kernels(layers):
        from rnnlm.generation.kernel_engine import KernelEngine

        return KernelEngine(layers, threads)
    from rnnlm.generation.torch_engine import TorchEngine

    return TorchEngine.on_device(layers, device, backend, threads)
