"""The replayed training step, on a stand-in for CUDA graphs.

As with the real ones, a capture changes no tensor that was there before it and may not read one,
and a replay repeats the same operations on the same memory, with no Python.
"""

import contextlib
import types

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnnlm.training.learner import Learner
from tests.support import stats_of, weights_of

aten = torch.ops.aten


class Graph(TorchDispatchMode):
    captures = replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation not in (aten._local_scalar_dense.default, aten.nonzero.default)
        for leaf in tree_leaves((args, kwargs)):
            if torch.is_tensor(leaf) and (storage := leaf.untyped_storage()) not in self.before:
                self.before[storage] = storage.clone()
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            held = tree_map_only(torch.Tensor, aten.alias, (args, kwargs or {}, result))
            self.operations.append((operation, *held))
        return result

    @contextlib.contextmanager
    def capture(self, stream):
        Graph.captures += 1
        with self:
            yield
        for storage, content in self.before.items():
            storage.copy_(content)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operation, args, kwargs, results in self.operations:
            fresh = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old):
                    old.data.copy_(new)


@pytest.fixture
def replaying(monkeypatch):
    def switch_on():
        nothing = contextlib.nullcontext
        stand_ins = types.SimpleNamespace(
            CUDAGraph=Graph, graph=Graph.capture, Stream=lambda device: None, stream=nothing,
            device=nothing, synchronize=lambda: None,
        )  # fmt: skip
        for name, value in vars(stand_ins).items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(Learner, "_can_replay", lambda learner: True)
        Graph.captures = Graph.replays = 0

    return switch_on


@pytest.mark.parametrize(
    "flags",
    [
        "--layer-type GRU --carry-state --optimizer muon --clip-norm 0.2 --weight-decay 0.1",
        "--layer-type TRANSFORMER --heads 2 --accumulate 2 --schedule linear --checkpoint-every 3",
    ],
)
def test_replayed_steps_equal_plain_ones(cli, replaying, flags):
    """Some batches are wholly masked, and must change nothing."""
    cli.preprocess("abcabd" * 3 + ("x" * 40 + "abcabd" * 2) * 9, "--mask-regex", "x+")
    flags = *flags.split(), "--backend", "reference", "--use-masks", "--num-layers", 1
    flags += "--batch-size", 2, "--seq-length", 3, "--max-batches", 12, "--warmup-iters", 0
    flags += "--num-epochs", 2, "--double-seq-on", 1
    plain = cli.train(*flags, "--checkpoint-name", "plain").err
    replaying()
    assert cli.train(*flags).err.count("all masked") == plain.count("all masked") > 0
    assert (Graph.captures, Graph.replays) == (2, 20)
    for key, values in stats_of("plain_1").items():
        np.testing.assert_allclose(stats_of("models/output_1")[key], values, atol=1e-5)
    np.testing.assert_allclose(weights_of("models/output_1"), weights_of("plain_1"), atol=1e-5)


def test_a_diverging_run_stops_with_finite_weights(prepared, replaying):
    replaying()
    flags = "--backend", "reference", "--learning-rate", 1e30, "--seq-length", 2, "--hidden-dim", 4
    result = prepared.attempt("train", *flags, "--device", "cpu", "--batch-size", 2)
    assert (result.status, result.err.count("Skipped step")) == (1, 10)
    assert "diverged" in result.err
