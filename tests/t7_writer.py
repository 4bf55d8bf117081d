"""Writes small torch-rnn checkpoints, and computes what torch-rnn would."""

import itertools
import struct
from typing import NamedTuple

import numpy as np


class Module(NamedTuple):
    name: str
    fields: dict


class Function(NamedTuple):
    code: bytes


def serialise(value, tensor_type="Float"):
    indices = itertools.count(1)

    def string(content):
        return struct.pack("<i", len(content)) + content

    def header(name):
        return struct.pack("<ii", 4, next(indices)) + string(b"V 1") + string(name.encode())

    def write(value):
        if isinstance(value, Module):
            return header(value.name) + write(value.fields)
        if isinstance(value, Function):
            return struct.pack("<ii", 8, next(indices)) + string(value.code) + write({})
        if isinstance(value, np.ndarray):
            strides = [stride // value.itemsize for stride in value.strides]
            shape = struct.pack(f"<i{2 * value.ndim + 1}q", value.ndim, *value.shape, *strides, 2)
            flat = np.append(0, value).astype("<f8" if tensor_type == "Double" else "<f4")
            return (
                header(f"torch.{tensor_type}Tensor") + shape
                + header(f"torch.{tensor_type}Storage")
                + struct.pack("<q", flat.size) + flat.tobytes()
            )  # fmt: skip
        if isinstance(value, list):
            return write(dict(enumerate(value, 1)))
        if isinstance(value, dict):
            start = struct.pack("<iii", 3, next(indices), len(value))
            return start + b"".join(write(key) + write(item) for key, item in value.items())
        if isinstance(value, str):
            return struct.pack("<i", 2) + string(value.encode())
        if isinstance(value, bool):
            return struct.pack("<ii", 5, value)
        return struct.pack("<id", 1, value)

    return write(value)


def random_modules(size, cell, batchnorm):
    random = np.random.default_rng(0)

    def weighted(name, rows, columns, biases):
        weights = {
            "weight": random.normal(0, 0.5, (rows, columns)),
            "bias": random.normal(size=biases),
        }
        return Module(name, weights)

    width, hidden = 3, 4
    columns = hidden * (4 if cell == "nn.LSTM" else 1)
    modules = [Module("nn.LookupTable", {"weight": random.normal(size=(size, width))})]
    for inputs in (width, hidden):
        modules.append(weighted(cell, inputs + hidden, columns, columns))
        if batchnorm:
            names = "weight", "bias", "running_mean", batchnorm
            fields = dict(zip(names, random.uniform(0.3, 1.5, (4, hidden)), strict=True))
            view = Module("nn.View", {})
            modules += [view, Module("nn.BatchNormalization", fields | {"eps": 0.01}), view]
        modules.append(Module("nn.Dropout", {"p": 0.5, "train": True}))
    return [*modules, Module("nn.View", {}), weighted("nn.Linear", size, hidden, size)]


def checkpoint_bytes(tokens, modules, tensor_type="Float"):
    fields = {"idx_to_token": tokens, "net": Module("nn.Sequential", {"modules": modules})}
    hook = Function(b"\x1bLJ os.execute('touch ran')")
    return serialise({"model": Module("nn.LanguageModel", fields), "hook": hook}, tensor_type)


def mean_loss(modules, ids):
    x = modules[0].fields["weight"][ids[:-1]]
    for name, fields in modules[1:]:
        if name == "nn.Linear":
            x = x @ fields["weight"].T + fields["bias"]
        elif name == "nn.BatchNormalization":
            scale = fields.get("running_std")
            if scale is None:
                scale = 1 / np.sqrt(fields["running_var"] + fields["eps"])
            x = (x - fields["running_mean"]) * scale * fields["weight"] + fields["bias"]
        elif name in ("nn.LSTM", "nn.VanillaRNN"):
            h = c = np.zeros(len(fields["weight"]) - x.shape[1])
            outputs = []
            for row in x:
                sums = np.concatenate([row, h]) @ fields["weight"] + fields["bias"]
                if name == "nn.LSTM":
                    i, f, o, _ = np.split(1 / (1 + np.exp(-sums)), 4)
                    c = f * c + i * np.tanh(sums[-len(h) :])
                outputs.append(h := o * np.tanh(c) if name == "nn.LSTM" else np.tanh(sums))
            x = np.array(outputs)
    return np.mean(np.log(np.exp(x).sum(1)) - x[np.arange(len(x)), ids[1:]])
