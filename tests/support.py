"""Small inputs, and readers that share no code with rnnlm."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

from rnnlm.checkpoint import Checkpoint, Layer, native
from rnnlm.corpus.text import BYTES, TextSettings
from rnnlm.corpus.vocabulary import Vocabulary

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"
CELLS = ["GRIDGRU", "GRU", "LSTM", "RNN"]
TINY = (
    "--embedding-dim", "12", "--hidden-dim", "20", "--batch-size", "8", "--seq-length", "16",
    "--num-epochs", "1", "--seed", "1", "--device", "cpu",
)  # fmt: skip


def prose(words=700, seed=0):
    vocabulary = ["the", "cat", "sat", "on", "a", "mat", "café", "dog", "ran.\n", "slept.\n"]
    return " ".join(random.Random(seed).choices(vocabulary, k=words)).replace("\n ", "\n")


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, change):
    document = read_json(path)
    change(document)
    Path(path).write_text(json.dumps(document))


def tokens_of(path="data/tiny-shakespeare.json"):
    entries = read_json(path)["idx_to_token"]
    return [entry.encode() if isinstance(entry, str) else bytes(entry) for entry in entries]


def arrays_of(path="data/tiny-shakespeare.h5"):
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


def whole(suffix="", stem="data/tiny-shakespeare"):
    arrays = arrays_of(f"{stem}.h5")
    return np.concatenate([arrays[name + suffix] for name in ("train", "val", "test")])


def spelled(stem="data/tiny-shakespeare"):
    """The dataset as a list of tokens."""
    tokens = tokens_of(f"{stem}.json")
    return [tokens[index] for index in whole(stem=stem)]


def write_dataset(stem, entries, **arrays):
    """A dataset as another tool would write it."""
    Path(f"{stem}.json").write_text(json.dumps({"idx_to_token": entries}))
    with h5py.File(f"{stem}.h5", "w") as file:
        for name, array in arrays.items():
            file[name] = array


def weights_of(stem):
    return np.fromfile(f"{stem}.0", "<f4")


def tensor_of(stem, layer, name):
    entry = read_json(f"{stem}.json")["layers"][layer][name]
    return weights_of(stem)[entry["offset"] :][: np.prod(entry["size"])].reshape(entry["size"])


def stats_of(stem="models/output_0"):
    return read_json(f"{stem}_stats.json")


def python(*arguments, env=None, check=True, **settings):
    """Run a new interpreter."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, env=environment, timeout=500, **settings)
    assert not (check and done.returncode), (done.stdout + done.stderr).decode()[-3000:]
    return done


def random_checkpoint(kind="GRIDGRU", tokens=None, rate=0.0, seed=0, width=10, hidden=14):
    """Untrained, with weights large enough that the state matters."""
    tokens = tuple(t.encode() if isinstance(t, str) else t for t in tokens or "\nabcAB é")
    extra = {"heads": 1, "context": 6} if kind == "TRANSFORMER" else {}
    layers = [Layer("Embedding", len(tokens), width)]
    for _ in range(2):
        rates = rate, rate / 2 * (kind == "GRIDGRU")
        layers.append(Layer(kind, layers[-1].output_dim, hidden, *rates, **extra))
    layers.append(Layer("Linear", layers[-1].output_dim, len(tokens)))
    draw = np.random.default_rng(seed).normal
    for layer in layers:
        scale = 1 if layer.kind == "Embedding" else 0.2 if kind == "RNN" else 0.4
        for name, shape in layer.shapes.items():
            layer.tensors[name] = draw(0, scale, shape).astype(np.float32)
    is_bytes = any(token.decode(errors="ignore").encode() != token for token in tokens)
    return Checkpoint(layers, Vocabulary(tokens, BYTES if is_bytes else TextSettings()))


def saved(checkpoint, stem="model"):
    document, weights = native.encode(checkpoint)
    Path(f"{stem}.json").write_text(json.dumps(document))
    weights.tofile(f"{stem}.0")
    return str(stem)
