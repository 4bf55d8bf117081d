"""What needs a real GPU. `make gpu-check` runs these, and test_placement.py."""

import json

import numpy as np
import pytest
import torch

from rnnlm.checkpoint import Layer
from rnnlm.nn import cudnn, gpu
from rnnlm.nn.model import LanguageModel
from tests.parity import assert_near, everything, pair
from tests.support import CELLS, prose, python, stats_of, weights_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

TRITON = "--device", "cuda", "--backend", "triton"


@pytest.fixture
def _without_cudnn(monkeypatch):
    monkeypatch.setattr(gpu, "is_cudnn_faster", lambda *_: False)


@pytest.mark.usefixtures("_without_cudnn")
@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(
    ("backend", "bf16", "steps", "rows", "width", "hidden", "zoneout"),
    [
        ("auto", False, 9, 5, 33, 70, 0), ("auto", True, 9, 5, 33, 70, 0),
        ("triton", False, 1, 1, 1, 1, 0), ("triton", False, 9, 37, 33, 70, 0.3),
        ("triton", True, 9, 64, 128, 128, 0), ("triton", False, 5, 19, 90, 301, 0.3),
        ("triton", True, 5, 64, 512, 512, 0),
    ],
)  # fmt: skip
def test_parity(kind, backend, bf16, steps, rows, width, hidden, zoneout):
    tuned, plain = (layer.cuda() for layer in pair(kind, width, hidden, zoneout, zoneout))
    tuned.backend = backend
    with cudnn.exact_float32():
        actual, wanted = everything(tuned, steps, rows, bf16), everything(plain, steps, rows)
    assert_near(actual, wanted, 0.04 if bf16 else 1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--layer-type GRIDGRU --use-masks",
        "--layer-type LSTM --carry-state --optimizer muon --muon-rate 0.002 --clip-norm 0.3",
        "--layer-type TRANSFORMER --heads 2 --accumulate 2",
    ],
)
def test_graphed_training_follows_the_cpu_and_resumes_there(cli, flags):
    cli.preprocess(prose(2000), "--mask-regex", "cat")
    flags = *flags.split(), "--max-batches", 8, "--double-seq-on", 1
    cli.train(*flags, "--num-epochs", 3, "--checkpoint-name", "cpu")
    cli.train(*flags, "--num-epochs", 2, *TRITON)
    cli("train", "--resume", "--num-epochs", 3, "--device", "cpu")
    for name in ("train_loss", "val_loss"):
        wanted = stats_of("cpu_2")[name]
        np.testing.assert_allclose(stats_of("models/output_2")[name], wanted, atol=1e-3)
    losses = [json.loads(cli("eval", "--json", *where).out)["loss"] for where in ((), TRITON)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_a_graph_draws_new_masks_at_every_step(cli):
    cli.preprocess("ab" * 2000)
    cli.train(*TRITON, "--learning-rate", 0, "--zoneout", 0.5, "--max-batches", 9, "--no-preinputs")
    assert len(set(stats_of()["train_loss"])) == 9


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("kind", ["GRIDGRU", "LSTM", "TRANSFORMER"])
def test_swapping_out_changes_nothing(prepared, kind, backend):
    flags = (
        "--layer-type",
        kind,
        "--seq-length",
        7,
        "--heads",
        2,
        "--num-layers",
        3,
        "--max-batches",
        2,
    )
    flags += "--device", "cuda", "--backend", backend
    prepared.train(*flags, "--checkpoint-name", "kept")
    prepared.train(*flags, "--swapoutlayers", 0, 1, 2, 3, 4)
    np.testing.assert_allclose(weights_of("models/output_0"), weights_of("kept_0"), atol=1e-5)


def test_swapping_out_saves_two_fifths():
    cells = [Layer("GRIDGRU", 1024, 1024)] * 4
    model = LanguageModel(
        [Layer("Embedding", 65, 1024), *cells, Layer("Linear", 1024, 65)], "triton"
    )
    tokens, results = torch.randint(65, (513, 64), device="cuda"), []
    for swapped in ((), range(6)):
        for number in swapped:
            model.swap_out(number)
        torch.cuda.reset_peak_memory_stats()
        loss = model.cuda().loss(tokens[:-1], tokens[1:], torch.full((512, 64), 2.0**-15)).nats
        gradients = [each.cpu() for each in torch.autograd.grad(loss, list(model.parameters()))]
        results.append((torch.cuda.max_memory_allocated(), gradients))
    torch.testing.assert_close(results[1][1], results[0][1])
    assert results[1][0] <= 0.6 * results[0][0]


def test_running_out_of_memory_is_one_line(prepared):
    script = (
        "import sys, torch, rnnlm.cli; torch.cuda.set_per_process_memory_fraction(0.001);"
        "sys.exit(rnnlm.cli.main(['train', '--device', 'cuda', '--hidden-dim', '2048']))"
    )
    said = python("-c", script, check=False).stderr.decode()
    assert "Traceback" not in said
    assert "--batch-size" in said.splitlines()[-1]
