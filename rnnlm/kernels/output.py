"""The output layer, its loss and their gradients in one pass, a block of logits at a time."""

from typing import NamedTuple

import numpy as np

from rnnlm.corpus.tokens import Ids
from rnnlm.kernels import buffers, tokens
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.plan import Plan

MAX_LOGITS = 1 << 24


class Loss(NamedTuple):
    value: float
    accuracy: float
    d_input: Floats
    d_weight: Floats
    d_bias: Floats


def weighted_loss(
    x: Floats, weight: Floats, bias: Floats, targets: Ids, shares: Floats, threads: int, bf16: bool
) -> Loss:
    """The sum of each row's cross-entropy times its share."""
    count, (size, width) = len(x), weight.shape
    blocks = -(-count * size // MAX_LOGITS)
    rows = -(-count // blocks)
    plan = Plan(1, rows, threads=threads, bf16=bf16)
    block_x, block_d_x, logits = plan.sequence(width), plan.sequence(width), plan.sequence(size)
    block_shares, losses, hits = (plan.sequence(1) for _ in range(3))
    block_targets = np.zeros((1, rows, 1), np.int32)
    d_x, d_weight, d_bias = buffers.empty(*x.shape), buffers.zeros(width, size), buffers.zeros(size)

    plan.product(logits, block_x, weight.T, bias)
    plan.apply(tokens.score, [logits, block_targets, block_shares], [losses, hits])
    plan.product(block_d_x, logits, weight)
    plan.weight_gradient(d_weight, block_x, logits, d_bias)

    total = accuracy = 0.0
    for start in range(0, count, rows):
        part, used = slice(start, start + rows), min(rows, count - start)
        block_x[0, :used], block_targets[0, :used, 0] = x[part], targets[part]
        block_shares[0, :used, 0], block_shares[0, used:] = shares[part], 0
        plan.run()
        d_x[part] = block_d_x[0, :used]
        with np.errstate(invalid="ignore"):
            total += float((losses.astype(np.float64) * block_shares).sum())
        accuracy += float((hits * block_shares).sum())
    return Loss(total, accuracy, d_x, d_weight.T, d_bias)
