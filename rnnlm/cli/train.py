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
    import torch

    from rnnlm.training import loop, team

    # An unused token's momentum fades into denormals, which many processors are slow on. Threads
    # inherit this setting, so it comes before any has started.
    torch.set_flush_denormal(True)
    try:
        with StopSignals() as signals, team.joined(given.get("device") != "cpu") as ranks:
            is_finished = loop.train(given, signals.should_stop, started, ranks)
    finally:
        torch.set_flush_denormal(False)
    return 0 if is_finished else signals.exit_status
