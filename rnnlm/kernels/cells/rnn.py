"""h' = tanh(x Wx + h Wh + b), with zoneout."""

from rnnlm.kernels.cells.base import Array, Arrays, Forward, Gradients, Input, Plan
from rnnlm.kernels.formulas import Pointwise, Value, tanh


@Pointwise
def _update(c: Value, h: Value, z: Value) -> tuple[Value, ...]:
    c = tanh(c)
    return c, (1 - z) * h + z * c


@Pointwise
def _update_backward(d_y: Value, d_h: Value, c: Value, z: Value) -> tuple[Value, ...]:
    d_new = d_y + d_h
    return d_new * z * (1 - c * c), d_new * (1 - z)


def forward(
    plan: Plan, x: Input, state: Arrays, weights: Arrays, zoneout: Arrays, state_only: bool
) -> Forward:
    weight, bias = weights
    hidden = len(bias)
    h, c = plan.history(state[0]), plan.saved(hidden)
    x.project(plan, c, weight[:-hidden], bias)
    with plan.recurrence():
        plan.product(c, h[:-1], weight[-hidden:], c)
        plan.apply(_update, [c, h[:-1], zoneout[0]], [c, h[1:]])
    return Forward(h[1:], [h], [c])


def backward(
    plan: Plan, x: Input, forward: Forward, weights: Arrays, zoneout: Arrays,
    d_output: Array, d_state: Arrays,
) -> Gradients:  # fmt: skip
    (weight, bias), (h,), (c,), (d_h,) = weights, forward.histories, forward.saved, d_state
    hidden = len(bias)
    d_weight, d_bias = plan.zeros(*weight.shape), plan.zeros(hidden)
    d_c = plan.passing(hidden)
    with plan.recurrence():
        plan.apply(_update_backward, [d_output, d_h, c, zoneout[0]], [d_c, d_h])
        plan.product(d_h, d_c, weight[-hidden:].T, d_h)
    plan.weight_gradient(d_weight[-hidden:], h[:-1], d_c)
    d_x = x.finish_backward(plan, d_c, weight[:-hidden], d_weight[:-hidden], d_bias)
    return Gradients(d_x, d_state, [d_weight, d_bias])
