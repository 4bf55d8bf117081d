"""Plots, TensorBoard and sweeps."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rnnlm.training.learner import Learner
from tests.support import TINY, prose, stats_of

SWEEP = "sweep", *TINY, "--max-batches", 4, "--warmup-iters", 0


def test_plot(trained):
    trained.train("--checkpoint-name", "models/$b$", "--num-epochs", 2)
    Path("models/$b$_resume.safetensors").unlink()
    trained("plot")
    assert Path("models/output_losses.png").read_bytes().startswith(b"\x89PNG")
    trained("plot", "models/output_best", "models/$b$", "--output", "both.svg")
    best = min(stats_of("models/$b$_1")["val_loss"])
    assert f"models/$b$: validation, best {best:.4f}" in Path("both.svg").read_text()
    assert "no run named nothing" in trained.refuses("plot", "nothing")
    Path("bad_stats.json").write_text('{"train_loss": [1], "train_loss_i": []}')
    assert "bad_stats.json" in trained.refuses("plot", "bad_stats.json")


def test_plot_of_pytorch_rnn(cli, shared):
    cli("plot", shared / "pytorch-rnn/gridgru", "--output", "p.svg")
    assert "best 1.8765" in Path("p.svg").read_text()


def test_tensorboard(prepared):
    prepared.train("--tensorboard", "board", "--max-batches", 3)
    prepared("train", "--resume", "--num-epochs", 2)
    events, stats = EventAccumulator("board/output").Reload(), stats_of("models/output_1")
    for tag, steps in (("train/loss", [1, 2, 3, 4, 5, 6]), ("val/loss", [3, 6])):
        assert [event.step for event in events.Scalars(tag)] == steps
        values = [event.value for event in events.Scalars(tag)]
        np.testing.assert_allclose(values, stats[tag.replace("/", "_")], rtol=1e-6)


def table(result):
    return [re.split(r"\s{2,}", line) for line in result.out.splitlines()[1:]]


def test_a_grid_is_ranked_by_its_means(prepared):
    vary = "--vary", "learning_rate=0.0001,1e30,0.02", "--vary", "model_type=gru,lstm"
    rows = table(prepared(*SWEEP, *vary, "--repeats", 2))
    assert [re.search(r"rate (\S+)", " ".join(row))[1] for row in rows] == [
        "0.02", "0.02", "0.0001", "0.0001", "1e+30", "1e+30"
    ]  # fmt: skip
    assert "diverged" in rows[-1][-1]
    losses = []
    for seed in (1, 2):
        prepared("train", *SWEEP[1:], *rows[0][5].split(), "--seed", seed)
        losses += stats_of()["val_loss"]
    assert float(rows[0][3]) == pytest.approx(np.mean(losses), abs=1e-4)
    prepared("sample", "--checkpoint", rows[0][6], "--length", 1)
    assert "another --" in prepared.refuses(*SWEEP, "--vary", "dropout=0,0.1")
    assert table(prepared(*SWEEP, *vary, "--repeats", 2, "--print-every", 3)) == rows
    prepared("plot", "models/sweep/trial1-seed1", "--output", "trial.png")
    prepared.preprocess(prose(seed=5))
    assert "dataset has changed" in prepared.attempt(*SWEEP, *vary, "--repeats", 3).err


def test_a_typo_does_not_claim_the_folder(prepared):
    assert "typo.h5" in prepared.attempt(*SWEEP, "--vary", "dropout=0", "--input-h5", "typo.h5").err
    assert len(table(prepared(*SWEEP, "--vary", "dropout=0.1"))) == 1


@pytest.mark.parametrize(
    "search",
    [
        ["learning-rate=0.001,0.01,0.02"],
        ["learning-rate=1e-4..0.1", "num-layers=1..2", "--trials", 12],
    ],
)
def test_an_interrupted_sweep_carries_on(prepared, monkeypatch, search):
    real, steps = Learner.step, []

    def step(*arguments):
        steps.append(None)
        if len(steps) in interruptions:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(Learner, "step", step)
    interruptions = []
    wanted = table(prepared(*SWEEP, "--vary", *search, "--checkpoint-name", "unbroken"))
    count = len(steps)
    interruptions += [count + 2, 2 * count - 3]
    for _ in interruptions:
        assert prepared.attempt(*SWEEP, "--vary", *search).status == 143
    assert [row[:-1] for row in table(prepared(*SWEEP, "--vary", *search))] == [
        row[:-1] for row in wanted
    ]
    assert len(steps) == 2 * count


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--vary"),
        (["--vary", "dropout"], "FLAG=A,B,C"),
        (["--vary", "dropout=0,2"], "--dropout"),
        (["--vary", "dropot=0"], "did you mean --dropout"),
        (["--vary", "dropout=0..0.5"], "--trials"),
        (["--vary", "hidden-dim=1,2"], "set twice"),
    ],
    ids=str,
)
def test_sweep_mistakes(prepared, flags, cause):
    assert cause in prepared.refuses(*SWEEP, *flags)
