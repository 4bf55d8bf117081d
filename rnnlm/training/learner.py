"""A model, its optimiser and its carried state: all that one training step changes."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rnnlm.checkpoint import Layer
from rnnlm.checkpoint.layers import runs_on_kernels
from rnnlm.generation.engine import Engine
from rnnlm.generation.kernel_engine import KernelEngine
from rnnlm.generation.torch_engine import TorchEngine
from rnnlm.gpu import graph
from rnnlm.kernels import buffers
from rnnlm.nn import cpu, cudnn
from rnnlm.nn.layers import Recurrent
from rnnlm.nn.model import LanguageModel, State
from rnnlm.training.batches import Batch
from rnnlm.training.optimizer import Optimizer
from rnnlm.training.options import TrainOptions
from rnnlm.training.team import ALONE, Team

log = logging.getLogger(__name__)

# Guessing at random among a million tokens costs 14 nats.
ABSURD_LOSS = 1000


class Outcome(NamedTuple):
    loss: float | None  # None if the whole batch is masked
    accuracy: float
    is_applied: bool


class _Objective(nn.Module):
    """The loss as a `forward`, which is what DistributedDataParallel wraps."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, state: State | None) -> tuple[Tensor, Tensor, State]:
        if len(batch.preinputs):
            state, has_past = self.model.advance(batch.preinputs), batch.has_past.T
            state = [tuple(part * has_past.to(part.device) for part in parts) for parts in state]
        return self.model.loss(batch.inputs, batch.targets, batch.shares, state)


