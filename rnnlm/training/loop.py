"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rnnlm.corpus.tokenizer import Tokens
from rnnlm.errors import UserError
from rnnlm.generation.sampling import sample
from rnnlm.generation.scoring import score
from rnnlm.progress import Progress
from rnnlm.training.architecture import SIZE_FLAGS
from rnnlm.training.batches import Epoch
from rnnlm.training.learner import ABSURD_LOSS, Outcome
from rnnlm.training.memory import BATCH_FLAGS
from rnnlm.training.optimizer import learning_rate
from rnnlm.training.report import Report
from rnnlm.training.run import Run, diverged, open_run

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 180
_MAX_SKIPS_IN_A_ROW = 10
_SAMPLE_TOKENS = 200


class _StopError(Exception):
    """Raised only where the run is in a state to be saved."""


def train(flags: Mapping[str, Any], should_stop: Callable[[], bool] = lambda: False) -> bool:
    """Train with these `TrainOptions`. Returns False if `should_stop` cut the run short."""
    try:
        with open_run(flags) as run:
            return _Loop(run, should_stop).finish()
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise UserError(f"out of memory; lower {BATCH_FLAGS}, or {SIZE_FLAGS}") from error


class _Loop:
    def __init__(self, run: Run, should_stop: Callable[[], bool]) -> None:
        self._run, self._should_stop, self._report = run, should_stop, Report(run)
        self._saved_at = time.monotonic()

    def finish(self) -> bool:
        run, position = self._run, self._run.position
        try:
            while position.epoch < run.options.num_epochs and not self._is_out_of_patience():
                epoch = Epoch(run.dataset.splits["train"], run.options, position.epoch)
                self._train(epoch)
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
        log.info("Finished. %s_best is the model of epoch %d.", run.files.name, best)
        return True

    def _train(self, epoch: Epoch) -> None:
        run, options, position = self._run, self._run.options, self._run.position
        run.learner.model.train()
        self._report.begin_epoch(epoch)
        try:
            for batch in epoch.batches(position.step):
                self._check_for_stop()
                rate = learning_rate(options, position.epoch, position.updates)
                outcome = run.learner.step(batch, rate)
                self._record(outcome, position.epoch + position.step / epoch.steps)
                position.step += 1
                self._report.step(outcome.loss, rate)
                if outcome.is_applied and self._is_save_due():
                    self._save()
        finally:
            self._report.close_bar()

    def _record(self, outcome: Outcome, when: float) -> None:
        position, stats = self._run.position, self._run.stats
        if outcome.loss is None:
            return
        if outcome.is_applied:
            position.updates += 1
            position.skipped_in_a_row = 0
            stats.train_loss.append(outcome.loss)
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
        engine, split = run.learner.engine(), run.dataset.splits["val"]
        size = len(split)
        if run.options.max_batches_val:
            size = min(size, run.options.max_batches_val * epoch.rows * epoch.length + 1)
        result = score(engine, vocabulary, self._watched(split.blocks(size), size))
        if result.tokens:
            if not result.loss < ABSURD_LOSS:
                raise diverged(f"the validation loss is {result.loss:.3g}")
            run.stats.val_loss.append(result.loss)
            run.stats.val_loss_i.append(position.epoch)

        position.epoch, position.step, run.learner.carried = position.epoch + 1, 0, None
        self._save()
        no_prompt = np.zeros(0, np.int32)
        text = b"".join(sample(engine, vocabulary, no_prompt, _SAMPLE_TOKENS, 1, run.options.seed))
        self._report.end_epoch(position.epoch - 1, result, text)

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

    def _is_out_of_patience(self) -> bool:
        patience, latest = self._run.options.patience, self._run.position.epoch - 1
        if not patience or latest - self._run.stats.best_epoch(latest) < patience:
            return False
        log.info("Stopping early: no lower validation loss in %d epochs (--patience)", patience)
        return True
