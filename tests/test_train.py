import json
import math
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rnnlm import checkpoint
from rnnlm.corpus.dataset import open_dataset
from rnnlm.nn import cpu
from rnnlm.nn.model import LanguageModel, Loss
from rnnlm.training.batches import Epoch
from rnnlm.training.options import TrainOptions
from tests.support import (
    CELLS,
    ROOT,
    TINY,
    prose,
    read_json,
    stats_of,
    tensor_of,
    tokens_of,
    weights_of,
    write_dataset,
)


@pytest.mark.parametrize("kind", CELLS)
def test_each_cell_learns_and_both_paths_agree(prepared, kind):
    flags = "--layer-type", kind.lower(), "--learning-rate", 0.02, "--warmup-iters", 0
    noise = "--zoneout", 0.1, "--dropout", 0.1, "--num-epochs", 3
    for backend in ("auto", "reference"):
        prepared.train(*flags, *noise, "--backend", backend, "--checkpoint-name", backend)
    tuned, plain = stats_of("auto_2"), stats_of("reference_2")
    assert tuned["val_loss"][-1] < 0.6 * tuned["train_loss"][0]
    for key in tuned:
        np.testing.assert_allclose(tuned[key], plain[key], atol=2e-3)
    figures = json.loads(prepared("eval", "--checkpoint", "auto_2", "--json").out)
    assert figures["loss"] == pytest.approx(tuned["val_loss"][-1], abs=1e-6)


