"""The GRU whose reset gate acts before the recurrent product. GRIDGRU is built from its parts."""

from rnnlm.kernels import buffers
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.cells.base import Arrays, Forward, Gradients, split
from rnnlm.kernels.inputs import Input
from rnnlm.kernels.plan import Plan
from rnnlm.kernels.pointwise import pointwise
from rnnlm.kernels.vectors import Vector, sigmoid, tanh


@pointwise
def _reset(r: Vector, h: Vector) -> tuple[Vector, ...]:
    r = sigmoid(r)
    return r, r * h


@pointwise
def _update(u: Vector, c: Vector, h: Vector, z: Vector) -> tuple[Vector, ...]:
    u, c = sigmoid(u), tanh(c)
    return u, c, h + u * z * (c - h)


@pointwise
def _update_backward(
    d_y: Vector, d_later: Vector, u: Vector, c: Vector, h: Vector, z: Vector
) -> tuple[Vector, ...]:
    d_new = d_y + d_later
    d_taken = d_new * u * z
    return d_taken * (c - h) * (1 - u), d_taken * (1 - c * c), d_new - d_taken


@pointwise
def _reset_backward(d_reset: Vector, d_h: Vector, r: Vector, h: Vector) -> tuple[Vector, ...]:
    return d_reset * h * r * (1 - r), d_h + d_reset * r


def gate(
    plan: Plan, gates: Floats, old: Floats, new: Floats, w_candidate: Floats, z: Floats
) -> Floats:
    """Turn `old` into `new`, and return r * old. `gates` lacks only the product with that."""
    u, r, c = split(gates, 3)
    reset = plan.saved(old.shape[-1])
    plan.apply(_reset, [r, old], [r, reset])
    plan.product(c, reset, w_candidate, c)
    plan.apply(_update, [u, c, old, z], [u, c, new])
    return reset


def gate_backward(
    plan: Plan, gates: Floats, old: Floats, w_candidate: Floats, z: Floats,
    d_new: Arrays, d_gates: Floats, d_old: Floats,
) -> None:  # fmt: skip
    """Fill `d_gates` and `d_old` from the two terms of `d_new`."""
    (u, r, c), (d_u, d_r, d_c) = split(gates, 3), split(d_gates, 3)
    plan.apply(_update_backward, [*d_new, u, c, old, z], [d_u, d_c, d_old])
    plan.product(d_r, d_c, w_candidate.T)
    plan.apply(_reset_backward, [d_r, d_old, r, old], [d_r, d_old])


def recur(plan: Plan, gates: Floats, h: Floats, w_h: Floats, z: Floats) -> Floats:
    """The recurrence along time, given `gates` that hold the input's part. Returns r * h."""
    edge = 2 * len(w_h)
    with plan.recurrence():
        plan.product(gates[..., :edge], h[:-1], w_h[:, :edge], gates[..., :edge])
        return gate(plan, gates, h[:-1], h[1:], w_h[:, edge:], z)


def recur_backward(
    plan: Plan, gates: Floats, h: Floats, reset: Floats, w_h: Floats, z: Floats,
    d_output: Floats, d_h: Floats, d_gates: Floats, d_w_h: Floats,
) -> None:  # fmt: skip
    edge = 2 * len(w_h)
    with plan.recurrence():
        gate_backward(plan, gates, h[:-1], w_h[:, edge:], z, [d_output, d_h], d_gates, d_h)
        plan.product(d_h, d_gates[..., :edge], w_h[:, :edge].T, d_h)
    plan.weight_gradient(d_w_h[:, :edge], h[:-1], d_gates[..., :edge])
    plan.weight_gradient(d_w_h[:, edge:], reset, d_gates[..., edge:])


def forward(
    plan: Plan, x: Input, state: Arrays, weights: Arrays, zoneout: Arrays, state_only: bool
) -> Forward:
    weight, bias = weights
    hidden = len(bias) // 3
    h, gates = plan.history(state[0]), plan.saved(len(bias))
    x.project(plan, gates, weight[:-hidden], bias)
    reset = recur(plan, gates, h, weight[-hidden:], zoneout[0])
    return Forward(h[1:], [h], [gates, reset])


def backward(
    plan: Plan, x: Input, forward: Forward, weights: Arrays, zoneout: Arrays,
    d_output: Floats, d_state: Arrays,
) -> Gradients:  # fmt: skip
    (weight, bias), (h,), (gates, reset) = weights, forward.histories, forward.saved
    hidden = len(bias) // 3
    d_weight, d_bias = buffers.zeros(*weight.shape), buffers.zeros(len(bias))
    d_gates = plan.sequence(len(bias))
    recur_backward(
        plan, gates, h, reset, weight[-hidden:], zoneout[0],
        d_output, d_state[0], d_gates, d_weight[-hidden:],
    )  # fmt: skip
    d_x = x.finish_backward(plan, d_gates, weight[:-hidden], d_weight[:-hidden], d_bias)
    return Gradients(d_x, d_state, [d_weight, d_bias])
