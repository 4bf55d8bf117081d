"""A run's time, and how a run with a budget ends within it."""

import math
import time

from rnnlm.training.batches import Epoch
from rnnlm.training.run import Run
from rnnlm.training.validation import FEWEST_TOKENS

_SECONDS_TO_EXIT = 1.1
# Shares of a time budget: for one validation, and for ending the run until that has been timed.
_VALIDATION_SHARE, _ENDING_SHARE = 0.02, 0.1


class Clock:
    """Keeps a position's `seconds` and `time_share` up to date.

    All ranks read the slowest one's time, so whatever they work out from it, they agree.
    """

    def __init__(self, run: Run, started: float) -> None:
        """A new run pays for its set-up, since `started`. A resumed one goes on where it was."""
        self._run, self._position = run, run.position
        self._budget, position = run.options.time_budget or math.inf, run.position
        self._origin = time.monotonic() - position.seconds if position.seconds else started
        self._fastest_step, self._step_began = math.inf, 0.0
        self.seconds_to_end_epoch: float | None = None

    def now(self) -> float:
        return self._run.team.most(time.monotonic() - self._origin)

    def begin_steps(self) -> None:
        self._step_began = self.now()

    def tick(self, epoch: Epoch, is_whole: bool) -> None:
        """Call when a step has ended. It is not whole if it ran ahead, and was only collected."""
        position, before = self._position, self._position.seconds
        position.seconds = self.now()
        if is_whole or self._fastest_step == math.inf:
            self._fastest_step = min(self._fastest_step, position.seconds - self._step_began)
        self._step_began = position.seconds
        if before:
            passed = position.seconds - before
            available = self._budget - self.seconds_to_end(epoch) - before
            position.time_share += (1 - position.time_share) * passed / max(available, passed, 1e-9)
            if passed >= available:
                position.time_share = 1.0

    @property
    def seconds_left(self) -> float:
        return max(self._budget - self._position.seconds, 0)

    def seconds_to_end(self, epoch: Epoch) -> float:
        """For one more step, validating, saving and leaving."""
        guess = self.validation_size(epoch) * self._seconds_to_score_a_token(epoch)
        guess = min(guess + 5 * self._fastest_step, _ENDING_SHARE * self._budget)
        return (self.seconds_to_end_epoch or guess) + self._fastest_step + _SECONDS_TO_EXIT

    def validation_size(self, epoch: Epoch) -> int:
        size, most = len(self._run.dataset.splits["val"]), self._run.options.max_batches_val
        if most:
            size = min(size, most * epoch.rows_at_once * epoch.length + 1)
        elif budget := self._run.options.time_budget:
            affordable = _VALIDATION_SHARE * budget / self._seconds_to_score_a_token(epoch)
            size = min(size, max(int(affordable), FEWEST_TOKENS))
        return self._position.validation_tokens or size

    def _seconds_to_score_a_token(self, epoch: Epoch) -> float:
        return max(self._fastest_step, 1e-6) / (epoch.rows * epoch.length) / 2