@pytest.mark.parametrize("carry", [False, True])
def test_the_loop_equals_stock_pytorch(cli, carry):
    """Preinputs or carried state, masks, clamping, decay and the schedule, on torch's own parts."""
    cli.preprocess(None, "--mask-regex", "the|dog")
    cli.train("--layer-type", "LSTM", "--learning-rate", 0, "--checkpoint-name", "start")
    cli.train(
        "--load-model", "start_0", "--use-masks", "--num-epochs", 3, "--max-batches", 4,
        "--learning-rate", 0.01, "--warmup-iters", 6, "--lrdecay-every", 2, "--lrdecay-factor", 0.3,
        "--grad-clip", 0.004, "--weight-decay", 0.5, "--carry-state", int(carry),
    )  # fmt: skip

    size = len(tokens_of())
    parts = torch.nn.Embedding(size, 12), torch.nn.LSTM(12, 20, 2), torch.nn.Linear(20, size)
    embedding, lstm, linear = parts
    parameters = [parameter for part in parts for parameter in part.parameters()]
    torch.nn.utils.vector_to_parameters(torch.tensor(weights_of("start_0")), parameters)
    groups = [
        {"params": [p for p in parameters if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((2, 0.5), (1, 0))
    ]
    optimizer, losses = torch.optim.AdamW(groups), []
    options = TrainOptions(batch_size=8, seq_length=16, max_batches=4, seed=1, carry_state=carry)
    with open_dataset(options.input_h5, None, use_masks=True) as dataset:
        for number in range(3):
            state = None
            for batch in Epoch(dataset.splits["train"], options, number).batches():
                if not carry:
                    has_past = batch.has_past.T
                    state = [part * has_past for part in lstm(embedding(batch.preinputs))[1]]
                features, state = lstm(
                    embedding(batch.inputs), state and [s.detach() for s in state]
                )
                picked = (
                    linear(features).log_softmax(-1).gather(-1, batch.targets.long()[..., None])
                )
                loss = -(picked[..., 0] * batch.shares).sum()
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_value_(parameters, 0.004)
                for group in optimizer.param_groups:
                    group["lr"] = 0.01 * 0.3 ** (number // 2) * min(0.1 + 0.15 * len(losses), 1)
                optimizer.step()
                losses.append(loss.item())

    stats = stats_of("models/output_2")
    np.testing.assert_allclose(stats["train_loss"], losses, atol=1e-5)
    assert stats["train_loss_i"] == [step / 4 for step in range(12)]
    assert stats["val_loss_i"] == [0, 1, 2]
    wanted = torch.nn.utils.parameters_to_vector(parameters).detach()
    np.testing.assert_allclose(weights_of("models/output_2"), wanted, atol=1e-4)


def test_no_warm_up_means_the_full_rate(prepared):
    assert set(re.findall(r"lr (\S+),", prepared.train("--warmup-iters", 0).err)) == {"2.00e-03"}


def test_a_fully_masked_batch_changes_nothing(cli):
    ids = np.arange(257) % 3
    mask = (np.arange(257) <= 16).astype("u1")
    write_dataset("long", list("abc"), train=ids, train_mask=mask)
    write_dataset("short", list("abc"), train=ids[:17], train_mask=mask[:17])
    for name in ("long", "short"):
        flags = "--input-h5", f"{name}.h5", "--checkpoint-name", f"m/{name}", "--batch-size", 1
        cli.train(*flags, "--use-masks", "--weight-decay", 0.1)
    np.testing.assert_array_equal(weights_of("m/long_0"), weights_of("m/short_0"))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_bf16_keeps_float32_weights_and_sums(prepared, monkeypatch, backend):
    monkeypatch.setattr(cpu, "has_bf16", lambda: True)
    prepared.train("--checkpoint-name", "full")
    prepared.train("--bf16", "--backend", backend)
    weights = weights_of("models/output_0")
    assert (weights.view("u4") & 0xFFFF != 0).mean() > 0.99
    assert 0 < np.abs(weights - weights_of("full_0")).mean() < 1e-3
    assert stats_of()["val_loss"] == [
        pytest.approx(json.loads(prepared("eval", "-json").out)["loss"], abs=1e-5)
    ]


def test_bf16_without_the_instructions_is_float32_and_says_so(prepared, monkeypatch):
    monkeypatch.setattr(cpu, "has_bf16", lambda: False)
    prepared.train("--checkpoint-name", "full")
    assert "float32" in prepared.train("--bf16").err
    np.testing.assert_array_equal(weights_of("models/output_0"), weights_of("full_0"))


def test_fine_tuning_matches_tokens_and_applies_rates(prepared):
    prepared.train("--checkpoint-name", "old", "--num-epochs", 5, "--learning-rate", 0.02)
    prepared.preprocess("Ωz .\n" + prose(seed=1).replace("dog", "cat"))
    tune = "--load-model", "old_4", "--learning-rate", 0
    prepared.train(*tune, "--dropout", 0.25, "--zoneout", 0.1, "--checkpoint-name", "noisy")
    layers = read_json("noisy_0.json")["layers"]
    assert [layer.get("p", layer.get("zoneout_p")) for layer in layers[1:-1]] == [0.1, 0.25] * 2
    prepared.train("--load-model", "noisy_0", "--dropout", 0, "--checkpoint-name", "again")
    assert [layer.get("zoneout_p") for layer in read_json("again_0.json")["layers"][1:-1]] == [
        0.1
    ] * 2

    prepared.train(*tune)
    old, new = tokens_of("old_4.json"), tokens_of("models/output_0.json")
    assert new == tokens_of() != old
    for layer, name in ((0, "weight"), (-1, "weight"), (-1, "bias")):
        before, after = tensor_of("old_4", layer, name), tensor_of("models/output_0", layer, name)
        for token in set(old) & set(new):
            np.testing.assert_array_equal(after[new.index(token)], before[old.index(token)])
    stood = json.loads(prepared("eval", "--checkpoint", "old_4", "--json").out)["loss"]
    assert stats_of()["val_loss"][0] < stood + 0.02
    assert "--hidden-dim is 20" in prepared.refuses("train", *tune, "--hidden-dim", 64)


def test_an_lstm_with_zoneout_has_a_type_that_pytorch_rnn_does_not_know(prepared):
    for zoneout, name in ((0, "PTLSTM"), (0.1, "ZoneoutLSTM")):
        prepared.train("--layer-type", "LSTM", "--zoneout", zoneout)
        assert read_json("models/output_0.json")["layers"][1]["type"] == name
        assert checkpoint.load("models/output_0").layers[1].rate == zoneout


@pytest.mark.parametrize("size", [20, 150, 2000])
def test_short_texts_train_with_default_flags(cli, size):
    cli.preprocess(prose()[:size])
    result = cli("train", "--num-epochs", 2, "--checkpoint-name", "new/deep/folder")
    assert result.err.count("shrank the batch") == 1
    assert len(stats_of("new/deep/folder_1")["val_loss"]) == 2


def test_no_validation_split(cli):
    cli.preprocess(None, "--val-frac", 0, "--test-frac", 0)
    cli.train("--num-epochs", 2)
    np.testing.assert_array_equal(weights_of("models/output_best"), weights_of("models/output_1"))
    assert "--patience" in cli.refuses("train", "--patience", 2)


def test_max_batches_val_scores_the_start_of_the_split(prepared):
    prepared.train("--max-batches-val", 1)
    text = prose()
    start = text[-2 * (len(text) // 10) :][: 8 * 16 + 1]
    figures = json.loads(prepared("eval", "--text", "-", "--json", stdin=start.encode()).out)
    assert stats_of()["val_loss"] == [pytest.approx(figures["loss"], abs=1e-6)]


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_one_bad_step_is_skipped(prepared, monkeypatch, fault):
    prepared.train("--max-batches", 2, "--checkpoint-name", "two")
    real, calls = LanguageModel.loss, []

    def spoiled(model, *arguments):
        loss, *rest = real(model, *arguments)
        calls.append(loss)
        if len(calls) == 3 and fault == "loss":
            loss = loss + math.nan
        elif len(calls) == 3:
            model.layers[1].bias.register_hook(lambda grad: grad + math.inf)
        return Loss(loss, *rest)

    monkeypatch.setattr(LanguageModel, "loss", spoiled)
    assert re.search(f"Skipped step 3.*{fault}", prepared.train("--max-batches", 3).err)
    np.testing.assert_array_equal(weights_of("models/output_0"), weights_of("two_0"))


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("flags", [[], ["--max-batches", 1], ["--learning-rate", 1e300]])
def test_divergence_stops_with_a_cause(prepared, kind, flags):
    result = prepared.attempt("train", *TINY, "--layer-type", kind, "--learning-rate", 1e30, *flags)
    assert result.status == 1
    assert re.match("error: training diverged.*--learning-rate", result.err.splitlines()[-1])
    assert not list(Path("models").glob("*.0"))
    assert checkpoint.load("models/output_resume").notes["updates"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "cuda:99"], "--device"),
        (["--device", "toaster"], "--device"),
        (["--device", "meta"], "--device"),
        (["--layerdevices", "0,1,cuda:99"], "--layerdevices"),
        (["--layerdevices", "0,4,cpu"], "layers 0 to 3"),
        (["--layerdevices", "2,1,cpu"], "START,END,DEVICE"),
        (["--swapoutlayers", "4"], "--swapoutlayers"),
        (["--hidden-dim", 10**6], "--hidden-dim"),
        (["--num-layers", 10**12], "--num-layers"),
        (["--use-masks"], "--mask-regex"),
        (["--layer-type", "LSTM", "--zoneout-depth", 0.1], "--zoneout-depth"),
        (["--input-h5", "nothing.h5"], "nothing.h5"),
        (["--load-model", "nothing"], "nothing"),
        (["--checkpoint-name", "models/"], "--checkpoint-name"),
    ],
    ids=str,
)
def test_mistakes_are_refused_before_any_file_changes(trained, flags, cause):
    before = sorted(os.listdir("models"))
    assert cause in trained.refuses("train", *flags)
    assert sorted(os.listdir("models")) == before


def test_divergence_is_noticed_with_no_validation_split(cli):
    cli.preprocess(prose()[:100], "--val-frac", 0)
    assert "diverged" in cli.attempt("train", *TINY, "--learning-rate", 1e30).err
    assert not list(Path("models").glob("*.0"))


def test_a_model_too_large_for_memory(prepared, monkeypatch):
    monkeypatch.setattr("rnnlm.training.memory._capacity", lambda device: 8e9)
    assert re.search("GB.*--hidden-dim", prepared.refuses("train", "--hidden-dim", 8000))


def test_another_datasets_json_is_refused(prepared):
    prepared.preprocess(prose()[::-1], "--output-h5", "reversed.h5")
    assert "--input-json" in prepared.refuses("train", "--input-json", "reversed.json")
    write_dataset("wide", list("abcd"), train=np.arange(99) % 4)
    write_dataset("narrow", {"1": "a", "2": "b"}, train=np.arange(99) % 2 + 1)
    write_dataset("lua", {"1": "a", "2": "b", "3": "c"})
    for h5, vocabulary in (
        ("wide", "narrow"),
        ("wide", "lua"),
        ("narrow", "lua"),
        ("wide", "reversed"),
    ):
        flags = "--input-h5", f"{h5}.h5", "--input-json", f"{vocabulary}.json"
        assert "not the vocabulary" in prepared.refuses("train", *flags)


def test_a_pipe_gets_plain_lines(prepared):
    result = prepared.train("--print-every", 5, "--max-batches", 10)
    pattern = r"^epoch 0, step (\d+)/10, loss [\d.]+, lr \S+, [\d,]+ tokens/s, [\d:]+ left$"
    assert re.findall(pattern, result.err, re.MULTILINE) == ["5", "10"]
    assert "\r" not in result.err
    nats, bits = re.match(r"epoch 0: val loss (\S+) nats, (\S+) bits/char", result.out).groups()
    assert float(bits) == pytest.approx(float(nats) / math.log(2), abs=2e-4)
    assert len(result.out) > 250


def test_a_terminal_gets_a_bar(prepared):
    ours, theirs = pty.openpty()
    flags = "--seq-length", "1", "--batch-size", "4"
    command = [sys.executable, ROOT / "train.py", *TINY, *flags]
    screen = b""
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=theirs, check=True)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs) as process:
        while b"Finished" not in screen and b"rror" not in screen:
            screen += os.read(ours, 4096)
    assert process.returncode == 0
    assert re.search(rb"\repoch 0 \|.*\| \d+/\d+, loss .*, lr .* tokens/s, .* left", screen)
    assert b"epoch 0, step" not in screen
