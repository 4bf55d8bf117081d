"""The batches of an epoch. Any step can be read directly, so a run can resume at any step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rnnlm.corpus.dataset import Split
from rnnlm.training.options import TrainOptions

_WINDOWS_A_SHUFFLE = 1 << 15


class Batch(NamedTuple):
    """Tensors of shape (length, rows). With no preinputs, the last two have length 0."""

    inputs: Tensor
    targets: Tensor
    shares: Tensor  # of the loss. They sum to 1, or are all 0 if the whole batch is masked.
    preinputs: Tensor
    has_past: Tensor  # of length 1: False for the first window, whose preinputs mean nothing

    def part(self, rows: slice) -> "Batch":
        if rows.indices(self.inputs.shape[1])[:2] == (0, self.inputs.shape[1]):
            return self
        return Batch(*(tensor[:, rows] for tensor in self))


class Epoch:
    """On a short text the length, then the batch, shrink to what it can fill.

    A batch here is all the rows of one update. The learner runs `rows_at_once` of them at a time.
    """

    def __init__(self, split: Split, options: TrainOptions, number: int) -> None:
        self._split, self._options, self._number = split, options, number
        doublings = len({epoch for epoch in options.double_seq_on if epoch <= number})
        rows = max(options.batch_size >> doublings, 1)
        self.wanted = options.seq_length << doublings, rows * options.accumulate
        targets = len(split) - 1
        self.length = min(self.wanted[0], targets)
        is_shifted = number % 2 == 1 and not options.no_offset
        self._offset = min(self.length // 2 * is_shifted, targets - self.length)
        self._windows = (targets - self._offset) // self.length
        self.rows = min(self.wanted[1], self._windows)
        self.rows_at_once = min(rows, self.rows)
        self.steps = min(self._windows // self.rows, options.max_batches or self._windows)

    def batches(self, first_step: int = 0) -> Iterator[Batch]:
        together = max(_WINDOWS_A_SHUFFLE // self.rows, 1)
        for start in range(first_step, self.steps, together):
            steps = np.arange(start, min(start + together, self.steps))[:, None]
            if self._options.carry_state:
                windows = steps + np.arange(self.rows) * (self._windows // self.rows)
            else:
                random = np.random.default_rng([self._options.seed or 0, self._number])
                windows = shuffle(steps * self.rows + np.arange(self.rows), self._windows, random)
            yield from map(self._batch, windows)

    def _batch(self, windows: NDArray[Any]) -> Batch:
        starts = self._offset + windows * self.length
        ids, mask = self._split.windows(starts, self.length + 1)
        preinputs, has_past = ids[:0], windows[None][:0] > 0
        if not (self._options.carry_state or self._options.no_preinputs):
            preinputs = self._split.windows(np.maximum(starts - self.length, 0), self.length).ids
            has_past = windows[None] > 0
        weights = (
            np.ones(ids[1:].shape, np.float32) if mask is None else mask[1:].astype(np.float32)
        )
        shares = weights / (weights.sum() or np.float32(1))
        return Batch(*map(torch.from_numpy, (ids[:-1], ids[1:], shares, preinputs, has_past)))


def shuffle(places: NDArray[Any], count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """What stands at `places` in a random order of range(count), without building that order.

    A Feistel network permutes a power of four; values past `count` go through it again.
    """
    bits = max((count - 1).bit_length() + 1, 8) // 2
    keys = random.integers(2**64, size=6, dtype=np.uint64)
    values = places.astype(np.uint64)
    pending = np.ones(values.shape, bool)
    while pending.any():
        high, low = values[pending] >> bits, values[pending] & (2**bits - 1)
        for key in keys:
            mixed = (low + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
            high, low = low, high ^ (mixed >> (64 - bits))
        values[pending] = (high << bits) | low
        pending = values >= count
    return values.astype(np.int64)
