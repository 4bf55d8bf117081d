"""The rates over a run, and the clock of a run that has a time budget."""

import math
import time

from rnnlm.training.history import Position
from rnnlm.training.options import TrainOptions


def rate_factor(options: TrainOptions, position: Position, steps_in_epoch: int) -> float:
    """What the rates are multiplied by. The run ends with its epochs or its time, if sooner."""
    warmed = min(position.updates / options.warmup_iters, 1) if options.warmup_iters else 1
    done = (position.epoch + position.step / steps_in_epoch) / options.num_epochs
    left = min(max(1 - max(done, position.time_share), 0) / options.decay_fraction, 1)
    if options.schedule == "step":
        decay = options.lrdecay_factor ** min(position.epoch // options.lrdecay_every, 1000)
    else:
        decay = left if options.schedule == "linear" else (1 - math.cos(math.pi * left)) / 2
    return decay * (0.1 + 0.9 * warmed)


class Clock:
    """Keeps a position's `seconds` and `time_share` up to date."""

    def __init__(self, budget: float | None, position: Position, started: float) -> None:
        """A new run pays for its set-up, since `started`. A resumed one goes on where it was."""
        self.budget, self._position = budget or math.inf, position
        self._origin = time.monotonic() - position.seconds if position.seconds else started

    def tick(self, reserve: float) -> None:
        """Call after each step. `reserve` is the time that ending the run will take."""
        position, before = self._position, self._position.seconds
        position.seconds = time.monotonic() - self._origin
        if before:
            passed = position.seconds - before
            available = self.budget - reserve - before
            position.time_share += (1 - position.time_share) * passed / max(available, passed, 1e-9)
            if passed >= available:
                position.time_share = 1.0

    @property
    def seconds_left(self) -> float:
        return max(self.budget - self._position.seconds, 0)
