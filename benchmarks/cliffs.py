"""Looks for slow corners: shapes drawn at random, options, and late epochs.

These are single training steps in one process, with the two sides taking turns.
"""

import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks import yardstick
from rnnlm.corpus.text import TextSettings
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.training.architecture import starting_layers
from rnnlm.training.batches import Batch
from rnnlm.training.learner import Learner
from rnnlm.training.options import TrainOptions

SHAPES = 24
_MOST_FLOPS = 6e10  # in a step; larger shapes are drawn again

Step = Callable[[], object]


def our_step(
    tokens: torch.Tensor, vocabulary: int, masked: bool = False, replays: bool | None = None,
    **flags: Any,
) -> Step:  # fmt: skip
    options, length = TrainOptions(**flags), len(tokens) // 2
    spellings = tuple(str(number).encode() for number in range(vocabulary))
    layers = starting_layers(options, None, Vocabulary(spellings, TextSettings()))
    devices = [torch.device(options.device or "cpu")] * len(layers)
    learner = Learner(layers, devices, options, replays=replays)
    ids = tokens.int()
    weights = (
        torch.rand(ids[length:-1].shape).round() if masked else torch.ones(ids[length:-1].shape)
    )
    inputs = ids[length:-1], ids[length + 1 :], weights / weights.sum(), ids[:length], ids[:1] >= 0
    return lambda: learner.step(Batch(*inputs), tokens.shape[1], 1)


def median_seconds(steps: Sequence[Step], least: float = 1.0) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    while len(times[0]) < 4 or sum(map(sum, times)) < least:
        for step, taken in zip(steps, times, strict=True):
            began = time.perf_counter()
            step()
            taken.append(time.perf_counter() - began)
    return [statistics.median(taken[1:]) for taken in times]


def random_shape(draw: random.Random) -> tuple[int, ...]:
    """Each size is uniform in its logarithm."""
    ranges = (1, 3), (32, 1024), (32, 1024), (1, 256), (1, 1024), (30, 50_000)
    while True:
        shape = [round(math.exp(draw.uniform(*map(math.log, span)))) for span in ranges]
        layers, width, hidden, rows, length, vocabulary = shape
        weights = hidden * (4 * width + (8 * layers - 4) * hidden + vocabulary)
        is_odd = width % 16 and hidden % 16 and width != hidden
        if is_odd and 8 * weights * max(rows, 8) * length < _MOST_FLOPS:
            return tuple(shape)


def against_y(shape: Sequence[int]) -> float:
    layers, width, hidden, rows, length, vocabulary = shape
    tokens = torch.randint(vocabulary, (2 * length + 1, rows))
    theirs = yardstick.trainer(yardstick.layers_of("LSTM", vocabulary, layers, width, hidden))
    ours = our_step(
        tokens, vocabulary, layer_type="LSTM", num_layers=layers, embedding_dim=width,
        hidden_dim=hidden,
    )  # fmt: skip
    our_seconds, their_seconds = median_seconds([ours, lambda: theirs(tokens)], 0.6)
    return their_seconds / our_seconds


def main(seed: int = 0) -> None:
    print("\n| LSTM layers, D, H, rows, length, vocabulary | Ratio to Y |\n| --- | --- |")
    draw = random.Random(seed)
    for shape in (random_shape(draw) for _ in range(SHAPES)):
        print(f"| {', '.join(map(str, shape))} | {against_y(shape):.2f} |", flush=True)

    tokens = torch.randint(65, (129, 64))
    variants: dict[str, dict[str, Any]] = {
        "zoneout": {"zoneout": 0.1, "zoneout_depth": 0.1},
        "dropout": {"dropout": 0.1},
        "masks": {"masked": True},
        "--bf16": {"bf16": True},
    }
    steps = [our_step(tokens, 65, **flags) for flags in ({}, *variants.values())]
    plain, *others = median_seconds(steps, 10)
    print("\n| The default model with | Time a step |\n| --- | --- |")
    for name, seconds in zip(variants, others, strict=True):
        print(f"| {name} | {seconds / plain:.2f} |")

    # Learning one batch by heart saturates the gates, and drives gradients towards denormals.
    fresh, worn = (our_step(tokens[:33, :16], 65, learning_rate=rate) for rate in (0, 0.01))
    for _ in range(1200):
        worn()
    early, late = median_seconds([fresh, worn], 2)
    print(f"| a batch learned by heart | {late / early:.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
