"""What is timed, and against what. The working folder holds the dataset and `corpus.txt`."""

import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import clients, measure
from benchmarks.measure import ROOT, Figure

TRAIN, SAMPLE = ROOT / "train.py", ROOT / "sample.py"
ONE_STEP = TRAIN, "--num-epochs", 1, "--max-batches", 1, "--max-batches-val", 1, "--device", "cpu"
SIZES = (2, 128), (3, 512)


class Case(NamedTuple):
    work: str
    unit: str
    ours: Callable[[], Figure]
    peer: str = ""
    theirs: Callable[[], Figure] | None = None
    limit: Callable[[], float] | None = None  # in the same unit


class Shape(NamedTuple):
    cell: str
    layers: int
    width: int

    def __str__(self) -> str:
        return f"{self.cell}, {self.layers} x {self.width}"

    @property
    def flags(self) -> Sequence[object]:
        sizes = "--embedding-dim", self.width, "--hidden-dim", self.width
        return "--layer-type", self.cell, "--num-layers", self.layers, *sizes

    def pick(self, small: int, large: int) -> int:
        return small if self.width < 256 else large


@functools.cache
def model_of(shape: Shape) -> str:
    """Trained for one step, and exported."""
    name = f"models/{shape.cell}{shape.width}"
    measure.seconds([*ONE_STEP, *shape.flags, "--checkpoint-name", name])
    measure.seconds(["-m", "rnnlm", "export", "--checkpoint", f"{name}_0"])
    return f"{name}_0"


@functools.cache
def default_model() -> str:
    """Trained for an epoch, so that its lines have their natural lengths."""
    measure.seconds([TRAIN, "--num-epochs", 1, "--seed", 1, "--device", "cpu"])
    return "models/output_0"


def vocabulary() -> int:
    return len(json.loads(Path("data/tiny-shakespeare.json").read_text())["idx_to_token"])


def training(shape: Shape, bf16: bool = False, length: int = 64) -> Case:
    steps = shape.pick(60, 6) if length == 64 else shape.pick(6, 2)
    cell = "GRU" if shape.cell == "GRU" else "LSTM"
    peer_bf16 = bf16 and shape.cell == "LSTM"

    def ours() -> Figure:
        command = (
            *ONE_STEP, *shape.flags, "--max-batches", steps, "--seq-length", length,
            "--bf16", int(bf16), "--checkpoint-name", "timed/run",
        )  # fmt: skip
        return measure.training_rate(command, 64 * length)

    def theirs() -> Figure:
        command = (
            "-m", "benchmarks.yardstick", "--cell", cell, "--vocabulary", vocabulary(),
            "--layers", shape.layers, "--width", shape.width, "--batch", 64, "--length", length,
            "--steps", steps, "--bf16", int(peer_bf16),
        )  # fmt: skip
        return measure.training_rate(command, 64 * length)

    def limit() -> float:
        return measure.machine("training_limit", model_of(shape))

    work = f"train {shape}" + ", --bf16" * bf16 + f", length {length}" * (length != 64)
    peer = "nn.GRU" if cell == "GRU" else "nn.LSTM, autocast" if peer_bf16 else "Y"
    return Case(work, "tokens/s", ours, peer, theirs, None if bf16 else limit)


def sampling(shape: Shape, rows: int) -> Case:
    length = shape.pick(8000, 200) // (1 if rows == 1 else 8)

    def theirs() -> Figure:
        path, cores = f"{model_of(shape)}.onnx", os.cpu_count() or 1
        counts = {min(2**power, cores) for power in range(cores.bit_length() + 1)}
        return max(measure.job("sample_on_onnx_runtime", path, rows, length, n) for n in counts)

    return Case(
        f"sample {shape}, {'1 stream' if rows == 1 else f'{rows} streams'}", "tokens/s",
        lambda: measure.job("sample", model_of(shape), rows, length), "ONNX Runtime", theirs,
        lambda: measure.machine("forward_limit", model_of(shape), rows),
    )  # fmt: skip


