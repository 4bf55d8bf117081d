"""The two kinds of `cells.base.Input`."""

from rnnlm.corpus.tokens import Ids
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.cells import base
from rnnlm.kernels.cells.base import Array
from rnnlm.kernels.plan import Plan


class Dense:
    """Any sequence of vectors, on any device."""

    def __init__(self, values: Array) -> None:
        self.values = values

    def read(self, plan: base.Plan) -> Array:
        return self.values

    def project(self, plan: base.Plan, out: Array, weight: Array, bias: Array) -> None:
        plan.product(out, self.values, weight, bias)

    def finish_backward(
        self, plan: base.Plan, d_out: Array, weight: Array, d_weight: Array, d_bias: Array,
        d_input: Array = None,
    ) -> Array:  # fmt: skip
        total = plan.sequence(len(weight))
        plan.product(total, d_out, weight.T, d_input)
        plan.weight_gradient(d_weight, self.values, d_out, d_bias)
        plan.run()
        return total


class Lookup:
    """Rows of an embedding table. Their products are computed once a token, not once a position."""

    def __init__(self, table: Floats, ids: Ids) -> None:
        self.table, self.ids = table, ids

    def read(self, plan: Plan) -> Floats:
        values = plan.scratch(self.table.shape[1])
        plan.look_up(values, self.table, self.ids)
        return values

    def project(self, plan: Plan, out: Floats, weight: Floats, bias: Floats) -> None:
        by_token = self._token_plan(plan)
        projected = by_token.sequence(weight.shape[1])
        by_token.product(projected, self.table, weight, bias)
        by_token.run()
        plan.look_up(out, projected[0], self.ids)

    def finish_backward(
        self, plan: Plan, d_out: Floats, weight: Floats, d_weight: Floats, d_bias: Floats,
        d_input: Floats | None = None,
    ) -> Array:  # fmt: skip
        """The gradient is that of the table."""
        d_projected, d_table = plan.zeros(1, len(self.table), weight.shape[1]), None
        plan.look_up_gradient(d_projected[0], self.ids, d_out)
        if d_input is not None:
            d_table = plan.zeros(1, *self.table.shape)
            plan.look_up_gradient(d_table[0], self.ids, d_input)
        plan.run()
        by_token, rows = self._token_plan(plan), Dense(self.table[None])
        return rows.finish_backward(by_token, d_projected, weight, d_weight, d_bias, d_table)[0]

    def _token_plan(self, plan: Plan) -> Plan:
        return Plan(1, len(self.table), threads=plan.threads, bf16=plan.bf16)
