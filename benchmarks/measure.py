"""Stopwatches for whole processes. rnnlm and its peers are timed by the same ones.

A child's peak memory starts at its parent's, so the parent imports nothing large.
"""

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


def start(command: Command, stream: str | None, **variables: str) -> subprocess.Popen[bytes]:
    def target(name: str) -> int:
        return subprocess.PIPE if name == stream else subprocess.DEVNULL

    return subprocess.Popen(
        [sys.executable, *map(str, command)],
        stdout=target("stdout"),
        stderr=target("stderr"),
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
    )


def peak_megabytes(process: subprocess.Popen[bytes]) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"failed: {process.args!r}")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def seconds(command: Command, **variables: str) -> Figure:
    began = time.perf_counter()
    megabytes = peak_megabytes(start(command, None, **variables))
    return Figure(time.perf_counter() - began, megabytes)


def step_times(command: Command) -> tuple[list[float], float]:
    """When each step's line is printed, and the peak memory."""
    process = start(command, "stderr")
    assert process.stderr
    times = [time.perf_counter() for line in process.stderr if b", step " in line]
    return times, peak_megabytes(process)


def training_rate(command: Command, tokens_a_step: int) -> Figure:
    """Tokens a second over all steps after the first few."""
    times, megabytes = step_times(command)
    times = times[min(WARM_UP_STEPS, len(times) - 1) - 1 :]
    return Figure(tokens_a_step * (len(times) - 1) / (times[-1] - times[0]), megabytes)


def job(*arguments: object, module: str = "jobs") -> Figure:
    process = start(["-m", f"benchmarks.{module}", *arguments], "stdout")
    assert process.stdout
    printed, megabytes = process.stdout.read(), peak_megabytes(process)
    return Figure(float(printed), megabytes)


def machine(*arguments: object) -> float:
    return job(*arguments, module="machine").value


def in_turns(sides: Sequence[Callable[[], Figure]], rounds: int) -> list[Figure]:
    """Medians. The sides take turns, so that a change in the machine's speed meets all."""
    results = [[side() for side in sides] for _ in range(rounds)]
    return [
        Figure(*map(statistics.median, zip(*side, strict=True)))
        for side in zip(*results, strict=True)
    ]
