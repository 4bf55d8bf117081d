import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rnnlm import checkpoint
from rnnlm.cli import flags
from rnnlm.generation.scoring import Score
from rnnlm.training import loop, validation
from rnnlm.training.options import TrainOptions
from rnnlm.training.run_files import RunFiles
from tests.support import CELLS, ROOT, TINY, prose, python, stats_of, weights_of

NOISY = "--dropout", "0.1", "--zoneout", "0.1", "--max-batches", "4", "--lrdecay-every", "1"


def train_until(checks, *arguments):
    """Ask to stop at the given check: there is one before each step, and one in validation."""
    answers = iter([False] * (checks + ("--resume" not in arguments)) + [True])  # one in set-up
    return loop.train(flags.parse("train", TrainOptions, arguments), lambda: next(answers))


def assert_same_run(one, other):
    assert weights_of(one).tobytes() == weights_of(other).tobytes()
    assert stats_of(one) == stats_of(other)


def listing(folder="models"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("carry", ["0", "1"])
def test_stopping_at_every_step_changes_nothing(prepared, kind, carry):
    given = *NOISY, "--layer-type", kind, "--carry-state", carry, "--double-seq-on", "1,2"
    prepared.train(*given, "--num-epochs", 3, "--checkpoint-name", "unbroken")
    assert not train_until(0, *TINY, *given, "--num-epochs", "3")
    stops = 0
    while not train_until(1, "--resume"):
        stops += 1
    assert stops == 14
    assert_same_run("models/output_2", "unbroken_2")


def test_more_epochs_from_another_folder_with_a_drawn_seed(prepared, monkeypatch):
    prepared("train", "--num-epochs", 1, "--hidden-dim", 8, "--dropout", 0.1)
    seed = checkpoint.load("models/output_0").notes["options"]["seed"]
    given = "--num-epochs", 2, "--hidden-dim", 8, "--dropout", 0.1, "--seed", seed
    prepared("train", *given, "--checkpoint-name", "models/unbroken")
    monkeypatch.chdir("models")
    prepared.preprocess(prose(seed=9))  # another corpus under the same default name
    prepared("train", "--resume", "--checkpoint-name", "output", "--num-epochs", 2)
    assert_same_run("output_1", "unbroken_1")
    before = listing(".")
    assert prepared("train", "--resume", "--checkpoint-name", "output").out == ""
    assert listing(".") == before


def test_conflicts_are_refused_by_name(trained):
    trained.train("--resume", "--num-epochs", 2)
    before = listing()
    assert "--batch-size is 8" in trained.refuses("train", "--resume", "--batch-size", 9)
    assert "--bf16" in trained.refuses("train", "--resume", "--bf16")
    assert "--num-epochs" in trained.refuses("train", "--resume", "--num-epochs", 1)
    assert "no run to resume" in trained.refuses("train", "--resume", "--checkpoint-name", "x")
    shutil.copytree("data", "moved")
    for text, split in ((prose().replace("cat", "tac", 1), 0.1), (prose(), 0.2)):
        trained.preprocess(text, "--val-frac", split)
        assert "tiny-shakespeare.h5 has changed" in trained.refuses("train", "--resume")
    assert listing() == before
    trained("train", "--resume", "--input-h5", "moved/tiny-shakespeare.h5", "--num-epochs", 3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves(prepared, number):
    given = "--batch-size", "1", "--seq-length", "4", "--dropout", "0.1"
    prepared.train(*given, "--checkpoint-name", "unbroken")
    command = [sys.executable, ROOT / "train.py", *TINY, *given]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "step 5/" in line)
        process.send_signal(number)
        assert "--resume" in process.stderr.readlines()[-1]
    assert process.returncode == 128 + number
    assert checkpoint.load("models/output_resume").notes["updates"] >= 5
    assert "models/output_resume" in prepared.refuses("sample")
    prepared("train", "--resume")
    assert_same_run("models/output_0", "unbroken_0")


@pytest.mark.parametrize(
    ("seconds", "flags", "wanted"),
    [
        (180, [], [0, 5]),
        (0, [], [0, 1, 2, 3, 4, 5, 5]),
        (180, ["-checkpoint_every", 2], [0, 2, 4, 5]),
    ],
)
def test_saves_within_an_epoch(prepared, monkeypatch, seconds, flags, wanted):
    saved, save = [], loop.Run.save
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", seconds)
    monkeypatch.setattr(
        loop.Run, "save", lambda run: (saved.append(run.position.updates), save(run))
    )
    prepared.train("--max-batches", 5, *flags)
    assert saved == wanted


def test_best_patience_and_keep_last(prepared, monkeypatch):
    losses = iter([3, 2, 2.5, 1, 1, 4, 5, 6, 0.5])
    monkeypatch.setattr(validation, "score", lambda *_: Score(next(losses), 0, 1, 1))
    result = prepared.train(
        "--num-epochs", 50, "--patience", 4, "--keep-last", 2, "--max-batches", 1
    )
    assert "Stopping early" in result.err
    kept = {f"output_{n}{end}" for n in (3, 6, 7) for end in (".0", ".json", "_stats.json")}
    assert set(listing()) == kept | {
        "output_best.0",
        "output_best.json",
        "output_resume.safetensors",
    }
    np.testing.assert_array_equal(weights_of("models/output_best"), weights_of("models/output_3"))

    for end in (".0", ".json"):
        shutil.copy(f"models/output_best{end}", f"alone{end}")
    assert checkpoint.load("alone").notes["updates"] == 4
    prepared("train", "--resume", "--patience", 9, "--num-epochs", 9)
    assert checkpoint.load("models/output_best").notes["updates"] == 9


@pytest.mark.parametrize("has_links", [True, False])
def test_a_second_run_moves_the_first_aside(trained, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", lambda *_: os.stat("/no/links/here"))
    first = listing()
    trained.train("--checkpoint-name", "models/output_2")
    Path("models/output_notes.txt").write_text("mine")
    others = {name: content for name, content in listing().items() if name not in first}
    assert "models/output.run1" in trained.train("--load-model", "models/output_best").err
    assert listing("models/output.run1") == first
    assert others.items() <= listing().items()
    assert "models/output.run2" in trained.train().err
    trained(
        "train", "--resume", "--checkpoint-name", "models/output.run1/output", "--num-epochs", 2
    )


def test_ctrl_c_during_set_up_leaves_the_earlier_run(trained, monkeypatch):
    before = listing()
    monkeypatch.setattr("rnnlm.training.run.check_fits", lambda *_: signal.raise_signal(2))
    assert trained.attempt("train", *TINY).status == 130
    assert listing() == before


def test_a_second_live_run_is_refused(prepared):
    with RunFiles("models/output").locked():
        done = python(ROOT / "train.py", *TINY, check=False)
    assert done.returncode == 1
    assert done.stderr.decode().startswith("error: another run is writing models/output")


def test_checkpoints_name_no_folders(prepared, tmp_path):
    prepared.train("--input-h5", tmp_path / "data/tiny-shakespeare.h5")
    assert tmp_path.name not in Path("models/output_0.json").read_text()


@pytest.mark.parametrize("mode", ["kill", "fail"])
def test_a_crash_at_every_file_operation(tmp_path, mode):
    assert int(python("-m", "tests.crashes", mode, cwd=tmp_path).stdout.split()[0]) > 80
