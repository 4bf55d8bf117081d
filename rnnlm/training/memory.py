"""Refuses a run that cannot fit, before the system kills it."""

import collections
import contextlib
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from rnnlm.checkpoint import Layer
from rnnlm.errors import UserError
from rnnlm.training.architecture import SIZE_FLAGS

BATCH_FLAGS = "--batch-size or --seq-length"

# Weights, gradients and two moments. The CPU also holds packed weights, or the state being saved.
_COPIES = 4
_COPIES_ON_CPU = 9
_GATE_BIASES = ("bias", "b_ih", "b_qkv", "b_up")


def check_fits(
    layers: Sequence[Layer],
    devices: Sequence[torch.device],
    length: int,
    rows: int,
    swapped: Sequence[int],
) -> None:
    """For the largest batch. The estimate errs on the low side."""
    weights: dict[torch.device, int] = collections.Counter()
    activations: dict[torch.device, int] = collections.Counter()
    for number, (layer, device) in enumerate(zip(layers, devices, strict=True)):
        weights[device] += (
            4 * layer.parameter_count * (_COPIES_ON_CPU if device.type == "cpu" else _COPIES)
        )
        if layer.has_state:
            gates = sum(shape[0] for name, shape in layer.shapes.items() if name in _GATE_BIASES)
            home = torch.device("cpu") if number in swapped else device
            attention = layer.context + length if layer.context else 0
            a_token = gates + attention + layer.hidden_dim + layer.output_dim
            activations[home] += 4 * rows * (length * a_token + 3 * sum(layer.state_widths))
    for device in {*weights, *activations}:
        needed, capacity = weights[device] + activations[device], _capacity(device)
        if needed > capacity:
            flags = SIZE_FLAGS if weights[device] > activations[device] else BATCH_FLAGS
            raise UserError(
                f"training needs at least {needed / 1e9:,.1f} GB on {device}, which has "
                f"{capacity / 1e9:,.1f} GB; lower {flags}"
            )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    total = float(psutil.virtual_memory().total)
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
        total = min(total, float(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
