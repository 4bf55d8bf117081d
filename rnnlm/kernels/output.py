"""The output layer, its loss and their gradients in one pass, a block of logits at a time."""

import functools

from rnnlm.kernels import tokens
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.inputs import Dense
from rnnlm.kernels.plan import TOKENS_A_CHUNK, Plan
from rnnlm.kernels.tape import Tape

MAX_LOGITS = 1 << 24


@functools.lru_cache(16)
def weighted_loss(count: int, width: int, size: int, threads: int, bf16: bool) -> Tape:
    """From x, the weight, the bias, the targets and their shares of the loss.

    To each token's cross-entropy and hit, and the gradients of x, the weight and the bias.
    """

    def record(
        x: Floats, weight: Floats, bias: Floats, targets: Floats, shares: Floats
    ) -> list[Floats]:
        chunk = min(TOKENS_A_CHUNK, MAX_LOGITS // size)
        plan, source = Plan(count, 1, threads=threads, bf16=bf16, chunk=chunk), Dense(x)
        logits, losses, hits = plan.passing(size), plan.sequence(1), plan.sequence(1)
        d_weight, d_bias = plan.zeros(size, width), plan.zeros(size)
        source.project(plan, logits, weight.T, bias)
        plan.apply(tokens.score, [logits, targets, shares], [losses, hits])
        d_x = source.finish_backward(plan, logits, weight.T, d_weight.T, d_bias)
        return [losses[:, 0, 0], hits[:, 0, 0], d_x[:, 0], d_weight, d_bias]

    by_token = count, 1, 1
    return Tape(record, [(count, 1, width), (size, width), (size,), by_token, by_token])
