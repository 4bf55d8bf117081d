"""How far a run has come, and its losses on the way."""

from dataclasses import dataclass, field


@dataclass
class Position:
    epoch: int = 0
    step: int = 0  # the next one of this epoch
    updates: int = 0  # of the weights, in all epochs
    skipped_in_a_row: int = 0


@dataclass
class Stats:
    """The content of NAME_E_stats.json."""

    train_loss: list[float] = field(default_factory=list)
    train_loss_i: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_loss_i: list[int] = field(default_factory=list)

    def best_epoch(self, latest: int) -> int:
        """The first with the lowest validation loss or, with no validation, the latest."""
        return min(zip(self.val_loss, self.val_loss_i, strict=True), default=(0, latest))[1]
