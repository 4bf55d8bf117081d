"""A model, its optimiser and its carried state: all that one training step changes."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from rnnlm.checkpoint import Layer
from rnnlm.generation.engine import Engine
from rnnlm.generation.kernel_engine import KernelEngine
from rnnlm.generation.torch_engine import TorchEngine
from rnnlm.nn import cpu
from rnnlm.nn.model import LanguageModel, State
from rnnlm.training.batches import Batch
from rnnlm.training.optimizer import AdamW
from rnnlm.training.options import TrainOptions

log = logging.getLogger(__name__)

# Guessing at random among a million tokens costs 14 nats.
ABSURD_LOSS = 1000


class Outcome(NamedTuple):
    loss: float | None  # None if the whole batch is masked
    is_applied: bool


class Learner:
    def __init__(
        self, layers: Sequence[Layer], devices: Sequence[torch.device], options: TrainOptions
    ) -> None:
        self._options, self._devices = options, devices
        self.model = LanguageModel(layers, options.backend)
        for layer, device in zip(self.model.layers, devices, strict=True):
            layer.to(device)
        for number in options.swapoutlayers:
            self.model.swap_out(number)
        self.optimizer = AdamW(self.model.parameters(), options.weight_decay, options.grad_clip)
        self.carried: State | None = None
        self._bf16_devices = _bf16_device_types(devices) if options.bf16 else set()

    def step(self, batch: Batch, rate: float) -> Outcome:
        is_masked_out = batch.mask is not None and not batch.mask.any()
        self.optimizer.clear_gradients()
        with contextlib.ExitStack() as stack:
            for device_type in self._bf16_devices:
                # Cached casts that were made for the preinputs would carry no gradient.
                stack.enter_context(
                    torch.autocast(device_type, torch.bfloat16, cache_enabled=False)
                )
            if is_masked_out:
                if batch.preinputs is None:
                    self.carried = self.model.advance(batch.inputs, self.carried)
                return Outcome(None, is_applied=False)
            loss, final = self.model.loss(
                batch.inputs, batch.targets, batch.mask, self._start(batch)
            )
        loss.backward()
        value = loss.item()
        is_applied = value < ABSURD_LOSS and self.optimizer.step(rate)
        if batch.preinputs is None:
            # A state that made a bad step would spoil every later one.
            self.carried = (
                [tuple(p.detach() for p in parts) for parts in final] if is_applied else None
            )
        return Outcome(value, is_applied)

    def _start(self, batch: Batch) -> State | None:
        if batch.preinputs is None:
            return self.carried
        state, has_past = self.model.advance(batch.preinputs), batch.has_past
        if has_past is None:
            return state
        return [tuple(part * has_past.to(part.device) for part in parts) for parts in state]

    def engine(self) -> Engine:
        """For validation and samples, with the model in evaluation mode. It computes in float32."""
        if self._options.backend == "auto" and all(d.type == "cpu" for d in self._devices):
            return KernelEngine(self.model.export(), torch.get_num_threads())
        return TorchEngine(self.model)

    def export(self) -> dict[str, NDArray[Any]]:
        """What resuming needs besides the weights."""
        arrays = self.optimizer.export() | {"random.cpu": torch.get_rng_state().numpy()}
        for device in self._gpus():
            arrays[f"random.{device}"] = torch.cuda.get_rng_state(device).numpy()
        for number, parts in enumerate(self.carried or []):
            arrays[f"carried.{number}"] = torch.stack(parts).numpy(force=True)
        return arrays

    def restore(self, arrays: dict[str, NDArray[Any]]) -> None:
        self.optimizer.restore(arrays)
        torch.set_rng_state(torch.tensor(arrays["random.cpu"]))
        for device in self._gpus():
            if f"random.{device}" in arrays:
                torch.cuda.set_rng_state(torch.tensor(arrays[f"random.{device}"]), device)
        if "carried.0" in arrays:
            self.carried = [
                torch.tensor(arrays[f"carried.{number}"]).to(device).unbind()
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
