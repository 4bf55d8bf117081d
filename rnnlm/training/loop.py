"""The training loop."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rnnlm.errors import UserError, is_out_of_memory
from rnnlm.generation.model import Model
from rnnlm.training import validation
from rnnlm.training.architecture import SIZE_FLAGS
from rnnlm.training.batches import Epoch
from rnnlm.training.clock import Clock
from rnnlm.training.learner import ABSURD_LOSS, Outcome
from rnnlm.training.memory import BATCH_FLAGS
from rnnlm.training.report import Report
from rnnlm.training.run import Run, diverged, open_run
from rnnlm.training.schedule import rate_factor
from rnnlm.training.team import ALONE, Team

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 180
_MAX_SKIPS_IN_A_ROW = 10
_SAMPLE_TOKENS = 200


class _StopError(Exception):
    """Raised only where the run is in a state to be saved."""


class _Step(NamedTuple):
    """One that has been started."""

    outcome: Callable[[], Outcome]
    number: int
    rate_factor: float


def train(
    flags: Mapping[str, Any], should_stop: Callable[[], bool] = lambda: False,
    started: float | None = None, team: Team = ALONE,
) -> bool:  # fmt: skip
    """Train with these `TrainOptions`. Returns False if `should_stop` cut the run short.

    A time budget counts from `started`, on the clock of `time.monotonic`, or else from now.
    """
    started = time.monotonic() if started is None else started
    try:
        with open_run(flags, should_stop, team) as run, contextlib.closing(Report(run)) as report:
            return _Loop(run, report, should_stop, started).finish()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"out of memory; lower {BATCH_FLAGS}, or {SIZE_FLAGS}") from error


class _Loop:
    def __init__(
        self, run: Run, report: Report, should_stop: Callable[[], bool], started: float
    ) -> None:
        self._run, self._should_stop, self._report = run, should_stop, report
        self._clock = Clock(run, started)
        self._saved_at = self._clock.now()
        self._unread: collections.deque[_Step] = collections.deque()

    def finish(self) -> bool:
        run, position = self._run, self._run.position
        epoch_before = position.epoch
        try:
            while not self._is_finished():
                epoch = Epoch(run.dataset.splits["train"], run.options, position.epoch)
                self._train(epoch)
                if self._is_about_to_end(epoch):
                    self._next_epoch()
                else:
                    self._validate_and_save(epoch)
        except _StopError:
            self._save()
            log.info(
                "Stopped and saved at epoch %d, step %d. "
                "Continue with: --resume --checkpoint-name %s",
                position.epoch, position.step, run.files.name,
            )  # fmt: skip
            return False
        best = run.stats.best_epoch(position.epoch - 1)
        if position.epoch == epoch_before:
            spent = position.time_share >= 1
            way = "its time is spent; go on with --load-model" if spent else "raise --num-epochs"
            log.info("Nothing was left to train: %s.", way)
        elif position.time_share >= 1 and position.updates < run.options.warmup_iters:
            log.warning("The time ran out during the warm-up; raise --time-budget.")
        log.info("Finished. %s_best is the model of epoch %d.", run.files.name, best)
        return True

    def _train(self, epoch: Epoch) -> None:
        run, options, position = self._run, self._run.options, self._run.position
        run.learner.model.train()
        self._report.begin_epoch(epoch)
        self._clock.begin_steps()
        try:
            for batch in epoch.batches(position.step):
                if position.time_share >= 1:
                    break
                self._check_for_stop()
                ahead = dataclasses.replace(position, updates=position.updates + len(self._unread))
                factor = rate_factor(options, ahead, epoch.steps)
                outcome = run.learner.step(batch, epoch.rows_at_once, factor)
                self._unread.append(_Step(outcome, position.step, factor))
                position.step += 1
                self._read_steps(epoch, leaving=run.learner.steps_ahead)
                if self._is_save_due(ahead.updates):
                    self._read_steps(epoch)
                    self._save()
        except _StopError:
            self._read_steps(epoch)
            raise
        self._read_steps(epoch)
        self._report.close_bar()

    def _read_steps(self, epoch: Epoch, leaving: int = 0) -> None:
        """Wait for steps to end. A GPU is left one to go on with."""
        while len(self._unread) > leaving:
            step = self._unread.popleft()
            outcome = step.outcome()
            self._record(outcome, step.number, epoch)
            self._clock.tick(epoch, is_whole=leaving == self._run.learner.steps_ahead)
            self._report.step(outcome, step.number + 1, step.rate_factor, self._clock.seconds_left)

    def _is_about_to_end(self, epoch: Epoch) -> bool:
        """If so, validating now and again at the end would take the time of the last steps."""
        position = self._run.position
        goes_on = position.time_share < 1 and position.epoch + 1 < self._run.options.num_epochs
        return goes_on and self._clock.seconds_left < 2 * self._clock.seconds_to_end(epoch)

    def _next_epoch(self) -> None:
        position = self._run.position
        position.epoch, position.step, self._run.learner.carried = position.epoch + 1, 0, None

    def _record(self, outcome: Outcome, step: int, epoch: Epoch) -> None:
        position, stats = self._run.position, self._run.stats
        if outcome.loss is None:
            return
        if outcome.is_applied:
            position.updates += 1
            position.skipped_in_a_row = 0
            stats.train_loss.append(outcome.loss)
            stats.train_accuracy.append(outcome.accuracy)
            stats.train_loss_i.append(position.epoch + step / epoch.steps)
            return
        cause = "a gradient is not finite"
        if not outcome.loss < ABSURD_LOSS:
            cause = f"the loss is {outcome.loss:.3g}"
        log.warning("Skipped step %d of epoch %d: %s", step + 1, position.epoch, cause)
        position.skipped_in_a_row += 1
        if position.skipped_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise diverged(f"{cause}, and {_MAX_SKIPS_IN_A_ROW} steps in a row were skipped")

    def _validate_and_save(self, epoch: Epoch) -> None:
        run, position = self._run, self._run.position
        began, size = self._clock.now(), self._clock.validation_size(epoch)
        if run.options.time_budget and not position.validation_tokens:
            position.validation_tokens = size  # so that all epochs are scored on the same text
            if size < len(run.dataset.splits["val"]):
                log.info("Validating on the first %s tokens, to keep to the budget", f"{size:,}")
        # Ranks have different numbers of blocks, so they cannot agree to stop between them.
        watch = self._check_for_stop if run.team.size == 1 else lambda: None
        model = Model(run.checkpoint(), run.learner.engine())
        result = validation.validate(model.engine, run.dataset, size, run.team, watch)
        loss = result.loss
        if not result.tokens:
            loss = validation.score_some_training_text(model.engine, run.dataset).loss
        if not loss < ABSURD_LOSS:
            raise diverged(f"the loss after the epoch is {loss:.3g}")
        if result.tokens:
            run.stats.val_loss.append(result.loss)
            run.stats.val_loss_i.append(position.epoch)
            run.stats.val_bpc.append(result.bits_per_character)
            run.stats.val_accuracy.append(result.accuracy)

        sample = model.generate(length=_SAMPLE_TOKENS, seed=run.options.seed)
        del model  # and its packed weights, before saving takes memory of its own
        self._next_epoch()
        self._save()
        self._report.end_epoch(position.epoch - 1, result, sample)
        self._clock.seconds_to_end_epoch = self._clock.now() - began

    def _check_for_stop(self) -> None:
        if self._run.team.most(self._should_stop()):
            raise _StopError

    def _is_save_due(self, updates_before: int) -> bool:
        position, every = self._run.position, self._run.options.checkpoint_every
        updates = position.updates + len(self._unread)
        is_counted = bool(every) and updates % every == 0
        is_late = position.seconds - self._saved_at >= SECONDS_BETWEEN_SAVES
        return updates > updates_before and (is_counted or is_late)

    def _save(self) -> None:
        self._run.save()
        self._saved_at = self._clock.now()

    def _is_finished(self) -> bool:
        position = self._run.position
        if position.step:
            return False
        if position.epoch >= self._run.options.num_epochs or position.time_share >= 1:
            return True
        patience, latest = self._run.options.patience, max(self._run.stats.val_loss_i, default=0)
        if not patience or latest - self._run.stats.best_epoch(latest) < patience:
            return False
        log.info("Stopping early: no lower validation loss in %d epochs (--patience)", patience)
        return True
