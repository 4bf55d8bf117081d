"""pytorch-rnn's checkpoint format, which is also rnnlm's: NAME.json and NAME.0."""

import dataclasses
import hashlib
import operator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnlm import files
from rnnlm.checkpoint import storage
from rnnlm.checkpoint.layers import Checkpoint, Layer, check, check_size
from rnnlm.corpus.vocabulary import Vocabulary, own_keys
from rnnlm.errors import UserError

Weights = NDArray[np.float32]

_KINDS = {
    "Embedding": "Embedding", "LookupTable": "Embedding", "Linear": "Linear",
    "Dropout": "Dropout", "ZMDropout": "Dropout",
    "LayerNorm": "LayerNorm", "TRANSFORMER": "TRANSFORMER",
    "GRIDGRU": "GRIDGRU", "GRU": "GRU", "RNN": "RNN", "PTLSTM": "LSTM", "ZoneoutLSTM": "LSTM",
}  # fmt: skip


def encode(checkpoint: Checkpoint) -> tuple[dict[str, Any], Weights]:
    """The JSON document and the flat weights."""
    entries, parts, offset = [], [], 0
    for layer in checkpoint.layers:
        entry = _settings(layer)
        for name, shape in layer.shapes.items():
            stride = [*shape[1:], 1]
            entry[name] = {"size": list(shape), "stride": stride, "offset": offset, "storage": 0}
            parts.append(layer.tensors[name].ravel())
            offset += parts[-1].size
        entries.append(entry)
    weights = np.concatenate(parts, dtype="<f4")
    document = {"layers": entries, **checkpoint.vocabulary.to_json()}
    document["rnnlm"] |= {
        "weights_sha256": _checksum(weights),
        "model_sha256": files.json_digest([entries, checkpoint.vocabulary.digest()]),
        "notes": checkpoint.notes,
    }
    return document, weights


def decode(document: dict[str, Any], weights: Weights, path: Path) -> Checkpoint:
    with files.parsing(path):
        vocabulary = Vocabulary.from_json(document, path)
        entries, own = document["layers"], document.get("rnnlm")
        if own is not None and own["model_sha256"] != files.json_digest(
            [entries, vocabulary.digest()]
        ):
            raise ValueError("its layers or tokens were edited, and no longer match their checksum")
        check_size(len(entries), 0)
        layers: list[Layer] = []
        for entry in entries:
            layers.append(_layer(entry, weights, layers[-1].output_dim if layers else 0))
        # Twice, since the output layer may share the embedding's weights.
        if sum(layer.parameter_count for layer in layers) > 2 * len(weights):
            raise ValueError("its tensors overlap")
        layers = [_contiguous(layer) for layer in layers]
        check(layers, vocabulary)
        return Checkpoint(layers, vocabulary, dict(own["notes"]) if own else {})


def read(path: Path) -> Checkpoint:
    document = files.read_json(path)
    if "layers" not in document:
        raise UserError(f"{path} has no layers, so it is not a checkpoint")
    weights_path = path.with_suffix(".0")
    with files.parsing(path):
        own = own_keys(document, path) or {}
        # NAME_best is two files that cannot be replaced at once. In between, the epoch's serves.
        twin = [path.with_name(own["same_weights_as"])] if "same_weights_as" in own else []
        for candidate in filter(Path.is_file, [weights_path, *twin]):
            check_size(0, candidate.stat().st_size // 4)
            weights = np.fromfile(candidate, "<f4")
            if not own or own["weights_sha256"] == _checksum(weights):
                return decode(document, weights, path)
    if not weights_path.is_file():
        raise UserError(f"{weights_path} is missing; it holds the weights of {path}, so copy both")
    raise UserError(f"{weights_path} is cut off or altered: it fails the checksum in {path}")


def _checksum(weights: Weights) -> str:
    return hashlib.sha256(weights.data).hexdigest()


def _settings(layer: Layer) -> dict[str, Any]:
    if layer.kind == "Dropout":
        return {"type": "Dropout", "p": layer.rate}
    if not layer.has_state:
        return {"type": layer.kind}
    entry = {"type": layer.kind, "input_dim": layer.input_dim, "hidden_dim": layer.hidden_dim}
    if layer.kind == "TRANSFORMER":
        return entry | {"heads": layer.heads, "context": layer.context}
    if layer.kind == "LSTM":
        # pytorch-rnn would ignore an LSTM's zoneout, so it must not recognise one that has it.
        entry["type"] = "ZoneoutLSTM" if layer.rate else "PTLSTM"
    rates = zip(("zoneout_p", "zoneout_pd"), layer.zoneout, strict=False)
    return entry | {name: rate for name, (rate, _) in rates}


def _layer(entry: dict[str, Any], weights: Weights, width: int) -> Layer:
    if entry["type"] not in _KINDS:
        raise ValueError(f"it has a layer of unknown type {entry['type']!r}")
    kind = _KINDS[entry["type"]]
    if kind == "Dropout":
        return Layer(kind, width, width, float(entry["p"]))
    if kind == "LayerNorm":
        layer = Layer(kind, width, width)
    elif kind in ("Embedding", "Linear"):
        rows, columns = map(operator.index, entry["weight"]["size"])
        layer = Layer(kind, *((rows, columns) if kind == "Embedding" else (columns, rows)))
    else:
        sizes = operator.index(entry["input_dim"]), operator.index(entry["hidden_dim"])
        rates = float(entry.get("zoneout_p", 0)), float(entry.get("zoneout_pd", 0))
        attention = operator.index(entry.get("heads", 0)), operator.index(entry.get("context", 0))
        layer = Layer(kind, *sizes, *rates, *attention)
    for name in layer.shapes:
        tensor = entry[name]
        if tensor["storage"] != 0:
            raise ValueError("a tensor lies in a second weight file")
        layer.tensors[name] = storage.view(
            weights, tensor["size"], tensor["stride"], tensor["offset"]
        )
        if layer.tensors[name].shape != layer.shapes[name]:
            raise ValueError(f"the size of a {name} does not fit its {entry['type']} layer")
    return layer


def _contiguous(layer: Layer) -> Layer:
    tensors = {
        name: np.ascontiguousarray(value, np.float32) for name, value in layer.tensors.items()
    }
    return dataclasses.replace(layer, tensors=tensors)
