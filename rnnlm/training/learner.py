"""A model, its optimiser and its carried state: all that one training step changes."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from rnnlm.checkpoint import Layer
from rnnlm.checkpoint.layers import runs_on_kernels
from rnnlm.generation.engine import Engine
from rnnlm.generation.kernel_engine import KernelEngine
from rnnlm.generation.torch_engine import TorchEngine
from rnnlm.nn import cpu, cudnn
from rnnlm.nn.layers import Recurrent
from rnnlm.nn.model import LanguageModel, State
from rnnlm.training.batches import Batch
from rnnlm.training.optimizer import Optimizer
from rnnlm.training.options import TrainOptions

log = logging.getLogger(__name__)

# Guessing at random among a million tokens costs 14 nats.
ABSURD_LOSS = 1000


class Outcome(NamedTuple):
    loss: float | None  # None if the whole batch is masked
    accuracy: float
    is_applied: bool


class Learner:
    def __init__(
        self, layers: Sequence[Layer], devices: Sequence[torch.device], options: TrainOptions
    ) -> None:
        self._options, self._devices = options, devices
        self.model = LanguageModel(layers, options.backend)
        for layer, device in zip(self.model.layers, devices, strict=True):
            layer.to(device)
            if isinstance(layer, Recurrent):
                layer.weight_dropout = options.weight_dropout
        for number in options.swapoutlayers:
            self.model.swap_out(number)
        self.optimizer = Optimizer(self.model, options)
        self.carried: State | None = None
        self._bf16_devices = _bf16_device_types(devices) if options.bf16 else set()

    def step(self, batch: Batch, rows_at_once: int, rate_factor: float) -> Outcome:
        self.optimizer.clear_gradients()
        loss, accuracy, finals, total = 0.0, 0.0, [], batch.weight
        for first in range(0, batch.inputs.shape[1], rows_at_once):
            rows = slice(first, first + rows_at_once)
            part = batch.part(rows)
            with cudnn.exact_float32():
                with self._precision():
                    start = self._start(part, rows)
                    if not part.weight:
                        finals.append(self.model.advance(part.inputs, start))
                        continue
                    result = self.model.loss(part.inputs, part.targets, part.mask, start)
                share = part.weight / total
                (result.nats * share).backward()
            loss += result.nats.item() * share
            accuracy += result.accuracy.item() * share
            finals.append(result.state)

        is_applied = bool(total) and loss < ABSURD_LOSS and self.optimizer.step(rate_factor)
        self.carried = None
        # A state that made a bad step would spoil every later one.
        if self._options.carry_state and (is_applied or not total):
            self.carried = [
                tuple(torch.cat(pieces).detach() for pieces in zip(*layer, strict=True))
                for layer in zip(*finals, strict=True)
            ]
        return Outcome(loss if total else None, accuracy, is_applied)

    def _precision(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for device_type in self._bf16_devices:
            # Cached casts that were made for the preinputs would carry no gradient.
            stack.enter_context(torch.autocast(device_type, torch.bfloat16, cache_enabled=False))
        return stack

    def _start(self, batch: Batch, rows: slice) -> State | None:
        if batch.preinputs is None:
            return self.carried and [tuple(part[rows] for part in parts) for parts in self.carried]
        state, has_past = self.model.advance(batch.preinputs), batch.has_past
        if has_past is None:
            return state
        return [
            tuple(part * has_past[:, None].to(part.device) for part in parts) for parts in state
        ]

    def engine(self) -> Engine:
        """For validation and samples, with the model in evaluation mode. It computes in float32."""
        is_on_cpu = all(device.type == "cpu" for device in self._devices)
        if is_on_cpu and self._options.backend == "auto" and runs_on_kernels(self.model.specs):
            return KernelEngine(self.model.export(), torch.get_num_threads())
        return TorchEngine(self.model)

    def export(self) -> dict[str, NDArray[Any]]:
        """What resuming needs besides the weights."""
        arrays = self.optimizer.export() | {"random.cpu": torch.get_rng_state().numpy()}
        for device in self._gpus():
            arrays[f"random.{device}"] = torch.cuda.get_rng_state(device).numpy()
        for number, parts in enumerate(self.carried or []):
            arrays[f"carried.{number}"] = torch.cat(parts, 1).numpy(force=True)
        return arrays

    def restore(self, arrays: dict[str, NDArray[Any]]) -> None:
        self.optimizer.restore(arrays)
        torch.set_rng_state(torch.tensor(arrays["random.cpu"]))
        for device in self._gpus():
            if f"random.{device}" in arrays:
                torch.cuda.set_rng_state(torch.tensor(arrays[f"random.{device}"]), device)
        if "carried.0" in arrays:
            widths = [spec.state_widths for spec in self.model.specs if spec.has_state]
            self.carried = [
                torch.tensor(arrays[f"carried.{number}"]).to(device).split(widths[number], 1)
                for number, device in enumerate(self.model.state_devices)
            ]

    def _gpus(self) -> set[torch.device]:
        return {device for device in self._devices if device.type == "cuda"}


def _bf16_device_types(devices: Sequence[torch.device]) -> set[str]:
    types = {device.type for device in devices}
    if "cpu" in types and not cpu.has_bf16():
        log.info("This CPU has no AVX-512 bfloat16 instructions, so its layers compute in float32.")
        types.remove("cpu")
    return types
