"""Real files from pytorch-rnn and torch-rnn give their recorded answers."""

import json

import numpy as np
import pytest
import torch

from rnnlm import checkpoint
from rnnlm.checkpoint import native
from rnnlm.nn.model import LanguageModel
from tests.support import read_json, stats_of, weights_of

NAMES = ["gridgru", "gridgru-zoneout", "lstm"]
both_paths = pytest.mark.parametrize("backend", ["auto", "reference"])


@both_paths
@pytest.mark.parametrize("name", NAMES)
def test_logits_loss_and_gradients(shared, name, backend):
    folder = shared / "pytorch-rnn"
    recorded = np.load(folder / f"{name}.npz")
    model = LanguageModel(checkpoint.load(str(folder / name)).layers, backend).eval()
    ids = torch.tensor(recorded["ids"])[:, None]
    np.testing.assert_allclose(model(ids[:-1])[0][:, 0].detach(), recorded["logits"], atol=1e-4)
    loss = model.loss(ids[:-1], ids[1:], torch.full(ids[1:].shape, 1 / ids[1:].numel()))[0]
    assert loss.item() == pytest.approx(read_json(folder / "expected.json")[name]["loss"], abs=1e-4)
    if "zoneout" not in name:
        loss.backward()
        for key, parameter in model.layers.named_parameters():
            np.testing.assert_allclose(parameter.grad, recorded[f"grad.{key}"], atol=1e-4)


def check_answers(cli, path, expected, text, backend):
    model = "-checkpoint", path, "--backend", backend
    figures = json.loads(cli("eval", *model, "--text", "-", "--json", stdin=text.encode()).out)
    assert figures["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    sample = cli("sample", *model, "-start_text", expected["prompt"], "-length", 40, "-sample", 0)
    assert sample.out == expected["prompt"] + expected["greedy_40"]


@both_paths
@pytest.mark.parametrize("name", NAMES)
def test_pytorch_rnn_through_the_commands(cli, shared, name, backend):
    expected = read_json(shared / "pytorch-rnn/expected.json")[name]
    check_answers(cli, shared / f"pytorch-rnn/{name}.json", expected, expected["text"], backend)


@both_paths
@pytest.mark.parametrize("name", ["towns", "li-qingzhao"])
def test_torch_rnn_through_the_commands(cli, shared, name, backend):
    if name == "towns":
        text = (shared / "torch-rnn/towns.txt").read_bytes().decode()
        tenth = len(text) // 10
        text = text[-2 * tenth : -tenth]
    else:
        text = (shared / "corpora/li-qingzhao.txt").read_bytes().decode()[:2000]
    expected = read_json(shared / "torch-rnn/expected.json")[name]
    check_answers(cli, shared / f"torch-rnn/{name}.t7", expected, text, backend)


@pytest.mark.parametrize("name", ["gridgru", "lstm"])
def test_saving_gives_pytorch_rnn_its_own_bytes_back(shared, name):
    stem = shared / "pytorch-rnn" / name
    document, weights = native.encode(checkpoint.load(str(stem)))
    theirs = read_json(f"{stem}.json")
    np.testing.assert_array_equal(weights, weights_of(stem))
    assert document["idx_to_token"] == theirs["idx_to_token"]
    for ours, entry in zip(document["layers"], theirs["layers"], strict=True):
        assert entry.items() <= ours.items()


@pytest.mark.parametrize("dataset", ["pytorch-rnn/dataset.h5", "torch-rnn/li-qingzhao.h5"])
def test_their_datasets_train(cli, shared, dataset):
    cli.train("--input-h5", shared / dataset, "--learning-rate", 0.01, "--num-epochs", 2)
    stats = stats_of("models/output_1")
    assert stats["val_loss"][1] < stats["train_loss"][0] - 0.5


def test_fine_tuning_a_t7_starts_where_it_stood(cli, shared):
    model, data = (shared / f"torch-rnn/li-qingzhao.{suffix}" for suffix in ("t7", "h5"))
    before = json.loads(cli("eval", "-checkpoint", model, "-input_h5", data, "-json").out)
    cli("train", "-init_from", model, "-input_h5", data, "-max_epochs", 1, "-learning_rate", 0)
    assert stats_of()["val_loss"] == [pytest.approx(before["loss"], abs=1e-5)]


def test_real_gb18030(cli, shared):
    path = shared / "corpora/li-qingzhao-gb18030-crlf.txt"
    message = cli.refuses("preprocess", "--input", path)
    assert all(part in message for part in (path.name, "line 1", "--encoding"))
    cli("preprocess", "--input", path, "--encoding", "gb18030")
    assert "常" in read_json("data/tiny-shakespeare.json")["idx_to_token"]
