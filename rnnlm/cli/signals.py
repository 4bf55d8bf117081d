"""Ctrl-C and its kin, as requests to save and stop."""

import signal

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


class StopSignals:
    """A signal asks a running loop to save and stop. During set-up, or thrice, it ends all."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._is_running = False

    def should_stop(self) -> bool:
        self._is_running = True
        return bool(self._received)

    @property
    def exit_status(self) -> int:
        return 128 + self._received[0]

    def _note(self, number: int, _: object) -> None:
        self._received.append(number)
        if not self._is_running or len(self._received) >= 3:
            raise KeyboardInterrupt

    def __enter__(self) -> "StopSignals":
        numbers = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
        # One that is ignored, as under nohup, stays ignored.
        wanted = [n for n in numbers if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
        self._previous = {number: signal.signal(number, self._note) for number in wanted}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
