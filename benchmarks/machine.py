"""This machine's limits. `python -m benchmarks.machine NAME ARGUMENT…` prints one."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from rnnlm import checkpoint
from rnnlm.checkpoint import Layer
from rnnlm.kernels import buffers, target
from rnnlm.kernels.machine import instructions
from rnnlm.kernels.vectors import FLOATS, INT64, Lanes, Vector

_SUMS = 12  # enough to keep every unit busy, and all in registers
_FLOATS_A_TURN = _SUMS * target.LANES


def _loop(reads_on: bool) -> Any:
    @instructions(types.void)
    def loop(builder: Any, address: Any, turns: Any) -> None:
        lanes = Lanes(builder)
        starts = [FLOATS([float(number)] * target.LANES) for number in range(_SUMS)]
        slots = [cgutils.alloca_once_value(builder, start) for start in starts]
        x = lanes.load(address, INT64(0))
        with cgutils.for_range(builder, turns) as turn:
            for number, slot in enumerate(slots):
                place = builder.mul(turn.index, INT64(_FLOATS_A_TURN))
                place = builder.add(place, INT64(number * target.LANES))
                term = lanes.load(address, place) if reads_on else x * x
                builder.store((Vector(builder, builder.load(slot)) * x + term).value, slot)
        lanes.store(address, INT64(0), x * sum(Vector(builder, builder.load(s)) for s in slots))

    @numba.njit(parallel=True)
    def on_all_threads(addresses: Any, turns: int, times: int) -> None:
        for thread in numba.prange(len(addresses)):
            for _ in range(times):
                loop(addresses[thread], turns)

    return on_all_threads


def _floats_a_second(floats: int, reads_on: bool) -> float:
    """Each is multiplied and added. With `reads_on` it comes from memory, a share for each core."""
    threads, run = numba.get_num_threads(), _loop(reads_on)
    turns, times = floats // threads // _FLOATS_A_TURN, max(200_000_000 // floats, 4)
    shares = [buffers.empty(turns * _FLOATS_A_TURN) for _ in range(threads)]
    for share in shares:
        share.fill(0)
    addresses, seconds = np.array(list(map(buffers.address, shares))), []
    for _ in range(20):
        began = time.perf_counter()
        run(addresses, turns, times)
        seconds.append(time.perf_counter() - began)
    return threads * turns * _FLOATS_A_TURN * times / min(seconds)


def peak_flops() -> float:
    """In float32."""
    return 2 * _floats_a_second(1 << 22, reads_on=False)


def has_bf16() -> float:
    return float(target.HAS_BF16)


def training_limit(name: str) -> float:
    """In tokens a second, as is the next."""
    return peak_flops() / _flops_to_train_a_token(checkpoint.load(name).layers)


def forward_limit(name: str, rows: str) -> float:
    """Each step reads all the weights, and multiplies each row by them."""
    weights = _weights_a_token(checkpoint.load(name).layers)
    return min(peak_flops() / 2, int(rows) * _floats_a_second(weights, reads_on=True)) / weights


def _weights_a_token(layers: Sequence[Layer]) -> int:
    """That a token must be multiplied by. The first layer's input products can be a table."""
    first = layers[1]
    width, hidden = first.input_dim, first.hidden_dim
    columns = {"GRIDGRU": 3 * hidden + 2 * width, "GRU": 3 * hidden, "LSTM": 4 * hidden}
    return sum(layer.parameter_count for layer in layers[1:]) - width * columns[first.kind]


def _flops_to_train_a_token(layers: Sequence[Layer]) -> int:
    """Forward, twice backward, and the preinputs, which skip all that only logits need."""
    last = layers[-2]
    depth_half = 3 * last.input_dim * (last.input_dim + last.hidden_dim) * (last.kind == "GRIDGRU")
    return 2 * (4 * _weights_a_token(layers) - layers[-1].parameter_count - depth_half)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
