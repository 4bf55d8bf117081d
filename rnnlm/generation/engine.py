"""What sampling and scoring ask of a model, whatever it runs on."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rnnlm.checkpoint import Layer
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.plan import Ids

# For each recurrent layer, its parts, each of shape (rows, hidden_dim).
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
        [np.zeros((rows, layer.hidden_dim), np.float32) for _ in range(layer.state_parts)]
        for layer in layers
        if layer.is_recurrent
    ]


def open_engine(
    layers: Sequence[Layer], device: str = "cpu", backend: str = "auto", threads: int | None = None
) -> Engine:
    if device == "cpu" and backend == "auto":
        from rnnlm.generation.kernel_engine import KernelEngine

        return KernelEngine(layers, threads)
    from rnnlm.generation.torch_engine import TorchEngine

    return TorchEngine.on_device(layers, device, backend, threads)
