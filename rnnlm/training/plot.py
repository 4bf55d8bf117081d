"""Draws runs' losses."""

import glob
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rnnlm import extras, files
from rnnlm.checkpoint import RESUME_SUFFIX, bundle
from rnnlm.errors import UserError
from rnnlm.training.history import Stats

_POINTS = 300


def read_stats(name: str) -> Stats:
    """Of a run, up to its last save; or of one of its checkpoints, or a stats file."""
    stem = name.removesuffix(".json").removesuffix("_stats")
    if (path := Path(name + RESUME_SUFFIX)).is_file():
        return Stats.from_arrays(bundle.read(path).arrays)
    if not (path := Path(f"{stem}_stats.json")).is_file():
        pattern = re.compile(rf"{re.escape(Path(stem).name)}_(\d+)_stats\.json")
        found = map(Path, glob.glob(f"{glob.escape(stem)}_*_stats.json"))
        epochs = {int(match[1]): path for path in found if (match := pattern.fullmatch(path.name))}
        if not epochs and stem.endswith("_best"):
            return read_stats(stem.removesuffix("_best"))
        if not epochs:
            raise UserError(f"there is no run named {name}; give its --checkpoint-name")
        path = epochs[max(epochs)]
    with files.parsing(path):
        return Stats.from_json(files.read_json(path))


def _end(starts: list[float]) -> float:
    """When the last of the steps ended."""
    return 2 * starts[-1] - starts[-2] if len(starts) > 1 else starts[-1] + 1


def _runs_in(name: str) -> list[str]:
    """A folder stands for the runs in it, or in a sweep's folders below it."""
    paths = (path for depth in ("*", "trial*/*") for path in Path(name).glob(depth + RESUME_SUFFIX))
    return sorted(str(path).removesuffix(RESUME_SUFFIX) for path in paths) or [name]


def draw(names: Sequence[str], output: Path) -> None:
    runs = {run: read_stats(run) for name in names for run in _runs_in(name)}
    figure = extras.require("matplotlib.figure", "plot").Figure((9, 5), 120, layout="constrained")
    axes, lines, labels, settled = figure.subplots(), [], [], []
    for number, (name, stats) in enumerate(runs.items()):
        if not stats.train_loss:
            continue
        count = min(_POINTS, len(stats.train_loss))
        when, loss = (
            [part.mean() for part in np.array_split(values, count)]
            for values in (stats.train_loss_i, stats.train_loss)
        )
        colour = f"C{number}"
        lines += axes.plot(when, loss, color=colour, alpha=0.45, linewidth=1)
        labels.append(f"{name}: training")
        settled += [*loss[count // 20 :], *stats.val_loss]
        if stats.val_loss:
            # Validation comes at the end of an epoch, which a time budget may cut short.
            ends = np.minimum(np.add(stats.val_loss_i, 1), _end(stats.train_loss_i))
            lines += axes.plot(ends, stats.val_loss, "o-", color=colour, markersize=4)
            labels.append(f"{name}: validation, best {min(stats.val_loss):.4f}")

    if not settled:
        raise UserError(f"{names[0]} has saved no losses yet; try again after its first save")
    # The first steps are far above the rest, and would flatten what matters.
    margin = 0.05 * (max(settled) - min(settled)) + 0.01
    limits = min(settled) - margin, max(settled) + margin
    axes.set(xlabel="epochs", ylabel="loss (nats a token)", ylim=limits)
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, labels, loc="upper right").get_texts():
        text.set_parse_math(False)
    output.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(output) as (partial,), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(partial, format=output.suffix[1:].lower())
