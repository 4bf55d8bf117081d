"""The Python API: `rnnlm.load` and `rnnlm.train`. docs/python.md describes it."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnnlm import checkpoint
from rnnlm.generation.model import Model
from rnnlm.generation.scoring import Score
from rnnlm.options import EngineOptions, pick
from rnnlm.signals import StopSignals

__all__ = ["Model", "Score", "load", "train"]

PathName = str | os.PathLike[str]

# `train` chooses these itself.
_DATASET_FLAGS = {"input", "dataset", "input_h5", "output_h5", "output_json", "quiet"}


def load(
    name: PathName, *, device: str = "cpu", threads: int | None = None,
    skip_unknown: bool = False, backend: str = "auto",
) -> Model:  # fmt: skip
    """Open a checkpoint of rnnlm, pytorch-rnn or torch-rnn."""
    EngineOptions(backend, threads)
    return Model.open(checkpoint.load(os.fspath(name)), device, backend, threads, skip_unknown)


def train(text: PathName | Sequence[PathName], **flags: Any) -> Model:
    """Train on files or folders, and return the best epoch's model.

    `flags` are those of `preprocess` and `train`, with underscores. Ctrl-C saves and raises
    KeyboardInterrupt; the same call with `resume=True` goes on.
    """
    started = time.monotonic()
    from rnnlm.corpus.preprocess import PreprocessOptions, preprocess
    from rnnlm.training.options import TrainOptions

    reading = pick(PreprocessOptions, flags)
    training = pick(TrainOptions, {name: flags[name] for name in flags.keys() - reading.keys()})
    if unknown := flags.keys() - ((reading.keys() | training.keys()) - _DATASET_FLAGS):
        raise TypeError(f"train() got an unexpected keyword argument {min(unknown)!r}")
    name = TrainOptions(**training).checkpoint_name
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    # Beside the checkpoints, since the system's temporary folder is often held in memory.
    with tempfile.TemporaryDirectory(prefix=".dataset", dir=Path(name).parent) as folder:
        dataset = os.path.join(folder, "dataset.h5")
        reading |= {"input": text, "output_h5": dataset}
        preprocess(PreprocessOptions(**reading))
        _train(training | {"input_h5": dataset}, started)
    return load(f"{name}_best", threads=flags.get("threads"))


def _train(flags: dict[str, Any], started: float) -> None:
    """Leaves the caller's random numbers and threads as they were."""
    import torch

    from rnnlm.training import loop

    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), StopSignals() as signals:
            is_finished = loop.train(flags, signals.should_stop, started)
    finally:
        torch.set_num_threads(threads)
    if not is_finished:
        signals.pass_on()
