"""An `Engine` on PyTorch modules: for GPUs, mixed placement and the reference path."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rnnlm.checkpoint import Layer
from rnnlm.corpus.tokens import Ids
from rnnlm.generation.engine import Scores, State, flattened, state_size, unflattened
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.choice import Choices
from rnnlm.kernels.output import MAX_LOGITS
from rnnlm.kernels.plan import Plan
from rnnlm.nn import cudnn
from rnnlm.nn import model as models
from rnnlm.nn.placement import find_device

_MAX_STEPS = 256
_TOKENS_A_CALL = 4096
_STEPS_A_RUN = 32
_KEPT_FLOATS = 1 << 24  # of the states after each step of a run


class TorchEngine:
    """The model must be in evaluation mode."""

    def __init__(self, model: models.LanguageModel) -> None:
        self._model = model
        self.layers: Sequence[Layer] = model.specs

    @classmethod
    def on_device(
        cls, layers: Sequence[Layer], device: str, backend: str, threads: int | None
    ) -> "TorchEngine":
        if threads:
            torch.set_num_threads(threads)
        return cls(models.LanguageModel(layers, backend).to(find_device(device, "--device")).eval())

    @torch.no_grad()
    def score(self, inputs: Ids, targets: Ids, state: State) -> Scores:
        steps, rows = inputs.shape
        chunk = max(1, min(_MAX_STEPS, MAX_LOGITS // (rows * self.layers[0].input_dim)))
        chunk = min(chunk, max(_TOKENS_A_CALL // rows, 16))
        losses, hits = np.empty((2, steps, rows), np.float32)
        current = self.upload(state)
        for start in range(0, steps, chunk):
            part = slice(start, start + chunk)
            logits, current = self.forward(inputs[part], current)
            wanted = torch.tensor(targets[part]).long().to(logits.device)
            loss = functional.cross_entropy(
                logits.flatten(0, 1), wanted.flatten(), reduction="none"
            )
            losses[part] = loss.view_as(wanted).numpy(force=True)
            hits[part] = (logits.argmax(-1) == wanted).numpy(force=True)
        return Scores(losses, hits, _download(current))

    def writer(self, rows: int) -> "_Writer":
        return _Writer(self, rows)

    @torch.no_grad()
    def forward(self, tokens: Ids, state: models.State) -> tuple[Tensor, models.State]:
        with cudnn.exact_float32():
            return self._model.forward(torch.tensor(tokens), state)

    def upload(self, state: State) -> models.State:
        return [
            tuple(torch.tensor(part).to(device) for part in parts)
            for parts, device in zip(state, self._model.state_devices, strict=True)
        ]


class _Writer:
    """A `Writer`. The logits come to the CPU, whose kernel chooses the tokens."""

    def __init__(self, engine: TorchEngine, rows: int) -> None:
        self._engine, size = engine, engine.layers[0].input_dim
        steps = min(max(_KEPT_FLOATS // (rows * state_size(engine.layers)), 1), _STEPS_A_RUN)
        self.choices = Choices(steps, rows, size)
        self._plan = Plan(steps, rows, threads=1, feedback=True)
        self._logits = self._plan.scratch(size)
        self.choices.add_to(self._plan, self._logits)

    def run(self, states: Floats, steps: int, repeatably: bool) -> None:
        engine, rows = self._engine, len(states)
        # A library's rounding depends on the number of rows, so only a row alone is repeatable.
        self._size = size = 1 if repeatably else rows
        groups = [slice(row, row + size) for row in range(0, rows, size)]
        self._histories = [[engine.upload(unflattened(states[g], engine.layers))] for g in groups]
        for step in range(steps):
            for group, history in zip(groups, self._histories, strict=True):
                logits, state = engine.forward(self.choices.tokens[None, step, group], history[-1])
                self._logits[group] = logits[0].numpy(force=True)
                history.append(state)
            self._plan.run(1, rows, first=step)

    def states_after(self, steps: Sequence[int]) -> Floats:
        def state_of(row: int, step: int) -> Floats:
            group, at = divmod(row, self._size)
            state = self._histories[group][step]
            return flattened(_download([tuple(p[at, None] for p in parts) for parts in state]))

        return np.concatenate([state_of(row, step) for row, step in enumerate(steps)])


def _download(state: models.State) -> State:
    return [[part.numpy(force=True) for part in parts] for parts in state]
