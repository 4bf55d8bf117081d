"""What a run prints: progress on standard error, and each epoch's results on standard output."""

import collections
import logging
import math
import sys
import time

from tqdm import tqdm

from rnnlm.corpus.text import to_bytes
from rnnlm.generation.scoring import Score
from rnnlm.nn.model import device_of
from rnnlm.training.batches import Epoch
from rnnlm.training.board import Board
from rnnlm.training.learner import Outcome
from rnnlm.training.run import Run

log = logging.getLogger(__name__)

_RECENT_STEPS = 50


class Report:
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._bar: tqdm | None = None
        self._shape: tuple[tuple[int, int], bool] | None = None
        self._times: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self._losses: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        options, model = run.options, run.learner.model
        self._board = Board(
            options.tensorboard if run.team.leads else None, run.files.name, run.position.updates
        )
        log.info(
            "%s, %d x %d, %s parameters, on %s; %s training tokens of %s kinds; seed %d",
            options.layer_type, options.num_layers, options.hidden_dim,
            f"{sum(parameter.numel() for parameter in model.parameters()):,}",
            " and ".join(dict.fromkeys(str(device_of(layer)) for layer in model.layers))
            + f" x {run.team.size} ranks" * (run.team.size > 1),
            f"{len(run.dataset.splits['train']):,}", f"{len(run.dataset.vocabulary):,}",
            options.seed,
        )  # fmt: skip

    def begin_epoch(self, epoch: Epoch) -> None:
        self._epoch, position = epoch, self._run.position
        shape = epoch.length, epoch.rows
        is_short = shape != epoch.wanted
        if is_short and self._shape != (epoch.wanted, True):
            log.info("The text is short: shrank the batch to %d rows of %d tokens", *shape[::-1])
        elif self._shape and self._shape[0] != epoch.wanted:
            log.info("Doubled the length: the batch is now %d rows of %d tokens", *shape[::-1])
        was_short = self._shape == (epoch.wanted, True)
        self._shape = epoch.wanted, is_short or was_short
        self._times.clear()
        self._times.append(time.perf_counter())
        if sys.stderr.isatty() and self._run.team.leads:
            self._bar = tqdm(
                desc=f"epoch {position.epoch}", total=epoch.steps, initial=position.step,
                leave=False, dynamic_ncols=True, bar_format="{desc} |{bar}| {n}/{total}{postfix}",
            )  # fmt: skip

    def step(self, outcome: Outcome, number: int, factor: float, seconds_left: float) -> None:
        """`number` counts from 1."""
        options, position, epoch = self._run.options, self._run.position, self._epoch
        rate = factor * options.learning_rate
        self._times.append(time.perf_counter())
        seconds = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        steps_left = (options.num_epochs - position.epoch) * epoch.steps - number
        loss = outcome.loss
        if loss is not None and outcome.is_applied:
            self._board.add(
                position.updates, train_loss=loss, train_accuracy=outcome.accuracy, train_rate=rate
            )
        if loss is not None and math.isfinite(loss):
            self._losses.append(loss)
        if self._bar is not None and self._losses:
            loss = sum(self._losses) / len(self._losses)
        status = (
            f"{'all masked' if loss is None else f'loss {loss:.4f}'}, lr {rate:.2e}, "
            f"{epoch.length * epoch.rows / seconds:,.0f} tokens/s, "
            f"{tqdm.format_interval(min(steps_left * seconds, seconds_left))} left"
        )
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif options.print_every and number % options.print_every == 0:
            log.info("epoch %d, step %d/%d, %s", position.epoch, number, epoch.steps, status)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def close(self) -> None:
        self.close_bar()
        self._board.close()

    def end_epoch(self, number: int, score: Score, sample: str) -> None:
        if not self._run.team.leads:
            return
        result = "no validation text"
        if score.tokens:
            result = f"val loss {score.loss:.4f} nats, {score.bits_per_character:.4f} bits/char"
            self._board.add(
                self._run.position.updates, val_loss=score.loss, val_accuracy=score.accuracy,
                val_bits_per_character=score.bits_per_character,
            )  # fmt: skip
        print(f"epoch {number}: {result}, saved {self._run.files.name}_{number}")
        lines = to_bytes(sample).decode(errors="replace").strip("\n").splitlines()
        print("".join(f"  | {line}\n" for line in lines), flush=True)
