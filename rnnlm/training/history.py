"""How far a run has come, and its losses on the way."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Position:
    epoch: int = 0
    step: int = 0  # the next one of this epoch
    updates: int = 0  # of the weights, in all epochs
    skipped_in_a_row: int = 0
    seconds: float = 0.0  # that the run has taken
    time_share: float = 0.0  # of the time that its budget leaves for steps; at 1 it ends
    validation_tokens: int = 0  # that its budget allows, once known


@dataclass
class Stats:
    """The content of NAME_E_stats.json."""

    train_loss: list[float] = field(default_factory=list)
    train_loss_i: list[float] = field(default_factory=list)
    train_accuracy: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_loss_i: list[int] = field(default_factory=list)
    val_bpc: list[float] = field(default_factory=list)
    val_accuracy: list[float] = field(default_factory=list)

    def best_epoch(self, latest: int) -> int:
        """The first with the lowest validation loss or, with no validation, the latest."""
        return min(zip(self.val_loss, self.val_loss_i, strict=True), default=(0, latest))[1]

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {f"stats.{name}": np.array(values) for name, values in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[Any]]) -> "Stats":
        return cls(**{name: arrays[f"stats.{name}"].tolist() for name in vars(cls())})

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Stats":
        """The losses alone, which pytorch-rnn writes too."""
        lists = {name: list(document[name]) for name in vars(cls()) if "loss" in name}
        for name in ("train_loss", "val_loss"):
            values, times = lists[name], lists[f"{name}_i"]
            if len(values) != len(times) or not all(map(math.isfinite, values + times)):
                raise ValueError(f"{name} is not a finite number for each of {name}_i")
        return cls(**lists)
