"""Which layer goes on which device."""

import re
from collections.abc import Sequence

import torch

from rnnlm.errors import UserError


def find_device(name: str, flag: str) -> torch.device:
    """A device that exists here."""
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"{flag}: {name!r} is not a device; use cpu or cuda:0, say") from error
    if device.type == "cpu":
        return torch.device("cpu")
    try:
        probe = torch.ones(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(
            f"{flag}: this PyTorch ({torch.__version__}) finds no device {name}; "
            "use cpu (-gpu -1), or install a PyTorch that was built for it"
        ) from error
    return probe.device


def assign_devices(count: int, device: str | None, ranges: Sequence[str]) -> list[torch.device]:
    """The device of each of `count` layers, from `--device` and `--layerdevices`."""
    if device is None:
        device = "cuda" if not ranges and torch.cuda.is_available() else "cpu"
    devices = [find_device(device, "--device")] * count
    for text in ranges:
        match = re.fullmatch(r"(\d{1,9}),(\d{1,9}),(.+)", text)
        if not match or int(match[1]) > int(match[2]):
            raise UserError(
                f"--layerdevices takes START,END,DEVICE, such as 0,1,cuda:0, not {text}"
            )
        start, end = int(match[1]), int(match[2])
        check_layer_number(end, count, "--layerdevices")
        devices[start : end + 1] = [find_device(match[3], "--layerdevices")] * (end + 1 - start)
    return devices


def check_layer_number(number: int, count: int, flag: str) -> None:
    if not 0 <= number < count:
        raise UserError(f"{flag} names layer {number}, but this model has layers 0 to {count - 1}")
