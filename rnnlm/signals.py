"""Ctrl-C and its kin, as requests to save and stop."""

import signal
import threading

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


class StopSignals:
    """A signal asks a running loop to save and stop. A third one gives up waiting."""

    def __init__(self) -> None:
        self._received: list[int] = []

    def should_stop(self) -> bool:
        return bool(self._received)

    @property
    def exit_status(self) -> int:
        """With no signal of its own, a rank was stopped by another's."""
        return 128 + next(iter(self._received), signal.SIGTERM)

    def pass_on(self) -> None:
        """Once the loop has stopped, let the signal do what it would have done."""
        signal.raise_signal(self._received[0])

    def _note(self, number: int, _: object) -> None:
        self._received.append(number)
        if len(self._received) >= 3:
            raise KeyboardInterrupt

    def __enter__(self) -> "StopSignals":
        numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
        if threading.current_thread() is not threading.main_thread():
            numbers = []  # signals go to the main thread only
        # One that is ignored, as under nohup, stays ignored.
        wanted = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._note) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
