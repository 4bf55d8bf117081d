"""An `Engine` on PyTorch modules: for GPUs, mixed placement and the reference path."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rnnlm.checkpoint import Layer
from rnnlm.generation.engine import Scores, State
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.output import MAX_LOGITS
from rnnlm.kernels.plan import Ids
from rnnlm.nn import cudnn
from rnnlm.nn import model as models
from rnnlm.nn.placement import find_device

_MAX_STEPS = 256
_TOKENS_A_CALL = 4096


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
        current = self._upload(state)
        for start in range(0, steps, chunk):
            part = slice(start, start + chunk)
            logits, current = self._run(torch.tensor(inputs[part]), current)
            wanted = torch.tensor(targets[part]).long().to(logits.device)
            loss = functional.cross_entropy(
                logits.flatten(0, 1), wanted.flatten(), reduction="none"
            )
            losses[part] = loss.view_as(wanted).numpy(force=True)
            hits[part] = (logits.argmax(-1) == wanted).numpy(force=True)
        return Scores(losses, hits, _download(current))

    @torch.no_grad()
    def generate(
        self, last: Ids, state: State, sharpness: float, draws: Floats
    ) -> tuple[Ids, State]:
        current, chosen = self._upload(state), [torch.tensor(last)]
        for draw in torch.tensor(draws).to(models.device_of(self._model.layers[-1])):
            logits, current = self._run(chosen[-1][None], current)
            chosen.append(_choose(logits[0], sharpness, draw))
        return torch.stack(chosen[1:]).int().numpy(force=True), _download(current)

    def _run(self, tokens: Tensor, state: models.State) -> tuple[Tensor, models.State]:
        with cudnn.exact_float32():
            return self._model.forward(tokens, state)

    def _upload(self, state: State) -> models.State:
        return [
            tuple(torch.tensor(part).to(device) for part in parts)
            for parts, device in zip(state, self._model.state_devices, strict=True)
        ]


def _download(state: models.State) -> State:
    return [[part.numpy(force=True) for part in parts] for parts in state]


def _choose(logits: Tensor, sharpness: float, draws: Tensor) -> Tensor:
    if sharpness == math.inf:
        return logits.argmax(-1)
    odds = ((logits - logits.amax(-1, keepdim=True)) * sharpness).exp().cumsum(-1)
    return (odds[:, :-1] <= draws[:, None] * odds[:, -1:]).sum(-1)
