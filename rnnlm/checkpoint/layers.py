"""A model as plain data: a list of layers, each with its arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.limits import MAX_CONTEXT, MAX_LAYERS, MAX_PARAMETERS

CELL_KINDS = ("GRIDGRU", "GRU", "LSTM", "RNN")
STATEFUL_KINDS = (*CELL_KINDS, "TRANSFORMER")


@dataclass(frozen=True)
class Layer:
    """`kind` is Embedding (an input for each token), Dropout, LayerNorm, Linear or stateful."""

    kind: str
    input_dim: int
    hidden_dim: int
    rate: float = 0.0  # of dropout, or of zoneout along time
    depth_rate: float = 0.0
    heads: int = 0  # this and the next are a Transformer's
    context: int = 0
    tensors: dict[str, NDArray[np.float32]] = field(default_factory=dict)

    @property
    def has_state(self) -> bool:
        return self.kind in STATEFUL_KINDS

    @property
    def output_dim(self) -> int:
        return self.input_dim if self.kind in ("GRIDGRU", "TRANSFORMER") else self.hidden_dim

    @property
    def state_widths(self) -> list[int]:
        if self.kind == "TRANSFORMER":
            return [self.context * self.input_dim] * 2 + [self.context]
        return [self.hidden_dim] * (2 if self.kind == "LSTM" else 1)

    @property
    def zoneout(self) -> list[tuple[float, int]]:
        """The rate and width of each zoneout mask."""
        depth = [(self.depth_rate, self.input_dim)] if self.kind == "GRIDGRU" else []
        return [(self.rate, self.hidden_dim), *depth]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The layer's tensors, in the order in which they are stored."""
        d, h = self.input_dim, self.hidden_dim
        match self.kind:
            case "Embedding":
                return {"weight": (d, h)}
            case "Dropout":
                return {}
            case "Linear":
                return {"weight": (h, d), "bias": (h,)}
            case "LayerNorm":
                return {"weight": (d,), "bias": (d,)}
            case "TRANSFORMER":
                return {
                    "gain": (d,), "shift": (d,), "w_qkv": (3 * d, d), "b_qkv": (3 * d,),
                    "w_out": (d, d), "b_out": (d,), "mlp_gain": (d,), "mlp_shift": (d,),
                    "w_up": (4 * h, d), "b_up": (4 * h,), "w_down": (d, 4 * h), "b_down": (d,),
                }  # fmt: skip
            case "LSTM":
                return {"w_ih": (4 * h, d), "w_hh": (4 * h, h), "b_ih": (4 * h,), "b_hh": (4 * h,)}
        columns = {"GRIDGRU": 3 * (h + d), "GRU": 3 * h, "RNN": h}[self.kind]
        return {"weight": (d + h, columns), "bias": (columns,)}

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


@dataclass(frozen=True)
class Checkpoint:
    layers: Sequence[Layer]
    vocabulary: Vocabulary
    notes: dict[str, Any] = field(default_factory=dict)  # how rnnlm trained it


def runs_on_kernels(layers: Sequence[Layer]) -> bool:
    return all(layer.kind in (*CELL_KINDS, "Dropout") for layer in layers[1:-1])


def check_attention(layer: Layer) -> None:
    if layer.heads < 1 or layer.input_dim % (2 * layer.heads):
        raise ValueError(
            f"a width of {layer.input_dim} is no multiple of twice {layer.heads} heads"
        )
    if not 1 <= layer.context <= MAX_CONTEXT:
        raise ValueError(f"a context must be from 1 to {MAX_CONTEXT:,} tokens")


def check_size(layers: int, parameters: int) -> None:
    if layers > MAX_LAYERS:
        raise ValueError(f"it has more than the limit of {MAX_LAYERS:,} layers")
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"it has more than the limit of {MAX_PARAMETERS:,} parameters")


def check(layers: Sequence[Layer], vocabulary: Vocabulary) -> None:
    """Raise ValueError unless the layers make a model. Kernels trust what passes this."""
    kinds = [layer.kind for layer in layers]
    if (
        kinds[:1] != ["Embedding"]
        or kinds[-1] != "Linear"
        or {"Embedding", "Linear"} & {*kinds[1:-1]}
    ):
        raise ValueError("its layers are not an embedding, recurrent layers and a linear output")
    if not any(layer.has_state for layer in layers):
        raise ValueError("it has no recurrent layer")
    width = len(vocabulary)
    for number, layer in enumerate(layers):
        if layer.input_dim != width or layer.hidden_dim < 1:
            raise ValueError(f"layer {number} takes {layer.input_dim} inputs, but is given {width}")
        if not (0 <= layer.rate < 1 and 0 <= layer.depth_rate < 1):
            raise ValueError(f"layer {number} has a rate outside 0 to 1")
        if layer.kind == "TRANSFORMER":
            check_attention(layer)
        for name, shape in layer.shapes.items():
            tensor = layer.tensors[name]
            if tensor.shape != shape:
                raise ValueError(f"{name} of layer {number} is {tensor.shape}, not {shape}")
            if not np.isfinite(tensor).all():
                raise ValueError(f"{name} of layer {number} holds NaN or infinity")
        width = layer.output_dim
    if width != len(vocabulary):
        raise ValueError(f"it has {width} outputs for {len(vocabulary)} tokens")
