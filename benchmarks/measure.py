"""Stopwatches for whole processes. rnnlm and its peers are timed by the same ones."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
WARM_UP_STEPS = 3

Command = Sequence[object]


class Figure(NamedTuple):
    value: float
    megabytes: float


def _start(command: Command, stream: str | None, **variables: str) -> subprocess.Popen[bytes]:
    def target(name: str) -> int:
        return subprocess.PIPE if name == stream else subprocess.DEVNULL

    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        stdout=target("stdout"),
        stderr=target("stderr"),
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
    )


def _peak_megabytes(process: subprocess.Popen[bytes]) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"failed: {process.args!r}")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def seconds(command: Command, **variables: str) -> Figure:
    began = time.perf_counter()
    megabytes = _peak_megabytes(_start(command, None, **variables))
    return Figure(time.perf_counter() - began, megabytes)


def training_rate(command: Command, tokens_a_step: int) -> Figure:
    """Tokens a second over all steps after the first few, from when their lines are printed."""
    process = _start(command, "stderr")
    assert process.stderr
    times = [time.perf_counter() for line in process.stderr if b", step " in line]
    megabytes, times = _peak_megabytes(process), times[WARM_UP_STEPS - 1 :]
    return Figure(tokens_a_step * (len(times) - 1) / (times[-1] - times[0]), megabytes)


def writing_rate(command: Command) -> Figure:
    """Bytes a second on standard output, from the first piece to the last."""
    process = _start(command, "stdout")
    assert process.stdout
    pieces = []
    while piece := os.read(process.stdout.fileno(), 1 << 16):
        pieces.append((time.perf_counter(), len(piece)))
    rate = sum(size for _, size in pieces[1:]) / (pieces[-1][0] - pieces[0][0])
    return Figure(rate, _peak_megabytes(process))


def side_by_side(
    ours: Callable[[], Figure], theirs: Callable[[], Figure], rounds: int
) -> tuple[Figure, Figure]:
    """Medians. The two take turns, so that a change in the machine's speed meets both."""
    results = [(ours(), theirs()) for _ in range(rounds)]
    medians = [
        Figure(*map(statistics.median, zip(*side, strict=True)))
        for side in zip(*results, strict=True)
    ]
    return medians[0], medians[1]
