"""Muon, schedules, clipping, accumulation, weight dropout, the time budget and the preset."""

import itertools
import json
import math
import re
import shlex
import time

import numpy as np
import pytest
import torch

from rnnlm import checkpoint
from rnnlm.checkpoint import Layer
from rnnlm.nn.layers import RECURRENT
from rnnlm.nn.model import LanguageModel
from rnnlm.training import muon, preset, validation
from rnnlm.training.learner import Learner
from rnnlm.training.optimizer import Optimizer
from rnnlm.training.options import TrainOptions
from tests.support import CELLS, TINY, prose, stats_of, weights_of, write_dataset
from tests.test_resume import assert_same_run, train_until


def rates_in(log):
    return [float(rate) for rate in re.findall(r"lr (\S+),", log)]


@pytest.fixture
def fake_clock(monkeypatch):
    """Each reading of the clock takes 10 ms."""
    readings = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(readings) / 100)


@pytest.mark.parametrize("shape", [(80, 20), (20, 80)])
def test_muon_keeps_singular_vectors_and_evens_the_values(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = u.T @ muon.orthogonalise(u * torch.logspace(-3, -4.5, 20) @ v) @ v.T
    assert (values - values.diag().diag()).abs().max() < 0.01
    assert 0.7 < values.diag().min() < values.diag().max() < 1.3
    assert not muon.orthogonalise(torch.zeros(shape)).any()


@pytest.mark.parametrize("kind", [*CELLS, "TRANSFORMER"])
def test_muon_learns_and_resumes_exactly(prepared, kind):
    given = (
        "--layer-type", kind, "--heads", "2", "--optimizer", "muon", "--schedule", "cosine",
        "--num-epochs", "2", "--warmup-iters", "0", "--muon-rate", "0.05",
        "--accumulate", "2", "--clip-norm", "1",
        "--carry-state", "--weight-dropout", "0" if kind == "TRANSFORMER" else "0.2",
    )  # fmt: skip
    prepared.train(*given, "--checkpoint-name", "unbroken")
    assert not train_until(3, *TINY, *given)
    prepared("train", "--resume")
    assert_same_run("models/output_1", "unbroken_1")
    prepared.train(*given, "--muon-rate", 0)
    assert (
        stats_of("unbroken_1")["val_loss"][-1] < stats_of("models/output_1")["val_loss"][-1] - 0.1
    )


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["linear"], [1 - step / 8 for step in range(8)]),
        (["linear", "--decay-fraction", 0.5], [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        (["cosine"], [(1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)]),
    ],
)
def test_schedules(prepared, flags, wanted):
    length = "--num-epochs", 2, "--max-batches", 4, "--warmup-iters", 0
    log = prepared.train(*length, "--schedule", *flags).err
    assert rates_in(log) == pytest.approx([0.002 * factor for factor in wanted], rel=0.005)


@pytest.mark.parametrize("limit", [0.5, 1000])
def test_clipping_by_norm_equals_torch(limit):
    model = LanguageModel([Layer("Embedding", 3, 4), Layer("GRU", 4, 5), Layer("Linear", 5, 3)])
    twins = [torch.zeros_like(parameter) for parameter in model.parameters()]
    for parameter, twin in zip(model.parameters(), twins, strict=True):
        twin.grad = torch.randn_like(twin)
        parameter.grad = twin.grad.clone()
    Optimizer(model, TrainOptions(clip_norm=limit, grad_clip=0)).step(
        torch.tensor(1.0), torch.tensor(True)
    )
    torch.nn.utils.clip_grad_norm_(twins, limit)
    torch.testing.assert_close([p.grad for p in model.parameters()], [t.grad for t in twins])


@pytest.mark.parametrize("state", ["--no-offset", "--carry-state", "--no-preinputs"])
def test_accumulating_equals_a_larger_batch(cli, state):
    cli.preprocess(None, "--mask-regex", "^the.*")
    cli.train(state, "--use-masks", "--batch-size", 6, "--checkpoint-name", "large")
    cli.train(state, "--use-masks", "--batch-size", 1, "--accumulate", 6)
    for key, values in stats_of("large_0").items():
        np.testing.assert_allclose(stats_of()[key], values, atol=1e-5)
    np.testing.assert_allclose(weights_of("models/output_0"), weights_of("large_0"), atol=1e-4)


def test_training_accuracy_and_a_zero_start_agree_with_eval(cli):
    cli.preprocess(prose()[:200], "--val-frac", 0, "--test-frac", 0)
    cli.train("--seq-length", 199, "--learning-rate", 0, "--no-preinputs")
    figures = json.loads(cli("eval", "--split", "train", "--json").out)
    assert stats_of()["train_accuracy"] == [pytest.approx(figures["accuracy"])]
    assert stats_of()["train_loss"] == [pytest.approx(figures["loss"])]


