"""A model as an ONNX graph, on ONNX's own RNN, GRU and LSTM operators."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from rnnlm import __version__
from rnnlm.checkpoint.layers import Checkpoint, Layer, runs_on_kernels
from rnnlm.errors import UserError
from rnnlm.limits import MAX_ONNX_PARAMETERS

_OPSET, _IR_VERSION = 17, 8

Array = NDArray[Any]
# An operator's name, then its W, R and input bias, in ONNX's order of gates.
Cell = tuple[str, Array, Array, Array]


def to_onnx(checkpoint: Checkpoint) -> onnx.ModelProto:
    layers = checkpoint.layers
    if not runs_on_kernels(layers):
        raise UserError("a Transformer cannot be exported; only GRIDGRU, GRU, LSTM and RNN can")
    if sum(layer.parameter_count for layer in layers) > MAX_ONNX_PARAMETERS:
        raise UserError(f"an ONNX file holds at most {MAX_ONNX_PARAMETERS:,} parameters")
    graph = _Graph()
    inputs = [helper.make_tensor_value_info("tokens", TensorProto.INT64, ["steps", "rows"])]
    outputs = [_floats("logits", ["steps", "rows", len(checkpoint.vocabulary)])]
    x = graph.add("Gather", layers[0].tensors["weight"], "tokens")
    for number, layer in enumerate(layer for layer in layers if layer.has_state):
        names = [f"{part}{number}" for part in "hc"[: len(layer.state_widths)]]
        x, finals = _layer(graph, layer, x, [graph.add("Unsqueeze", n, [0]) for n in names])
        for name, final in zip(names, finals, strict=True):
            graph.add("Squeeze", final, [0], named=f"next_{name}")
            inputs.append(_floats(name, ["rows", layer.hidden_dim]))
            outputs.append(_floats(f"next_{name}", ["rows", layer.hidden_dim]))
    last = layers[-1].tensors
    graph.add("Add", graph.add("MatMul", x, last["weight"].T), last["bias"], named="logits")

    model = helper.make_model(
        graph.build("rnnlm", inputs, outputs), ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
        producer_name="rnnlm", producer_version=__version__,
    )  # fmt: skip
    vocabulary = checkpoint.vocabulary.to_json()
    helper.set_model_props(model, {key: json.dumps(value) for key, value in vocabulary.items()})
    return model


class _Graph:
    """An input of a node is the name of a value, or else a constant."""

    def __init__(self, prefix: str = "") -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._names = (f"{prefix}_{number}" for number in itertools.count())

    def name(self) -> str:
        return next(self._names)

    def add(self, operator: str, *inputs: Any, named: str = "") -> str:
        return self.add_node(operator, inputs, [named or self.name()])[0]

    def add_node(
        self, operator: str, inputs: Sequence[Any], outputs: list[str], **attributes: Any
    ) -> list[str]:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def build(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> onnx.GraphProto:
        return helper.make_graph(self._nodes, name, inputs, outputs, self._constants)

    def _constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), self.name()))
        return self._constants[-1].name


def _floats(name: str, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _layer(graph: _Graph, layer: Layer, x: str, state: list[str]) -> tuple[str, list[str]]:
    cell = _time_cell(layer)
    if layer.rate:
        h, finals = _step_by_step(graph, cell, x, state, layer.rate)
    else:
        sequence, *finals = _recur(graph, cell, x, state)
        h = graph.add("Squeeze", sequence, [1])
    if layer.kind != "GRIDGRU":
        return h, finals
    # The depth half is one step of a GRU whose state is x, with every step and row as a row.
    width, hidden = layer.input_dim, layer.hidden_dim
    weight, bias = (layer.tensors[name][..., 3 * hidden :] for name in ("weight", "bias"))
    old, reads = graph.add("Reshape", x, [1, -1, width]), graph.add("Reshape", h, [1, -1, hidden])
    _, new = _recur(graph, _gru(weight[width:], weight[:width], bias), reads, [old])
    y = _zoned(graph, old, new, layer.depth_rate)
    return graph.add("Reshape", y, graph.add("Shape", x)), finals


def _time_cell(layer: Layer) -> Cell:
    tensors, width, hidden = layer.tensors, layer.input_dim, layer.hidden_dim
    if layer.kind == "LSTM":
        iofc = np.arange(4 * hidden).reshape(4, hidden)[[0, 3, 1, 2]].ravel()
        bias = tensors["b_ih"] + tensors["b_hh"]
        return "LSTM", tensors["w_ih"][iofc], tensors["w_hh"][iofc], bias[iofc]
    weight, bias = (tensors[name][..., : 3 * hidden] for name in ("weight", "bias"))
    if layer.kind == "RNN":
        return "RNN", weight[:width].T, weight[width:].T, bias
    return _gru(weight[:width], weight[width:], bias)


def _gru(from_input: Array, from_state: Array, bias: Array) -> Cell:
    """ONNX's first gate is the share that is kept, 1 - u, so its sign is flipped."""
    signs = np.repeat(np.array([-1, 1, 1], np.float32), len(from_state))
    return "GRU", (from_input * signs).T, (from_state * signs).T, bias * signs


def _recur(graph: _Graph, cell: Cell, x: str, state: list[str]) -> list[str]:
    """The outputs at all steps, then the final state."""
    operator, w, r, bias = cell
    biases = np.concatenate([bias, np.zeros_like(bias)])
    outputs = [graph.name() for _ in range(1 + len(state))]
    inputs = [x, w[None], r[None], biases[None], "", *state]
    return graph.add_node(operator, inputs, outputs, hidden_size=r.shape[1])


def _zoned(graph: _Graph, old: str, new: str, rate: float) -> str:
    """In evaluation, zoneout blends any cell's old state with its new one."""
    if not rate:
        return new
    change = graph.add("Mul", graph.add("Sub", new, old), np.float32(1 - rate))
    return graph.add("Add", old, change)


def _step_by_step(
    graph: _Graph, cell: Cell, x: str, state: list[str], rate: float
) -> tuple[str, list[str]]:
    """The operators have no zoneout, so a Scan applies one a step at a time."""
    body = _Graph(graph.name())
    step, olds = body.name(), [body.name() for _ in state]
    _, *news = _recur(body, cell, body.add("Unsqueeze", step, [0]), olds)
    news = [_zoned(body, old, new, rate) for old, new in zip(olds, news, strict=True)]
    h = body.add("Squeeze", news[0], [0])
    inputs, outputs = (
        [*(_floats(name, [None] * 3) for name in states), _floats(sliced, [None] * 2)]
        for states, sliced in ((olds, step), (news, h))
    )
    *finals, sequence = graph.add_node(
        "Scan", [*state, x], [graph.name() for _ in outputs],
        body=body.build("step", inputs, outputs), num_scan_inputs=1,
    )  # fmt: skip
    return sequence, finals
