"""The rates over a run."""

import math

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
