"""Trains many runs that differ in some flags, and ranks them. Run again, it carries on."""

import contextlib
import itertools
import json
import logging
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rnnlm import extras, files
from rnnlm.checkpoint import RESUME_SUFFIX, bundle
from rnnlm.corpus.dataset import open_dataset
from rnnlm.errors import UserError
from rnnlm.options import as_flags, flag_name
from rnnlm.training.history import Stats
from rnnlm.training.loop import train
from rnnlm.training.options import CHANGEABLE, TrainOptions
from rnnlm.training.run_files import RunFiles

log = logging.getLogger(__name__)

MAX_TRIALS = 10_000


class Range(NamedTuple):
    low: float
    high: float


Space = Mapping[str, list[Any] | Range]


class Result(NamedTuple):
    """Of a run's best epoch."""

    bits_per_character: float
    loss: float
    name: str


@dataclass
class Trial:
    flags: dict[str, Any]
    results: list[Result] = field(default_factory=list)
    dataset: str = ""  # its digest, once a run has begun
    failure: str = ""

    @property
    def rank_key(self) -> float:
        """Bits a character, which datasets with different tokens share."""
        if self.failure or not self.results:
            return math.inf
        return statistics.fmean(result.bits_per_character for result in self.results)


class Sweep:
    """`folder/sweep.json` holds the trials so far. Each run keeps its files in a folder below."""

    def __init__(self, folder: Path, fixed: Mapping[str, Any], space: Space, repeats: int) -> None:
        self._folder, self._fixed, self._space, self._repeats = folder, fixed, space, repeats
        self._path = folder / "sweep.json"
        free = CHANGEABLE - {"num_epochs", "patience"}  # those two change a trial's result
        binding = {name: value for name, value in fixed.items() if name not in free}
        varied = {name: {"varied": values} for name, values in space.items()}
        self._definition = json.loads(json.dumps(binding | varied))
        self._known: list[Trial] = []
        self.trials: list[Trial] = []

    def run(self, search_trials: int | None, should_stop: Callable[[], bool]) -> bool:
        """The whole grid, or that many trials of a search. Returns False if it was stopped."""
        count = search_trials or math.prod(map(len, self._space.values()))
        if count > MAX_TRIALS:
            raise UserError(
                f"a sweep has at most {MAX_TRIALS:,} trials; give --trials a lower number"
            )
        with RunFiles(str(self._folder / "sweep")).locked():
            self._load()
            for number, flags in enumerate(self._search(count) if search_trials else self._grid()):
                trial = self._trial_with(flags)
                if trial not in self.trials:
                    self.trials.append(trial)
                done = " (done)" * (len(trial.results) >= self._repeats)
                log.info("Trial %d of %d: %s%s", number + 1, count, as_flags(flags), done)
                if not self._complete(trial, should_stop):
                    return False
        return True

    def _grid(self) -> Iterator[dict[str, Any]]:
        for values in itertools.product(*self._space.values()):
            yield dict(zip(self._space, values, strict=True))

    def _search(self, count: int) -> Iterator[dict[str, Any]]:
        """Optuna proposes from the results so far, with a fixed seed, so a rerun retraces it."""
        optuna = extras.require("optuna", "a search with --trials")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        for _ in range(count):
            proposal = study.ask()
            flags = {name: _suggest(proposal, name, values) for name, values in self._space.items()}
            yield flags
            study.tell(proposal, self._trial_with(flags).rank_key)

    def _trial_with(self, flags: dict[str, Any]) -> Trial:
        flags = json.loads(json.dumps(flags))
        if not any(trial.flags == flags for trial in self._known):
            self._known.append(Trial(flags))
            self._save()
        return next(trial for trial in self._known if trial.flags == flags)

    def _complete(self, trial: Trial, should_stop: Callable[[], bool]) -> bool:
        try:
            dataset = _dataset_digest(TrainOptions(**{**self._fixed, **trial.flags}))
        except UserError as error:
            trial.failure = str(error)
            return True
        if trial.dataset not in ("", dataset):
            raise UserError(
                f"the dataset has changed since the sweep in {self._folder} began; restore it, or "
                "change --checkpoint-name"
            )
        trial.dataset = dataset
        self._save()
        while len(trial.results) < self._repeats and not trial.failure:
            flags = {"keep_last": 1, "seed": 1, **self._fixed, **trial.flags}
            flags["seed"] += len(trial.results)
            name = f"trial{self._known.index(trial) + 1}-seed{flags['seed']}"
            run = RunFiles(str(self._folder / name / name))
            flags |= {"checkpoint_name": run.name, "resume": run.resume_path.exists()}
            try:
                with _logging_to(run.folder / "log.txt"):
                    if not train(flags, should_stop):
                        return False
                trial.results.append(_best_result(run))
            except UserError as error:  # not saved: the next sweep tries again
                trial.failure = str(error)
            self._save()
        return True

    def _load(self) -> None:
        # Until a run has begun, the flags may still be corrected.
        if not (self._path.exists() and any(self._folder.glob(f"trial*/*{RESUME_SUFFIX}"))):
            return
        document = files.read_json(self._path)
        with files.parsing(self._path):
            before, now = document["definition"], self._definition
            if changed := [name for name in before | now if before.get(name) != now.get(name)]:
                raise UserError(
                    f"{self._folder} holds a sweep with another {flag_name(changed[0])}; "
                    "repeat its flags to continue it, "
                    "or change --checkpoint-name"
                )
            for entry in document["trials"]:
                results = [Result(float(a), float(b), str(c)) for a, b, c in entry["results"]]
                self._known.append(Trial(dict(entry["flags"]), results, entry["dataset"]))

    def _save(self) -> None:
        trials = [
            {"flags": trial.flags, "results": trial.results, "dataset": trial.dataset}
            for trial in self._known
        ]
        files.write_json(self._path, {"definition": self._definition, "trials": trials})


def _suggest(proposal: Any, name: str, values: list[Any] | Range) -> Any:
    if not isinstance(values, Range):
        return values[proposal.suggest_categorical(name, list(range(len(values))))]
    is_wide = values.low > 0 and values.high >= 10 * values.low
    if isinstance(values.low, int):
        return proposal.suggest_int(name, *values, log=is_wide)
    rounded = float(f"{proposal.suggest_float(name, *values, log=is_wide):.3g}")
    return min(max(rounded, values.low), values.high)


def _dataset_digest(options: TrainOptions) -> str:
    with open_dataset(options.input_h5, options.input_json, options.use_masks) as dataset:
        if len(dataset.splits["val"]) < 2:
            raise UserError("a sweep needs a validation split; preprocess with --val-frac above 0")
        return dataset.digest


def _best_result(run: RunFiles) -> Result:
    stats = Stats.from_arrays(bundle.read(run.resume_path).arrays)
    if not stats.val_loss:
        raise UserError("the masks hide all the validation text")
    return Result(*min(zip(stats.val_bpc, stats.val_loss, strict=True)), f"{run.name}_best")


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        path.open("a", encoding="utf-8", errors="replace") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        yield
