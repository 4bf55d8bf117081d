"""What this machine can do at best: its arithmetic, and its reading of memory."""

import time
from collections.abc import Callable, Sequence

import numba
import numpy as np

from rnnlm.checkpoint import Layer
from rnnlm.kernels import buffers, driver
from rnnlm.kernels.formulas import Pointwise, Value
from rnnlm.kernels.plan import Plan

_CHAINS, _LINKS = 12, 40


@Pointwise
def _multiply_adds(x: Value) -> tuple[Value, ...]:
    """Enough independent chains to keep every unit busy, all in registers."""
    chains = [x + number for number in range(_CHAINS)]
    for _ in range(_LINKS):
        chains = [chain * x + x for chain in chains]
    return (sum(chains[1:], chains[0]),)


@numba.njit(parallel=True, fastmath=True)
def _read(parts: buffers.Floats, times: int) -> float:
    total = np.float32(0)
    for part in numba.prange(len(parts)):
        for _ in range(times):
            total += parts[part].sum()
            parts[part, 0] = 0  # or the compiler would read them once
    return float(total)


def _best_seconds(job: Callable[[], object]) -> float:
    def seconds() -> float:
        began = time.perf_counter()
        job()
        return time.perf_counter() - began

    return min(seconds() for _ in range(12))


def flops_a_second() -> float:
    """In float32."""
    threads = driver.available_threads()
    plan, x = Plan(300, 8 * threads, threads=threads), buffers.constant(0, 512)
    plan.apply(_multiply_adds, [x], [plan.scratch(len(x))])
    return 2 * _CHAINS * _LINKS * plan.steps * plan.rows * len(x) / _best_seconds(plan.run)


def passes_a_second(floats: int) -> float:
    """Over so many floats, with each core reading its own share."""
    threads, times = driver.available_threads(), max(50_000_000 // floats, 2)
    numba.set_num_threads(threads)
    parts = np.ones((threads, floats // threads), np.float32)
    return times / _best_seconds(lambda: _read(parts, times))


def weights_a_token(layers: Sequence[Layer]) -> int:
    """That a token must be multiplied by. The first layer's input products can be a table."""
    first = layers[1]
    width, hidden = first.input_dim, first.hidden_dim
    columns = {"GRIDGRU": 3 * hidden + 2 * width, "GRU": 3 * hidden, "LSTM": 4 * hidden}
    return sum(layer.parameter_count for layer in layers[1:]) - width * columns[first.kind]


def flops_to_train_a_token(layers: Sequence[Layer]) -> int:
    """Forward, twice backward, and the preinputs, which skip all that only logits need."""
    last = layers[-2]
    depth_half = 3 * last.input_dim * (last.input_dim + last.hidden_dim) * (last.kind == "GRIDGRU")
    return 2 * (4 * weights_a_token(layers) - layers[-1].parameter_count - depth_half)
