"""The language model: a list of layers, each on its own device."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rnnlm.checkpoint import Layer
from rnnlm.kernels.output import MAX_LOGITS
from rnnlm.nn import cpu
from rnnlm.nn.layers import RECURRENT, Dropout, Recurrent
from rnnlm.nn.stateful import Stateful
from rnnlm.nn.swap import swapping_out
from rnnlm.nn.transformer import Transformer

State = list[tuple[Tensor, ...]]

_FEWEST_FOR_A_TABLE = 128  # tokens in a batch


class Loss(NamedTuple):
    """Sums over the tokens, each times its share."""

    nats: Tensor
    accuracy: Tensor
    state: State


def device_of(layer: nn.Module) -> torch.device:
    """This runs several times a step, where `parameters()` would be ten times as slow."""
    first = next(iter((layer._parameters or layer._buffers).values()))
    return cast(Tensor, first).device


class LanguageModel(nn.Module):
    """`logits, state = model(tokens, state)`, with `tokens` of shape (steps, rows).

    The state has an entry for each recurrent layer, on that layer's device. None is zero.
    Layers that come with no tensors start at random.
    """

    def __init__(self, layers: Sequence[Layer], backend: str = "auto") -> None:
        super().__init__()
        self.specs = [dataclasses.replace(layer, tensors={}) for layer in layers]
        self.backend = backend
        self.layers = nn.ModuleList(_module(layer, backend) for layer in layers)
        self._swapped: set[int] = set()

    def export(self) -> list[Layer]:
        """The layers as arrays. Those on the CPU share their memory with the model."""
        return [
            dataclasses.replace(
                spec, tensors={name: p.numpy(force=True) for name, p in layer.named_parameters()}
            )
            for spec, layer in zip(self.specs, self.layers, strict=True)
        ]

    def swap_out(self, number: int) -> None:
        layer = self.layers[number]
        if isinstance(layer, Stateful):
            layer.swap_out = True
        else:
            self._swapped.add(number)

    @property
    def state_devices(self) -> list[torch.device]:
        return [device_of(layer) for layer in self.layers if isinstance(layer, Stateful)]

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        x, state = self._features(tokens, state)
        return self._apply_layer(len(self.layers) - 1, x), state

    def advance(self, tokens: Tensor, state: State | None = None) -> State:
        """The state after the tokens, with no gradients and no work that only logits need."""
        with torch.no_grad():
            return self._features(tokens, state, state_only=True)[1]

    def loss(
        self, tokens: Tensor, targets: Tensor, shares: Tensor, state: State | None = None
    ) -> Loss:
        """The logits are never all in memory at once."""
        x, state = self._features(tokens, state)
        output = self.layers[-1]
        assert isinstance(output, nn.Linear)
        device = output.weight.device
        x, targets, shares = (each.flatten(0, 1).to(device) for each in (x, targets, shares))
        if self.backend != "reference" and cpu.supports(output.weight):
            return Loss(*cpu.output_loss(x, output, targets, shares), state)
        rows = max(MAX_LOGITS // output.out_features, 1)
        if len(x) <= rows:
            return Loss(*self._block_loss(x, targets, shares), state)
        blocks = zip(x.split(rows), targets.split(rows), shares.split(rows), strict=True)
        settings: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        sums = [checkpoint(self._block_loss, *block, **settings) for block in blocks]
        nats, accuracy = (torch.stack(parts).sum() for parts in zip(*sums, strict=True))
        return Loss(nats, accuracy, state)

    def _block_loss(self, x: Tensor, targets: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._apply_layer(len(self.layers) - 1, x).to(shares.dtype)
        losses = functional.cross_entropy(logits, targets.long(), reduction="none")
        return (losses * shares).sum(), ((logits.argmax(-1) == targets) * shares).sum()

    def _features(
        self, tokens: Tensor, state: State | None, state_only: bool = False
    ) -> tuple[Tensor, State]:
        """What the output layer reads."""
        recurrent = [number for number, spec in enumerate(self.specs) if spec.has_state]
        before = dict(zip(recurrent, state, strict=True)) if state else {}
        after: State = []
        x: Any = self._embed(tokens)
        for number in range(1, recurrent[-1] + 1 if state_only else len(self.layers) - 1):
            if number not in recurrent:
                x = self._apply_layer(number, x)
                continue
            layer = self.layers[number]
            x, final = layer(
                x if isinstance(x, cpu.Embedded) else x.to(device_of(layer)),
                before.get(number),
                state_only=state_only and number == recurrent[-1],
            )
            after.append(final)
        return x, after

    def _embed(self, tokens: Tensor) -> Tensor | cpu.Embedded:
        table, first = cast(Tensor, self.layers[0].weight), self.layers[1]
        if not (isinstance(first, Recurrent) and first.uses_kernels and cpu.supports(table)):
            return self._apply_layer(0, tokens)
        tokens = tokens.cpu()
        if 8 * len(table) <= tokens.numel():
            cpu.check_ids(tokens, len(table))
            return cpu.Embedded(table, tokens)
        if tokens.numel() >= _FEWEST_FOR_A_TABLE:
            used, ids = tokens.unique(return_inverse=True)
            if 2 * len(used) <= tokens.numel():
                # Kernels are recorded for each shape, so let there be few.
                padding = -len(used) % 2 ** max(len(used).bit_length() - 3, 4)
                return cpu.Embedded(cpu.rows_of(table, functional.pad(used, (0, padding))), ids)
        return cpu.rows_of(table, tokens)

    def _apply_layer(self, number: int, x: Tensor) -> Tensor:
        layer = self.layers[number]
        is_swapped = number in self._swapped
        with swapping_out([*layer.parameters()]) if is_swapped else contextlib.nullcontext():
            y: Tensor = layer(x.to(device_of(layer)))
        return y


def _module(layer: Layer, backend: str) -> nn.Module:
    module: nn.Module
    if layer.kind == "Dropout":
        module = Dropout(layer.rate)
    elif layer.kind == "LayerNorm":
        module = nn.LayerNorm(layer.input_dim)
    elif layer.kind == "TRANSFORMER":
        module = Transformer(dataclasses.replace(layer, tensors={}))
    elif layer.has_state:
        module = RECURRENT[layer.kind](
            layer.input_dim, layer.hidden_dim, layer.rate, layer.depth_rate, backend=backend
        )
    else:
        module = getattr(nn, layer.kind)(layer.input_dim, layer.hidden_dim)
    if layer.tensors:
        module.load_state_dict({name: torch.tensor(v) for name, v in layer.tensors.items()})
    return module
