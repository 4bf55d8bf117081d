"""What sampling and scoring ask of a model, whatever it runs on."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rnnlm.checkpoint import Layer
from rnnlm.checkpoint.layers import runs_on_kernels
from rnnlm.corpus.tokens import Ids
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.choice import Choices

# For each layer that has a state, its parts, each of shape (rows, width).
State = list[list[Floats]]

_MOST_ROWS = 192
_MOST_FLOATS = 1 << 23


class Scores(NamedTuple):
    losses: Floats
    hits: Floats  # 1 where the target was the likeliest token
    state: State


class Writer(Protocol):
    """Chooses tokens and feeds them back. Here a row's state is flat, as `flattened` makes it."""

    choices: Choices

    def run(self, states: Floats, steps: int, repeatably: bool) -> None:
        """Fill `choices.tokens` for the first rows. `repeatably`, no row affects another's bits."""

    def states_after(self, steps: Sequence[int]) -> Floats:
        """Each row's state after its own number of the last run's steps."""


class Engine(Protocol):
    """Tokens have shape (steps, rows). The state that is passed in is left unchanged."""

    layers: Sequence[Layer]

    def score(self, inputs: Ids, targets: Ids, state: State) -> Scores:
        """The loss of each target, given the inputs up to its position."""

    def writer(self, rows: int) -> Writer:
        """For at least so many rows. It is the calling thread's, until the next call."""


def most_rows(layers: Sequence[Layer]) -> int:
    """That are worth running at once, and whose states and logits stay small."""
    return max(min(_MOST_ROWS, _MOST_FLOATS // (state_size(layers) + layers[0].input_dim)), 1)


def state_size(layers: Sequence[Layer]) -> int:
    return sum(sum(layer.state_widths) for layer in layers if layer.has_state)


def flattened(state: State) -> Floats:
    """Each row's parts end to end."""
    return np.concatenate([part for parts in state for part in parts], axis=1)


def unflattened(rows: Floats, layers: Sequence[Layer]) -> State:
    widths = [layer.state_widths for layer in layers if layer.has_state]
    edges = itertools.pairwise(itertools.accumulate(itertools.chain(*widths), initial=0))
    return [[rows[:, slice(*next(edges))] for _ in parts] for parts in widths]


def zero_state(layers: Sequence[Layer], rows: int) -> State:
    return unflattened(np.zeros((rows, state_size(layers)), np.float32), layers)


def open_engine(
    layers: Sequence[Layer], device: str = "cpu", backend: str = "auto", threads: int | None = None
) -> Engine:
    if device == "cpu" and backend != "reference" and runs_on_kernels(layers):
        from rnnlm.generation.kernel_engine import KernelEngine

        return KernelEngine(layers, threads)
    from rnnlm.generation.torch_engine import TorchEngine

    return TorchEngine.on_device(layers, device, backend, threads)
