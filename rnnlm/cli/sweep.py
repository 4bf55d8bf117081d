"""rnnlm sweep"""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rnnlm.cli import flags
from rnnlm.errors import UserError
from rnnlm.options import POSITIVE, as_flags, flag_name, option
from rnnlm.signals import StopSignals
from rnnlm.training.options import TrainOptions
from rnnlm.training.sweep import Range, Sweep, Trial

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepOptions(TrainOptions):
    """Train with each combination of the --vary values, and rank the runs."""

    checkpoint_name: str = option("models/sweep", "the sweep's folder")
    vary: tuple[str, ...] = option((), "FLAG=A,B,C or, with --trials, FLAG=LOW..HIGH")
    trials: int | None = option(None, "search with Optuna, in place of the whole grid", POSITIVE)
    repeats: int = option(1, "runs of each trial, with seeds from --seed up", POSITIVE)


def main(arguments: Sequence[str]) -> int:
    given = flags.parse("sweep", SweepOptions, arguments)
    options = SweepOptions(**given)
    own = "checkpoint_name", "resume", "vary", "trials", "repeats"
    fixed = {name: value for name, value in given.items() if name not in own}
    dimensions = list(map(_dimension, options.vary))
    space = dict(dimensions)
    if not space:
        raise UserError("say what to compare, such as --vary hidden-dim=64,128")
    names = [*fixed, *own, *(name for name, _ in dimensions)]
    if twice := [name for name in space if names.count(name) > 1]:
        raise UserError(
            f"{flag_name(twice[0])} is set twice; give it in one --vary, and not as a flag"
        )
    if not options.trials and any(isinstance(values, Range) for values in space.values()):
        raise UserError("a range needs a search; add --trials N, or list the values")

    sweep = Sweep(Path(options.checkpoint_name), fixed, space, options.repeats)
    with StopSignals() as signals:
        is_finished = sweep.run(options.trials, signals.should_stop)
    if is_finished and all(trial.failure for trial in sweep.trials):
        raise UserError(f"every trial failed: {sweep.trials[0].failure}")
    _print_table(sweep.trials)
    if not is_finished:
        log.info("Stopped and saved. The same command continues the sweep.")
    return 0 if is_finished else signals.exit_status


def _dimension(text: str) -> tuple[str, list[Any] | Range]:
    flag, _, listed = text.partition("=")
    if not listed:
        raise UserError(f"--vary takes FLAG=A,B,C or FLAG=LOW..HIGH, not {text}")
    low, dots, high = listed.partition("..")
    is_range = bool(dots) and low[-1:].isdigit()
    values = []
    for value in [low, high] if is_range else listed.split(";" if ";" in listed else ","):
        parsed = flags.parse("sweep", TrainOptions, [f"--{flag.lstrip('-')}={value}"])
        (name,) = parsed
        values.append(getattr(TrainOptions(**parsed), name))
    if not is_range:
        return name, values
    if type(values[0]) not in (int, float) or values[0] >= values[1]:
        raise UserError(f"--vary {text} is not a range of numbers from low to high")
    return name, Range(*values)


def _print_table(trials: list[Trial]) -> None:
    rows = [["rank", "bits/char", "+-", "loss", "runs", "flags", "best model"]]
    finished = [trial for trial in trials if trial.results or trial.failure]
    for rank, trial in enumerate(sorted(finished, key=lambda trial: trial.rank_key), 1):
        if trial.failure:
            rows.append([str(rank), "failed", "", "", "", as_flags(trial.flags), trial.failure])
            continue
        bits, losses, _ = zip(*trial.results, strict=True)
        spread = f"{statistics.stdev(bits):.4f}" if len(bits) > 1 else ""
        rows.append([
            str(rank), f"{trial.rank_key:.4f}", spread, f"{statistics.fmean(losses):.4f}",
            str(len(bits)), as_flags(trial.flags), min(trial.results).name,
        ])  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if finished else ():
        print("  ".join(map(str.ljust, row, widths)).rstrip())