class Learner:
    def __init__(
        self, layers: Sequence[Layer], devices: Sequence[torch.device], options: TrainOptions,
        team: Team = ALONE, replays: bool | None = None,
    ) -> None:  # fmt: skip
        """`replays` overrides whether steps are replayed from a CUDA graph."""
        self._options, self._devices, self._team = options, devices, team
        self.model = LanguageModel(layers, options.backend)
        for layer, device in zip(self.model.layers, devices, strict=True):
            layer.to(device)
            if isinstance(layer, Recurrent):
                layer.weight_dropout = options.weight_dropout
        for number in options.swapoutlayers:
            self.model.swap_out(number)
        self.optimizer = Optimizer(self.model, options)
        self._objective: nn.Module = _Objective(self.model)
        if team.size > 1:
            self._objective = DistributedDataParallel(self._objective)
        # For each layer with a state, this rank's rows of its parts side by side.
        self.carried: list[Tensor] | None = None
        self._rows = self._rows_at_once = 0
        self._widths = [spec.state_widths for spec in self.model.specs if spec.has_state]
        self._bf16_devices = _bf16_device_types(devices) if options.bf16 else set()
        replays = self._can_replay() if replays is None else replays
        if options.backend == "triton" and not self._gpus():
            log.info("No layer is on a GPU, so --backend triton changes nothing.")
        self._graph = graph.Replayed(self._update, devices[0]) if replays else None
        self.steps_ahead = int(self._graph is not None)

    def step(self, batch: Batch, rows_at_once: int, rate_factor: float) -> Callable[[], Outcome]:
        """Start a step on the whole team's batch. The result waits for its end."""
        team, is_masked = self._team, not batch.shares.any()
        self._rows, self._rows_at_once = batch.inputs.shape[1], -(-rows_at_once // team.size)
        if team.size > 1:
            # Each rank needs its own masks. They follow from one generator, the one that is saved.
            torch.manual_seed((seed := int(torch.randint(2**61, ()))) + 1 + team.rank)
            batch = batch.part(self._own_rows())
            batch = batch._replace(shares=batch.shares * self._has_rows())
        if self._options.carry_state and self.carried is None:
            sizes = zip(self._widths, self.model.state_devices, strict=True)
            self.carried = [torch.zeros(batch.inputs.shape[1], sum(w), device=d) for w, d in sizes]
        # No loss is below a limit of 0, so a batch that is all masked changes nothing.
        limit = 0 if is_masked else ABSURD_LOSS
        settings = torch.tensor([rate_factor, limit], dtype=torch.float64)
        update = self._graph or self._update
        figures, *carried = update([settings, *batch, *(self.carried or [])])
        self.carried, read = carried or None, graph.download(figures)
        if team.size > 1:
            torch.manual_seed(seed)

        def outcome() -> Outcome:
            loss, accuracy, is_applied = read()
            return Outcome(None if is_masked else loss, accuracy, bool(is_applied))

        return outcome

    def _update(self, inputs: list[Tensor]) -> list[Tensor]:
        """From tensors to tensors, so that a CUDA graph can replay it."""
        (factor, limit), count = inputs[0], len(Batch._fields)
        batch, carried = Batch(*inputs[1 : 1 + count]), inputs[1 + count :]
        self.optimizer.clear_gradients()
        sums, finals = [], []
        firsts = range(0, batch.inputs.shape[1], self._rows_at_once)
        for first in firsts:
            rows = slice(first, first + self._rows_at_once)
            state = [each[rows].split(w, 1) for each, w in zip(carried, self._widths, strict=False)]
            with cudnn.exact_float32(), self._sharing_gradients(first == firsts[-1]):
                with self._precision():
                    nats, accuracy, final = self._objective(batch.part(rows), state or None)
                # The ranks' gradients are averaged, and their shares must add up.
                (nats * self._team.size if self._team.size > 1 else nats).backward()
            sums.append(torch.stack([nats.detach(), accuracy]))
            finals.append([torch.cat(parts, 1).detach() for parts in final] if carried else [])
        figures = self._team.total(sum(sums[1:], sums[0]))

        is_sound = figures[0] < limit.to(figures.device)
        is_applied = self.optimizer.step(factor, is_sound, may_wait=self._graph is None)
        carried = [torch.cat(pieces) for pieces in zip(*finals, strict=True)]
        # A state that made a bad step would spoil every later one.
        carried = [
            each.where(is_applied.to(each.device) | (limit == 0).to(each.device), 0)
            for each in carried
        ]
        return [torch.cat([figures, is_applied[None]]), *carried]

    def _can_replay(self) -> bool:
        options = self._options
        is_one_gpu = self._gpus() == set(self._devices) == {self._devices[0]}
        is_simple = is_one_gpu and self._team.size == 1 and not options.swapoutlayers
        return is_simple and options.backend == "triton"

    def _has_rows(self) -> bool:
        return bool(range(self._rows)[self._team.share(self._rows)])

    def _own_rows(self) -> slice:
        """A rank that has none runs the first for nothing, since all must take part."""
        return self._team.share(self._rows) if self._has_rows() else slice(1)

    def _sharing_gradients(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self._objective, DistributedDataParallel) and not is_last:
            return self._objective.no_sync()
        return contextlib.nullcontext()

    def _precision(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for device_type in self._bf16_devices:
            # Cached casts that were made for the preinputs would carry no gradient.
            stack.enter_context(torch.autocast(device_type, torch.bfloat16, cache_enabled=False))
        return stack

    def rest(self) -> None:
        """Give back the memory that only steps need."""
        if self._graph is None:
            self.optimizer.clear_gradients()
        buffers.release()

    def engine(self) -> Engine:
        """For validation and samples. It computes in float32, and puts the model in eval mode."""
        self.rest()
        self.model.eval()
        is_on_cpu = all(device.type == "cpu" for device in self._devices)
        if is_on_cpu and self._options.backend != "reference" and runs_on_kernels(self.model.specs):
            return KernelEngine(self.model.export(), torch.get_num_threads())
        return TorchEngine(self.model)

    def export(self) -> dict[str, NDArray[Any]]:
        """What resuming needs besides the weights."""
        arrays = self.optimizer.export() | {"random.cpu": torch.get_rng_state().numpy()}
        for device in self._gpus():
            arrays[f"random.{device}"] = torch.cuda.get_rng_state(device).numpy()
        for number, own in enumerate(self.carried or []):
            whole = torch.zeros(self._rows, own.shape[1])
            whole[self._own_rows()] = own.cpu() * self._has_rows()
            arrays[f"carried.{number}"] = self._team.total(whole).numpy()
        return arrays

    def restore(self, arrays: dict[str, NDArray[Any]]) -> None:
        self.optimizer.restore(arrays)
        torch.set_rng_state(torch.tensor(arrays["random.cpu"]))
        for device in self._gpus():
            if f"random.{device}" in arrays:
                torch.cuda.set_rng_state(torch.tensor(arrays[f"random.{device}"]), device)
        if "carried.0" in arrays:
            self._rows = len(arrays["carried.0"])
            self.carried = [
                torch.tensor(arrays[f"carried.{number}"][self._own_rows()]).to(device)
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
