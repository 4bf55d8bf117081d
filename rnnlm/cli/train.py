"""rnnlm train"""

import time
from collections.abc import Sequence

from rnnlm.cli import flags
from rnnlm.signals import StopSignals
from rnnlm.training.options import TrainOptions


def main(arguments: Sequence[str]) -> int:
    started = time.monotonic()
    given = flags.parse("train", TrainOptions, arguments)
    TrainOptions(**given)  # refuse a bad value before the wait for torch
    from rnnlm.training.loop import train

    with StopSignals() as signals:
        is_finished = train(given, signals.should_stop, started)
    return 0 if is_finished else signals.exit_status
