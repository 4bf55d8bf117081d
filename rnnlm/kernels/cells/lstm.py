"""PyTorch's LSTM, with zoneout on both halves of the state."""

from rnnlm.kernels.cells.base import Array, Arrays, Forward, Gradients, Input, Plan, split
from rnnlm.kernels.formulas import Pointwise, Value, sigmoid, tanh


@Pointwise
def _update(
    i: Value, f: Value, g: Value, o: Value, h: Value, c: Value, z: Value
) -> tuple[Value, ...]:
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    cell = f * c + i * g
    return i, f, g, o, (1 - z) * h + z * (o * tanh(cell)), (1 - z) * c + z * cell


@Pointwise
def _update_backward(
    d_y: Value, d_h: Value, d_c: Value,
    i: Value, f: Value, g: Value, o: Value, c: Value, z: Value,
) -> tuple[Value, ...]:  # fmt: skip
    d_h = d_h + d_y
    squashed = tanh(f * c + i * g)
    d_cell = z * (d_c + d_h * o * (1 - squashed * squashed))
    return (
        d_cell * g * i * (1 - i),
        d_cell * c * f * (1 - f),
        d_cell * i * (1 - g * g),
        d_h * z * squashed * o * (1 - o),
        d_h * (1 - z),
        d_c * (1 - z) + d_cell * f,
    )


def forward(
    plan: Plan, x: Input, state: Arrays, weights: Arrays, zoneout: Arrays, state_only: bool
) -> Forward:
    w_ih, w_hh, b_ih, b_hh = weights
    h, c = map(plan.history, state)
    gates = plan.saved(len(b_ih))
    ifgo = split(gates, 4)
    x.project(plan, gates, w_ih.T, plan.added(b_ih, b_hh))
    with plan.recurrence():
        plan.product(gates, h[:-1], w_hh.T, gates)
        plan.apply(_update, [*ifgo, h[:-1], c[:-1], zoneout[0]], [*ifgo, h[1:], c[1:]])
    return Forward(h[1:], [h, c], [gates])


def backward(
    plan: Plan, x: Input, forward: Forward, weights: Arrays, zoneout: Arrays,
    d_output: Array, d_state: Arrays,
) -> Gradients:  # fmt: skip
    (w_ih, w_hh, b_ih, _), (h, c), (gates,) = weights, forward.histories, forward.saved
    d_ih, d_hh = plan.zeros(*w_ih.shape), plan.zeros(*w_hh.shape)
    d_bias, d_gates = plan.zeros(len(b_ih)), plan.passing(len(b_ih))
    with plan.recurrence():
        plan.apply(
            _update_backward,
            [d_output, *d_state, *split(gates, 4), c[:-1], zoneout[0]],
            [*split(d_gates, 4), *d_state],
        )
        plan.product(d_state[0], d_gates, w_hh, d_state[0])
    plan.weight_gradient(d_hh, d_gates, h[:-1])
    d_x = x.finish_backward(plan, d_gates, w_ih.T, d_ih.T, d_bias)
    return Gradients(d_x, d_state, [d_ih, d_hh, d_bias, plan.copied(d_bias)])
