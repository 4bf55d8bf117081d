"""The training loop."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rnnlm.corpus.tokens import Tokens
from rnnlm.errors import UserError, is_out_of_memory
from rnnlm.generation.engine import Engine
from rnnlm.generation.model import Model
from rnnlm.generation.scoring import Score, score
from rnnlm.progress import Progress
from rnnlm.training.architecture import SIZE_FLAGS
from rnnlm.training.batches import Epoch
from rnnlm.training.learner import ABSURD_LOSS, Outcome
from rnnlm.training.memory import BATCH_FLAGS
from rnnlm.training.report import Report
from rnnlm.training.run import Run, diverged, open_run
from rnnlm.training.schedule import Clock, rate_factor

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 180
_MAX_SKIPS_IN_A_ROW = 10
_SAMPLE_TOKENS = 200
_CHECK_TOKENS = 1000
_SECONDS_TO_EXIT = 1.1
# Shares of a time budget: for one validation, and for ending the run until that has been timed.
_VALIDATION_SHARE, _ENDING_SHARE = 0.02, 0.1


class _StopError(Exception):
    """Raised only where the run is in a state to be saved."""


def train(
    flags: Mapping[str, Any], should_stop: Callable[[], bool] = lambda: False,
    started: float | None = None,
) -> bool:  # fmt: skip
    """Train with these `TrainOptions`. Returns False if `should_stop` cut the run short.

    A time budget counts from `started`, on the clock of `time.monotonic`, or else from now.
    """
    started = time.monotonic() if started is None else started
    try:
        with open_run(flags, should_stop) as run, contextlib.closing(Report(run)) as report:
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
        self._clock = Clock(run.options.time_budget, run.position, started)
        self._saved_at = time.monotonic()
        self._fastest_step = math.inf
        self._seconds_to_end_epoch: float | None = None

    def finish(self) -> bool:
        run, position = self._run, self._run.position
        updates_before = position.updates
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
        if position.updates == updates_before:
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
        for batch in epoch.batches(position.step):
            if position.time_share >= 1:
                break
            self._check_for_stop()
            began, factor = time.monotonic(), rate_factor(options, position, epoch.steps)
            outcome = run.learner.step(batch, epoch.rows_at_once, factor)
            self._fastest_step = min(self._fastest_step, time.monotonic() - began)
            self._record(outcome, position.epoch + position.step / epoch.steps)
            position.step += 1
            self._clock.tick(self._seconds_to_end(epoch))
            self._report.step(outcome, factor * options.learning_rate, self._clock.seconds_left)
            if outcome.is_applied and self._is_save_due():
                self._save()
        self._report.close_bar()

    def _seconds_to_end(self, epoch: Epoch) -> float:
        guess = self._validation_size(epoch) * self._seconds_to_score_a_token(epoch)
        guess = min(guess + 5 * self._fastest_step, _ENDING_SHARE * self._clock.budget)
        return (self._seconds_to_end_epoch or guess) + self._fastest_step + _SECONDS_TO_EXIT

    def _seconds_to_score_a_token(self, epoch: Epoch) -> float:
        return self._fastest_step / (epoch.rows * epoch.length) / 2

    def _is_about_to_end(self, epoch: Epoch) -> bool:
        """If so, validating now and again at the end would take the time of the last steps."""
        position = self._run.position
        goes_on = position.time_share < 1 and position.epoch + 1 < self._run.options.num_epochs
        return goes_on and self._clock.seconds_left < 2 * self._seconds_to_end(epoch)

    def _next_epoch(self) -> None:
        position = self._run.position
        position.epoch, position.step, self._run.learner.carried = position.epoch + 1, 0, None

    def _record(self, outcome: Outcome, when: float) -> None:
        position, stats = self._run.position, self._run.stats
        if outcome.loss is None:
            return
        if outcome.is_applied:
            position.updates += 1
            position.skipped_in_a_row = 0
            stats.train_loss.append(outcome.loss)
            stats.train_accuracy.append(outcome.accuracy)
            stats.train_loss_i.append(when)
            return
        cause = "a gradient is not finite"
        if not outcome.loss < ABSURD_LOSS:
            cause = f"the loss is {outcome.loss:.3g}"
        log.warning("Skipped step %d of epoch %d: %s", position.step + 1, position.epoch, cause)
        position.skipped_in_a_row += 1
        if position.skipped_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            raise diverged(f"{cause}, and {_MAX_SKIPS_IN_A_ROW} steps in a row were skipped")

    def _validate_and_save(self, epoch: Epoch) -> None:
        run, position, vocabulary = self._run, self._run.position, self._run.dataset.vocabulary
        run.learner.model.eval()
        began, engine, size = time.monotonic(), run.learner.engine(), self._validation_size(epoch)
        if run.options.time_budget and not position.validation_tokens:
            position.validation_tokens = size  # so that all epochs are scored on the same text
            if size < len(run.dataset.splits["val"]):
                log.info("Validating on the first %s tokens, to keep to the budget", f"{size:,}")
        result = score(
            engine, vocabulary, self._watched(run.dataset.splits["val"].blocks(size), size)
        )
        loss = (result if result.tokens else self._score_some_training_text(engine)).loss
        if not loss < ABSURD_LOSS:
            raise diverged(f"the loss after the epoch is {loss:.3g}")
        if result.tokens:
            run.stats.val_loss.append(result.loss)
            run.stats.val_loss_i.append(position.epoch)
            run.stats.val_bpc.append(result.bits_per_character)
            run.stats.val_accuracy.append(result.accuracy)

        self._next_epoch()
        self._save()
        text = Model(run.checkpoint(), engine).generate(
            length=_SAMPLE_TOKENS, seed=run.options.seed
        )
        self._report.end_epoch(position.epoch - 1, result, text)
        self._seconds_to_end_epoch = time.monotonic() - began

    def _validation_size(self, epoch: Epoch) -> int:
        size, most = len(self._run.dataset.splits["val"]), self._run.options.max_batches_val
        if most:
            size = min(size, most * epoch.rows_at_once * epoch.length + 1)
        elif budget := self._run.options.time_budget:
            affordable = _VALIDATION_SHARE * budget / self._seconds_to_score_a_token(epoch)
            size = min(size, max(int(affordable), _CHECK_TOKENS))
        return self._run.position.validation_tokens or size

    def _score_some_training_text(self, engine: Engine) -> Score:
        blocks = self._run.dataset.splits["train"].blocks(_CHECK_TOKENS)
        return score(engine, self._run.dataset.vocabulary, (Tokens(ids) for ids, _ in blocks))

    def _watched(self, blocks: Iterable[Tokens], size: int) -> Iterator[Tokens]:
        with Progress("Validating", size, "tokens") as progress:
            for block in blocks:
                self._check_for_stop()
                yield block
                progress.advance(len(block.ids))

    def _check_for_stop(self) -> None:
        if self._should_stop():
            raise _StopError

    def _is_save_due(self) -> bool:
        every = self._run.options.checkpoint_every
        if every and self._run.position.updates % every == 0:
            return True
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def _save(self) -> None:
        self._run.save()
        self._saved_at = time.monotonic()

    def _is_finished(self) -> bool:
        position = self._run.position
        if position.step:
            return False
        if position.epoch >= self._run.options.num_epochs or position.time_share >= 1:
            return True
        patience, latest = self._run.options.patience, self._run.position.epoch - 1
        if not patience or latest - self._run.stats.best_epoch(latest) < patience:
            return False
        log.info("Stopping early: no lower validation loss in %d epochs (--patience)", patience)
        return True
