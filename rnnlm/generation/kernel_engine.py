"""The whole model as one plan of CPU kernels, so that Python runs once for many tokens."""

import threading
from collections.abc import Sequence

import numpy as np

from rnnlm.checkpoint import Layer
from rnnlm.corpus.tokens import Ids
from rnnlm.generation.engine import Scores, State, flattened, most_rows, unflattened, zero_state
from rnnlm.kernels import driver, tokens
from rnnlm.kernels.buffers import Floats, constant
from rnnlm.kernels.cells import CELLS
from rnnlm.kernels.cells.base import Arrays, Input
from rnnlm.kernels.choice import Choices
from rnnlm.kernels.inputs import Dense, Lookup
from rnnlm.kernels.output import MAX_LOGITS
from rnnlm.kernels.plan import Plan

_TOKENS_A_RUN = 2048
_MAX_STEPS = 256
# Up to this vocabulary, the first layer's input product is worked out for every token beforehand.
_TABLE_TOKENS = 2048


class _Stack:
    """Adds the layers to a plan, from `inputs` to `logits`."""

    def __init__(self, layers: Sequence[Layer], inputs: Ids, threads: int, feedback: bool) -> None:
        embedding, output = layers[0].tensors["weight"], layers[-1].tensors
        size, (steps, rows) = len(embedding), inputs.shape
        self.plan = plan = Plan(steps, rows, threads=threads, feedback=feedback)
        self.histories: list[Arrays] = []

        x: Input = Lookup(embedding, inputs)
        if size > _TABLE_TOKENS:
            x = Dense(x.read(plan))
        recurrent = [layer for layer in layers if layer.has_state]
        for layer, state in zip(recurrent, zero_state(layers, rows), strict=True):
            zoneout = [constant(1 - rate, width) for rate, width in layer.zoneout]
            weights = [layer.tensors[name] for name in layer.shapes]
            result = CELLS[layer.kind].forward(plan, x, state, weights, zoneout, state_only=False)
            self.histories.append(result.histories)
            x = Dense(result.output)
        self.logits = plan.scratch(size)
        x.project(plan, self.logits, output["weight"].T, output["bias"])

    def run(self, steps: int, state: State) -> None:
        rows = len(state[0][0])
        for histories, parts in zip(self.histories, state, strict=True):
            for history, part in zip(histories, parts, strict=True):
                history[0, :rows] = part
        self.plan.run(steps, rows)


class _Scorer:
    def __init__(self, layers: Sequence[Layer], rows: int, threads: int) -> None:
        steps = _steps_a_run(rows, layers[0].input_dim)
        self.rows, self._ids = rows, np.zeros((2, steps, rows), np.int32)
        self._stack = stack = _Stack(layers, self._ids[0], threads, feedback=False)
        self._results = [stack.plan.sequence(1), stack.plan.sequence(1)]
        inputs = [stack.logits, self._ids[1, :, :, None], constant(0, 1)]
        stack.plan.apply(tokens.score, inputs, self._results)

    def score(self, inputs: Ids, targets: Ids, state: State) -> Scores:
        losses, hits = np.empty((2, *inputs.shape), np.float32)
        for start in range(0, len(inputs), self._stack.plan.steps):
            part = slice(start, start + self._stack.plan.steps)
            count = len(inputs[part])
            self._ids[0, :count], self._ids[1, :count] = inputs[part], targets[part]
            self._stack.run(count, state)
            state = [[each[count].copy() for each in layer] for layer in self._stack.histories]
            losses[part], hits[part] = (result[:count, :, 0] for result in self._results)
        return Scores(losses, hits, state)


class _Writer:
    """A `Writer`. The kernels always give a row the same bits."""

    def __init__(self, layers: Sequence[Layer], rows: int, threads: int) -> None:
        self._layers = layers
        self.choices = Choices(max(_steps_a_run(rows, 1), 16), rows, layers[0].input_dim)
        self._stack = _Stack(layers, self.choices.tokens[:-1], threads, feedback=True)
        self.choices.add_to(self._stack.plan, self._stack.logits)

    def run(self, states: Floats, steps: int, repeatably: bool) -> None:
        _check(self._layers, self.choices.tokens[0], self.choices.forced[:steps].clip(0))
        self._stack.run(steps, unflattened(states, self._layers))

    def states_after(self, steps: Sequence[int]) -> Floats:
        at = np.array(steps), np.arange(len(steps))
        return flattened([[each[at] for each in layer] for layer in self._stack.histories])


class _Kept(threading.local):
    scorer: _Scorer | None = None
    writer: _Writer | None = None


class KernelEngine:
    """An `Engine`. Each thread that calls it keeps its own plans."""

    def __init__(self, layers: Sequence[Layer], threads: int | None = None) -> None:
        self.layers, self._threads = layers, threads or driver.available_threads()
        self._kept = _Kept()

    def score(self, inputs: Ids, targets: Ids, state: State) -> Scores:
        _check(self.layers, inputs, targets)
        kept, rows = self._kept, inputs.shape[1]
        if kept.scorer is None or kept.scorer.rows != rows:
            kept.scorer = None  # frees its memory for the next
            kept.scorer = _Scorer(self.layers, rows, self._threads)
        return kept.scorer.score(inputs, targets, state)

    def writer(self, rows: int) -> _Writer:
        kept = self._kept
        if kept.writer is None or kept.writer.choices.rows < rows:
            room = min(2 * rows - 1, max(most_rows(self.layers), rows))
            kept.writer = None
            kept.writer = _Writer(self.layers, room, self._threads)
        return kept.writer


def _steps_a_run(rows: int, logits_a_row: int) -> int:
    return max(1, min(_MAX_STEPS, _TOKENS_A_RUN // rows, MAX_LOGITS // (rows * logits_a_row)))


def _check(layers: Sequence[Layer], *arrays: Ids) -> None:
    """Kernels use ids as addresses."""
    size = layers[0].input_dim
    if any(ids.size and not 0 <= ids.min() <= ids.max() < size for ids in arrays):
        raise IndexError("a token id is outside the vocabulary")
