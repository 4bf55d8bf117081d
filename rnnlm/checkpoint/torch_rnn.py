"""Turns a torch-rnn `.t7` checkpoint into rnnlm's layers."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnlm import files
from rnnlm.checkpoint import t7
from rnnlm.checkpoint.layers import Checkpoint, Layer, check, check_size
from rnnlm.corpus.vocabulary import Vocabulary

Array = NDArray[Any]


def read(path: Path) -> Checkpoint:
    with files.parsing(path), np.errstate(all="ignore"):
        size = path.stat().st_size
        check_size(0, size // 8)  # it stores each weight's gradient too
        model = t7.parse(path.read_bytes())[b"model"].fields
        tokens = _items(model[b"idx_to_token"])
        if not all(isinstance(token, bytes) for token in tokens):
            raise ValueError("a token is not a string")
        vocabulary = Vocabulary.of_torch_rnn(tokens)
        layers = []
        for layer in _layers(_items(model[b"net"].fields[b"modules"])):
            layers.append(layer)
            check_size(len(layers), 0)
            if sum(layer.parameter_count for layer in layers) > size:
                raise ValueError("its tensors overlap")
        check(layers, vocabulary)
        return Checkpoint(layers, vocabulary)


def _items(table: dict[Any, Any]) -> list[Any]:
    return [table[index + 1] for index in range(len(table))]


def _layers(modules: list[t7.Instance]) -> Iterator[Layer]:
    width = 0
    # Batch normalisation is x * scale + shift in evaluation, which the next weights can absorb.
    affine: tuple[Array, Array] | None = None
    for module in modules:
        fields = module.fields
        if module.name == "nn.View":
            continue
        if module.name == "nn.BatchNormalization":
            scale, shift = _normalisation(fields)
            affine = (
                (scale, shift) if affine is None else (affine[0] * scale, affine[1] * scale + shift)
            )
            continue
        if module.name == "nn.Dropout":
            yield Layer("Dropout", width, width, float(fields[b"p"]))
            continue
        if module.name not in ("nn.LookupTable", "nn.LSTM", "nn.VanillaRNN", "nn.Linear"):
            raise ValueError(f"it has a layer of unknown type {module.name!r}")
        weight = _array(fields, b"weight")
        if module.name == "nn.LookupTable":
            layer = Layer("Embedding", len(weight), weight.shape[1], tensors={"weight": weight})
        else:
            bias = _array(fields, b"bias")
            if module.name == "nn.Linear":
                weight = weight.T
            if affine is not None:
                bias = bias + affine[1] @ weight[:width]
                weight[:width] *= affine[0][:, None]
                affine = None
            layer = _weighted_layer(module.name, width, weight, bias)
        tensors = {name: np.ascontiguousarray(v, np.float32) for name, v in layer.tensors.items()}
        yield dataclasses.replace(layer, tensors=tensors)
        width = layer.output_dim
    if affine is not None:
        raise ValueError("it ends with batch normalisation")


def _weighted_layer(name: str, width: int, weight: Array, bias: Array) -> Layer:
    """`weight` has a row for each input, then a row for each unit of the state."""
    if name == "nn.Linear":
        return Layer("Linear", width, len(bias), tensors={"weight": weight.T, "bias": bias})
    if name == "nn.VanillaRNN":
        return Layer("RNN", width, len(bias), tensors={"weight": weight, "bias": bias})
    weight, bias = _reorder_gates(weight), _reorder_gates(bias)
    tensors = {"w_ih": weight[:width].T, "w_hh": weight[width:].T, "b_ih": bias, "b_hh": 0 * bias}
    return Layer("LSTM", width, len(bias) // 4, tensors=tensors)


def _reorder_gates(columns: Array) -> Array:
    i, f, o, g = np.split(columns, 4, axis=-1)
    return np.concatenate([i, f, g, o], axis=-1)


def _normalisation(fields: dict[bytes, Any]) -> tuple[Array, Array]:
    if b"running_var" in fields:
        scale = (_array(fields, b"running_var") + fields[b"eps"]) ** -0.5
    else:  # Torch before 2016 stored that result itself
        scale = _array(fields, b"running_std")
    shift = -_array(fields, b"running_mean") * scale
    if b"weight" not in fields:
        return scale, shift
    gain = _array(fields, b"weight")
    return scale * gain, shift * gain + _array(fields, b"bias")


def _array(fields: dict[bytes, Any], name: bytes) -> Array:
    array: Array = fields[name].array().astype(np.float64)
    if array.ndim > (2 if name == b"weight" and b"running_mean" not in fields else 1):
        raise ValueError(f"a {name.decode()} has too many dimensions")
    return array