def scoring(shape: Shape) -> Case:
    length = min(shape.pick(300_000, 100_000), len(Path("corpus.txt").read_text("utf-8")))
    return Case(
        f"score {shape}", "tokens/s",
        lambda: measure.job("score", model_of(shape), "corpus.txt", length), "nn.LSTM",
        lambda: measure.job("score_on_torch", vocabulary(), shape.layers, shape.width, length),
        lambda: measure.machine("forward_limit", model_of(shape), length),
    )  # fmt: skip


def preprocessing(script: str, first_letter: int) -> Case:
    """200 MB of the corpus, with its letters moved to another script."""

    def ours() -> Figure:
        path = Path(f"{script}.txt")
        if not path.exists():
            moved = {ord("a") + n: first_letter + n for n in range(26)}
            text = Path("corpus.txt").read_text("utf-8").encode("ascii", "ignore").decode()
            block = text.translate(moved).encode()
            with path.open("wb") as file:
                file.writelines(itertools.repeat(block, 200_000_000 // len(block) + 1))
        taken = measure.seconds([ROOT / "preprocess.py", "--input", path, "--output-h5", "big.h5"])
        return Figure(path.stat().st_size / 1e6 / taken.value, taken.megabytes)

    return Case(f"preprocess 200 MB of {script}", "MB/s", ours)


def compilation() -> Figure:
    """What an empty cache adds to a run that trains, validates and samples."""
    cache = f"cache{len(list(Path().glob('cache*')))}"
    command = *ONE_STEP, "--checkpoint-name", "timed/run"
    cold, warm = (measure.seconds(command, NUMBA_CACHE_DIR=cache) for _ in range(2))
    return Figure(cold.value - warm.value, cold.megabytes)


def overhead() -> Figure:
    """Of a default run's time, the share from an epoch's last step to the next one's first."""
    command = TRAIN, "--num-epochs", 2, "--device", "cpu", "--checkpoint-name", "timed/run"
    times, megabytes = measure.step_times(command)
    half = len(times) // 2
    gap = max(later - earlier for earlier, later in itertools.pairwise(times[half - 2 : half + 3]))
    step = (times[half - 2] - times[2]) / (half - 4)
    return Figure(100 * (gap - step) / (gap + step * (half - 1)), megabytes)


def cases() -> Iterator[Case]:
    has_bf16 = measure.machine("has_bf16")
    for cell, size in itertools.product(("GRIDGRU", "LSTM", "GRU"), SIZES):
        yield training(Shape(cell, *size))
        if has_bf16 and cell != "GRU":
            yield training(Shape(cell, *size), bf16=True)
    for cell in ("GRIDGRU", "LSTM"):
        yield training(Shape(cell, *SIZES[0]), length=1024)
    for (cell, rows), size in itertools.product(
        (("LSTM", 1), ("GRIDGRU", 1), ("GRIDGRU", 32)), SIZES
    ):
        yield sampling(Shape(cell, *size), rows)
    for size in SIZES:
        yield scoring(Shape("LSTM", *size))
    yield Case(
        f"serve {clients.CLIENTS} clients", "tokens/s",
        lambda: clients.serving_rate(default_model()),
        limit=lambda: measure.machine("forward_limit", default_model(), clients.CLIENTS),
    )  # fmt: skip
    yield Case(
        "sample.py, whole process", "s",
        lambda: measure.seconds([SAMPLE, "--checkpoint", default_model()]),
        "import torch", lambda: measure.seconds(["-c", "import torch"]),
    )  # fmt: skip
    for script, letter in (("ASCII", "a"), ("Cyrillic", "а"), ("Chinese", "一")):
        yield preprocessing(script, ord(letter))
    yield Case("validating, saving and sampling", "% of a run", overhead)
    yield Case("first compilation", "s", compilation)
