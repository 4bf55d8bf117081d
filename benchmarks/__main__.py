"""Prints a table of rnnlm's speeds as ratios to peers. Run it on an idle machine."""

import argparse
import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure
from benchmarks.measure import ROOT, Figure

TRAIN, SAMPLE = ROOT / "train.py", ROOT / "sample.py"
ONE_STEP = TRAIN, "--num-epochs", 1, "--max-batches", 1, "--device", "cpu"


class Case(NamedTuple):
    work: str
    peer: str
    unit: str
    ours: Callable[[], Figure]
    theirs: Callable[[], Figure]


def training(cell: str, layers: int, width: int, steps: int) -> Case:
    size = len(json.loads(Path("data/tiny-shakespeare.json").read_text())["idx_to_token"])
    ours = (
        TRAIN, "--layer-type", cell, "--num-layers", layers, "--embedding-dim", width,
        "--hidden-dim", width, "--num-epochs", 1, "--max-batches", steps, "--max-batches-val", 1,
        "--device", "cpu", "--checkpoint-name", "timed/run",
    )  # fmt: skip
    theirs = (
        "-m", "benchmarks.yardstick", "--vocabulary", size, "--layers", layers, "--width", width,
        "--batch", 64, "--length", 64, "--steps", steps,
    )  # fmt: skip
    rate = functools.partial(measure.training_rate, tokens_a_step=64 * 64)
    work = f"train {cell}, {layers} x {width}"
    return Case(work, "Y", "tokens/s", lambda: rate(ours), lambda: rate(theirs))


def cases() -> Iterator[Case]:
    for cell in ("GRIDGRU", "LSTM"):
        yield training(cell, 2, 128, steps=80)
        yield training(cell, 3, 512, steps=7)
    yield Case(
        "sample the default model", "--backend reference", "bytes/s",
        lambda: measure.writing_rate([SAMPLE, "--length", 60_000]),
        lambda: measure.writing_rate([SAMPLE, "--length", 3000, "--backend", "reference"]),
    )  # fmt: skip
    yield Case(
        "sample.py, whole process", "import torch", "s",
        lambda: measure.seconds([SAMPLE]), lambda: measure.seconds(["-c", "import torch"]),
    )  # fmt: skip


def compilation_seconds() -> float:
    """What an empty cache adds to a run that trains, validates and samples."""
    cold, warm = (measure.seconds(ONE_STEP, NUMBA_CACHE_DIR="cache").value for _ in range(2))
    return cold - warm


def describe(figure: Figure, unit: str) -> str:
    value = f"{figure.value:.2f}" if unit == "s" else f"{figure.value:,.0f}"
    return f"{value} {unit}, {figure.megabytes:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, help="the corpus (python-docs)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression for the work to time")
    options = parser.parse_args()
    corpus = ["--input", options.input.resolve()] if options.input else ["--dataset", "python-docs"]

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        measure.seconds([ROOT / "preprocess.py", *corpus, "--test-frac", 0])
        measure.seconds(ONE_STEP)
        print("| Work | rnnlm | Peer | Its figure | Ratio |\n| --- | --- | --- | --- | --- |")
        for case in cases():
            if re.search(options.only, case.work):
                ours, theirs = measure.side_by_side(case.ours, case.theirs, options.rounds)
                print(
                    f"| {case.work} | {describe(ours, case.unit)} | {case.peer} "
                    f"| {describe(theirs, case.unit)} | {ours.value / theirs.value:.2f} |",
                    flush=True,
                )
        if re.search(options.only, "compilation"):
            print(f"\nFirst-use compilation: {compilation_seconds():.1f} s")


if __name__ == "__main__":
    main()
