"""Progress through long jobs, on standard error."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


class Progress:
    """Silent for a short job. For a long one, a bar on a terminal and plain lines elsewhere."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done = 0
        self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from tqdm import tqdm

            self._bar = tqdm(
                desc=label, total=total, unit=f" {unit}", unit_scale=True, delay=1, leave=False
            )

    def advance(self, amount: int) -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            of_total = f" of {self._total:,}" if self._total else ""
            log.info("%s: %s%s %s", self._label, f"{self._done:,}", of_total, self._unit)

    def track(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self.advance(len(block))
            yield block

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
