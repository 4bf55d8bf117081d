"""The GRU whose reset gate acts before the recurrent product. GRIDGRU is built from its parts."""

from rnnlm.kernels.cells.base import Array, Arrays, Forward, Gradients, Input, Plan, split
from rnnlm.kernels.formulas import Pointwise, Value, sigmoid, tanh


@Pointwise
def _reset(r: Value, h: Value) -> tuple[Value, ...]:
    r = sigmoid(r)
    return r, r * h


@Pointwise
def _update(u: Value, c: Value, h: Value, z: Value) -> tuple[Value, ...]:
    u, c = sigmoid(u), tanh(c)
    return u, c, h + u * z * (c - h)


@Pointwise
def _update_backward(
    d_y: Value, d_later: Value, u: Value, c: Value, h: Value, z: Value
) -> tuple[Value, ...]:
    d_new = d_y + d_later
    d_taken = d_new * u * z
    return d_taken * (c - h) * (1 - u), d_taken * (1 - c * c), d_new - d_taken


@Pointwise
def _reset_backward(d_reset: Value, d_h: Value, r: Value, h: Value) -> tuple[Value, ...]:
    reset = r * h  # again, which is cheaper than saving it
    return d_reset * reset * (1 - r), d_h + d_reset * r, reset


def gate(plan: Plan, gates: Array, old: Array, new: Array, w_candidate: Array, z: Array) -> None:
    """Turn `old` into `new`. `gates` lacks only the product with r * old."""
    u, r, c = split(gates, 3)
    reset = plan.scratch(old.shape[-1])
    plan.apply(_reset, [r, old], [r, reset])
    plan.product(c, reset, w_candidate, c)
    plan.apply(_update, [u, c, old, z], [u, c, new])


def gate_backward(
    plan: Plan, gates: Array, old: Array, w_candidate: Array, z: Array,
    d_new: Arrays, d_gates: Array, d_old: Array,
) -> Array:  # fmt: skip
    """Fill `d_gates` and `d_old` from the two terms of `d_new`, and return r * old."""
    (u, r, c), (d_u, d_r, d_c) = split(gates, 3), split(d_gates, 3)
    reset = plan.passing(old.shape[-1])
    plan.apply(_update_backward, [*d_new, u, c, old, z], [d_u, d_c, d_old])
    plan.product(d_r, d_c, w_candidate.T)
    plan.apply(_reset_backward, [d_r, d_old, r, old], [d_r, d_old, reset])
    return reset


def recur(plan: Plan, gates: Array, h: Array, w_h: Array, z: Array) -> None:
    """The recurrence along time, given `gates` that hold the input's part."""
    edge = 2 * len(w_h)
    with plan.recurrence():
        plan.product(gates[..., :edge], h[:-1], w_h[:, :edge], gates[..., :edge])
        gate(plan, gates, h[:-1], h[1:], w_h[:, edge:], z)


def recur_backward(
    plan: Plan, gates: Array, h: Array, w_h: Array, z: Array,
    d_output: Array, d_h: Array, d_gates: Array, d_w_h: Array,
) -> None:  # fmt: skip
    edge = 2 * len(w_h)
    with plan.recurrence():
        reset = gate_backward(plan, gates, h[:-1], w_h[:, edge:], z, [d_output, d_h], d_gates, d_h)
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
    recur(plan, gates, h, weight[-hidden:], zoneout[0])
    return Forward(h[1:], [h], [gates])


def backward(
    plan: Plan, x: Input, forward: Forward, weights: Arrays, zoneout: Arrays,
    d_output: Array, d_state: Arrays,
) -> Gradients:  # fmt: skip
    (weight, bias), (h,), (gates,) = weights, forward.histories, forward.saved
    hidden = len(bias) // 3
    d_weight, d_bias = plan.zeros(*weight.shape), plan.zeros(len(bias))
    d_gates = plan.passing(len(bias))
    recur_backward(
        plan, gates, h, weight[-hidden:], zoneout[0],
        d_output, d_state[0], d_gates, d_weight[-hidden:],
    )  # fmt: skip
    d_x = x.finish_backward(plan, d_gates, weight[:-hidden], d_weight[:-hidden], d_bias)
    return Gradients(d_x, d_state, [d_weight, d_bias])
