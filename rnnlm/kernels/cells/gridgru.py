"""A GRU along time, then the same gating along depth, where x plays the part of the state.

The columns are u r c (the time half), then ud rd cd. All but cd start as a product with x.
"""

from rnnlm.kernels.cells import gru
from rnnlm.kernels.cells.base import Array, Arrays, Forward, Gradients, Input, Plan


def _columns(width: int, hidden: int) -> tuple[slice, slice, slice, slice, slice]:
    """The time half; the depth half; ud and rd; cd; all but cd."""
    edge = 3 * hidden
    return (
        slice(edge), slice(edge, None), slice(edge, -width), slice(-width, None), slice(-width)
    )  # fmt: skip


def forward(
    plan: Plan, x: Input, state: Arrays, weights: Arrays, zoneout: Arrays, state_only: bool
) -> Forward:
    weight, bias = weights
    hidden = state[0].shape[-1]
    w_x, w_h = weight[:-hidden], weight[-hidden:]
    time, depth, ud_rd, cd, from_x = _columns(len(w_x), hidden)
    projected = time if state_only else from_x

    h, gates = plan.history(state[0]), plan.saved(len(bias))
    x.project(plan, gates[..., projected], w_x[:, projected], bias[projected])
    gru.recur(plan, gates[..., time], h, w_h[:, time], zoneout[0])
    if state_only:
        return Forward(h[1:], [h], [])

    y = plan.sequence(len(w_x))
    plan.product(gates[..., ud_rd], h[1:], w_h[:, ud_rd], gates[..., ud_rd])
    plan.product(gates[..., cd], h[1:], w_h[:, cd], bias[cd])
    gru.gate(plan, gates[..., depth], x.read(plan), y, w_x[:, cd], zoneout[1])
    return Forward(y, [h], [gates])


def backward(
    plan: Plan, x: Input, forward: Forward, weights: Arrays, zoneout: Arrays,
    d_output: Array, d_state: Arrays,
) -> Gradients:  # fmt: skip
    (weight, bias), (h,), (gates,) = weights, forward.histories, forward.saved
    hidden = h.shape[-1]
    w_x, w_h = weight[:-hidden], weight[-hidden:]
    time, depth, _, cd, from_x = _columns(len(w_x), hidden)
    d_weight, d_bias = plan.zeros(*weight.shape), plan.zeros(len(bias))
    d_w_x, d_w_h = d_weight[:-hidden], d_weight[-hidden:]
    d_gates, d_x, d_h = plan.passing(len(bias)), plan.passing(len(w_x)), plan.scratch(hidden)

    reset_x = gru.gate_backward(
        plan, gates[..., depth], x.read(plan), w_x[:, cd], zoneout[1],
        [d_output, plan.constant(0, len(w_x))], d_gates[..., depth], d_x,
    )  # fmt: skip
    plan.product(d_h, d_gates[..., depth], w_h[:, depth].T)
    plan.weight_gradient(d_w_h[:, depth], h[1:], d_gates[..., depth])
    plan.weight_gradient(d_w_x[:, cd], reset_x, d_gates[..., cd], d_bias[cd])

    gru.recur_backward(
        plan, gates[..., time], h, w_h[:, time], zoneout[0],
        d_h, d_state[0], d_gates[..., time], d_w_h[:, time],
    )  # fmt: skip
    d_x = x.finish_backward(
        plan, d_gates[..., from_x], w_x[:, from_x], d_w_x[:, from_x], d_bias[from_x], d_x
    )
    return Gradients(d_x, d_state, [d_weight, d_bias])
