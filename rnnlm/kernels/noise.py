"""Random masks for dropout and zoneout. Each value is a hash of a seed and its own position."""

import numpy as np

from rnnlm.kernels import jit
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.driver import operand
from rnnlm.kernels.machine import floats_at
from rnnlm.kernels.plan import Plan


@jit.helper
def _mix(word: np.uint32) -> np.uint32:
    """MurmurHash3's finaliser. The casts keep it in 32-bit lanes."""
    word = np.uint32((word ^ np.uint32(word >> 16)) * np.uint32(0x85EBCA6B))
    word = np.uint32((word ^ np.uint32(word >> 13)) * np.uint32(0xC2B2AE35))
    return np.uint32(word ^ np.uint32(word >> 16))


def _draw(
    operation: int, step: int, row: int, rows: int, column: int, columns: int, workspace: int
) -> None:
    """Operands: out, the kept value, and in place of addresses the seed and the threshold."""
    kept = floats_at(operand(operation, 1, step, row)[0])[0]
    seed, threshold = operand(operation, 2, step, row)[0], operand(operation, 3, step, row)[0]
    for index in range(row, row + rows):
        out = floats_at(operand(operation, 0, step, index)[0])
        key = _mix(_mix(np.uint32(seed + index)) ^ np.uint32(seed >> 32))
        for unit in range(columns):
            word = _mix(np.uint32(key + np.uint32(unit) * np.uint32(0x9E3779B9)))
            out[unit] = kept if word >= np.uint32(threshold) else np.float32(0)


def mask(rows: int, width: int, rate: float, kept: float, seed: int, threads: int) -> Floats:
    """0 with probability `rate`, else `kept`."""
    plan = Plan(1, rows, threads=threads)
    out = plan.sequence(width)
    plan.apply(_draw, [out, np.full(1, kept, np.float32), seed, int(rate * 2**32)], [])
    plan.run()
    return out.reshape(rows, width)