@pytest.mark.parametrize("kind", CELLS)
def test_weight_dropout_thins_only_recurrent_weights_in_training(kind):
    torch.manual_seed(0)
    layer, x = RECURRENT[kind](30, 40, weight_dropout=0.3), torch.randn(4, 2, 30)
    layer(x)[0].sum().backward()
    if kind == "LSTM":
        from_x, from_h = layer.w_ih.grad, layer.w_hh.grad
    else:
        from_x, from_h = layer.weight.grad.split([30, 40])
    assert from_x.all()
    assert (from_h == 0).float().mean().item() == pytest.approx(0.3, abs=0.04)
    assert torch.equal(layer.eval()(x)[0], layer(x)[0])


@pytest.mark.usefixtures("fake_clock")
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_budget_ends_the_run_with_the_rate_spent(prepared, is_interrupted):
    given = (
        "--time-budget",
        "6",
        "--schedule",
        "linear",
        "--num-epochs",
        "1000",
        "--warmup-iters",
        "0",
    )
    began = time.monotonic()
    if is_interrupted:
        assert not train_until(30, *TINY, *given)
    rates = rates_in(
        (prepared("train", "--resume") if is_interrupted else prepared.train(*given)).err
    )
    assert 4.5 < time.monotonic() - began <= 6
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] < 0.002 / 25
    assert "time is spent" in prepared("train", "--resume").err


@pytest.mark.parametrize("budget", range(100, 140, 5))
def test_slow_steps_and_validations_keep_to_the_budget(prepared, monkeypatch, budget):
    """The first two steps take 5 s, the others 1 s, and a validation 4 s."""
    now, step, score = [0], Learner.step, validation.score

    def taking(seconds, function):
        return lambda *arguments: (now.append(now[-1] + seconds()), function(*arguments))[1]

    monkeypatch.setattr(time, "monotonic", lambda: now[-1])
    monkeypatch.setattr(Learner, "step", taking(lambda: 5 if len(now) < 3 else 1, step))
    monkeypatch.setattr(validation, "score", taking(lambda: 4, score))
    log = prepared.train("--time-budget", budget, "--schedule", "linear", "--num-epochs", 999).err
    assert budget - 3 < now[-1] <= budget
    assert rates_in(log)[-1] < 0.002 / 40


def choices(cli, *flags):
    log = cli("train", "--preset", "tuned", "--num-epochs", 1, "--max-batches", 1, *flags).err
    words = shlex.split(re.search("The preset chose: (.*)", log)[1])
    return words, checkpoint.load("models/output_best").notes["options"]


def test_the_preset_scales_with_speed_time_and_text(cli, monkeypatch):
    def chosen(speed, budget, size):
        monkeypatch.setattr(preset, "_flops_a_second", lambda device, bf16: speed)
        write_dataset("d", list("abc"), train=np.arange(size, dtype="u4") % 3)
        options = choices(
            cli,
            "--input-h5",
            "d.h5",
            "--time-budget",
            budget,
            "--num-layers",
            1,
            "--num-epochs",
            20,
        )[1]
        return options["hidden_dim"], options["weight_dropout"]

    base = chosen(1e10, 100, 10**6)
    assert base[1] == 0
    assert chosen(1e11, 100, 10**6)[0] > base[0] < chosen(1e10, 1000, 10**6)[0]
    assert chosen(1e10, 100, 10**4)[1] > 0.3


@pytest.mark.parametrize("kind", ["GRIDGRU", "TRANSFORMER"])
def test_flags_win_and_the_printed_choices_repeat_the_run(prepared, kind):
    given = (
        "--layer-type",
        kind,
        "--dropout",
        0,
        "--carry-state",
        "--heads",
        6,
        "--learning-rate",
        0.003,
        "--seed",
        1,
    )
    words, options = choices(prepared, *given)
    assert (options["layer_type"], options["dropout"], options["learning_rate"]) == (kind, 0, 0.003)
    prepared(
        "train", *words, *given, "--num-epochs", 1, "--max-batches", 1, "--checkpoint-name", "x"
    )
    assert_same_run("models/output_0", "x_0")
    assert "preset chose" not in prepared("train", "--resume", "--num-epochs", 2).err
    assert choices(prepared, "--load-model", "x_0")[1]["hidden_dim"] == options["hidden_dim"]


def test_the_preset_measures_the_machine():
    assert 1e8 < preset._flops_a_second(torch.device("cpu"), bf16=False) < 1e14
