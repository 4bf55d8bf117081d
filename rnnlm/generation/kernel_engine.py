"""The whole model as one plan of CPU kernels, so that Python runs once for many tokens."""

from collections.abc import Iterator, Sequence

import numpy as np

from rnnlm.checkpoint import Layer
from rnnlm.generation.engine import Scores, State, zero_state
from rnnlm.kernels import driver, tokens
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.cells import CELLS
from rnnlm.kernels.cells.base import Arrays, constant
from rnnlm.kernels.inputs import Dense, Input, Lookup
from rnnlm.kernels.output import MAX_LOGITS
from rnnlm.kernels.plan import Ids, Plan

_TOKENS_A_RUN = 2048
_MAX_STEPS = 256
# Up to this vocabulary, the first layer's input product is worked out for every token beforehand.
_TABLE_TOKENS = 2048


class _Stack:
    """Adds the layers to a plan, from `inputs` to `logits`."""

    def __init__(self, layers: Sequence[Layer], rows: int, threads: int, feedback: bool) -> None:
        embedding, output = layers[0].tensors["weight"], layers[-1].tensors
        size = len(embedding)
        steps = max(1, min(_MAX_STEPS, _TOKENS_A_RUN // rows, MAX_LOGITS // (rows * size)))
        self.plan = plan = Plan(steps, rows, threads=threads, feedback=feedback)
        self.inputs = np.zeros((steps + 1, rows), np.int32)
        self._histories: list[Arrays] = []

        x: Input = Lookup(embedding, self.inputs[:-1])
        if size > _TABLE_TOKENS:
            x = Dense(x.read(plan))
        recurrent = [layer for layer in layers if layer.has_state]
        for layer, state in zip(recurrent, zero_state(layers, rows), strict=True):
            zoneout = [constant(1 - rate, width) for rate, width in layer.zoneout]
            weights = [layer.tensors[name] for name in layer.shapes]
            result = CELLS[layer.kind].forward(plan, x, state, weights, zoneout, state_only=False)
            self._histories.append(result.histories)
            x = Dense(result.output)
        self.logits = plan.scratch(size)
        x.project(plan, self.logits, output["weight"].T, output["bias"])

    def chunks(self, steps: int) -> Iterator[tuple[slice, int]]:
        for start in range(0, steps, self.plan.steps):
            yield slice(start, start + self.plan.steps), min(self.plan.steps, steps - start)

    def run(self, steps: int, state: State) -> State:
        for histories, parts in zip(self._histories, state, strict=True):
            for history, part in zip(histories, parts, strict=True):
                history[0] = part
        self.plan.run(steps)
        return [[history[steps].copy() for history in layer] for layer in self._histories]


class _Scorer(_Stack):
    def __init__(self, layers: Sequence[Layer], rows: int, threads: int) -> None:
        super().__init__(layers, rows, threads, feedback=False)
        self.targets = np.zeros((self.plan.steps, rows, 1), np.int32)
        self.losses, self.hits = self.plan.sequence(1), self.plan.sequence(1)
        inputs = [self.logits, self.targets, constant(0, 1)]
        self.plan.apply(tokens.score, inputs, [self.losses, self.hits])


class _Writer(_Stack):
    def __init__(self, layers: Sequence[Layer], rows: int, threads: int) -> None:
        super().__init__(layers, rows, threads, feedback=True)
        self.sharpness, self.draws = constant(1, 1), self.plan.sequence(1)
        inputs = [self.logits, self.sharpness, self.draws]
        self.plan.apply(tokens.choose, inputs, [self.inputs[1:, :, None]])


class KernelEngine:
    """An `Engine`. Its plans are kept for as long as the number of rows stays the same."""

    def __init__(self, layers: Sequence[Layer], threads: int | None = None) -> None:
        self.layers, self._threads = layers, threads or driver.available_threads()
        self._scorer: _Scorer | None = None
        self._writer: _Writer | None = None

    def score(self, inputs: Ids, targets: Ids, state: State) -> Scores:
        self._check(inputs, targets)
        steps, rows = inputs.shape
        if self._scorer is None or self._scorer.plan.rows != rows:
            self._scorer = _Scorer(self.layers, rows, self._threads)
        scorer = self._scorer
        losses, hits = np.empty((2, steps, rows), np.float32)
        for part, count in scorer.chunks(steps):
            scorer.inputs[:count], scorer.targets[:count, :, 0] = inputs[part], targets[part]
            state = scorer.run(count, state)
            losses[part], hits[part] = scorer.losses[:count, :, 0], scorer.hits[:count, :, 0]
        return Scores(losses, hits, state)

    def generate(
        self, last: Ids, state: State, sharpness: float, draws: Floats
    ) -> tuple[Ids, State]:
        self._check(last)
        steps, rows = draws.shape
        if self._writer is None or self._writer.plan.rows != rows:
            self._writer = _Writer(self.layers, rows, self._threads)
        writer = self._writer
        writer.sharpness[0] = sharpness
        chosen = np.empty((steps, rows), np.int32)
        for part, count in writer.chunks(steps):
            writer.inputs[0], writer.draws[:count, :, 0] = last, draws[part]
            state = writer.run(count, state)
            chosen[part] = writer.inputs[1 : count + 1]
            last = chosen[part][-1]
        return chosen, state

    def _check(self, *arrays: Ids) -> None:
        """Kernels use ids as addresses."""
        size = self.layers[0].input_dim
        if any(ids.size and not 0 <= ids.min() <= ids.max() < size for ids in arrays):
            raise IndexError("a token id is outside the vocabulary")
