"""rnnlm train"""

import contextlib
import signal
from collections.abc import Iterator, Sequence

from rnnlm.cli import flags
from rnnlm.training.options import TrainOptions

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def main(arguments: Sequence[str]) -> int:
    given = flags.parse("train", TrainOptions, arguments)
    TrainOptions(**given)  # refuse a bad value before the wait for torch
    from rnnlm.training.loop import train

    with _catching_stop_signals() as received:
        is_finished = train(given, should_stop=lambda: bool(received))
    return 0 if is_finished else 128 + received[0]


@contextlib.contextmanager
def _catching_stop_signals() -> Iterator[list[int]]:
    """A signal asks the run to save and stop. A third one gives up waiting."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) >= 3:
            raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    # One that is ignored, as under nohup, stays ignored.
    wanted = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
