"""Files that each released format version wrote must keep opening. Never regenerate them."""

import json
import shutil

import pytest

import rnnlm
from tests.serving import serving
from tests.support import ROOT, stats_of


def test_version_1(cli):
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)
    figures = json.loads(cli("eval", "-checkpoint", "run_0", "-input_h5", "data.h5", "-json").out)
    assert figures["loss"] == pytest.approx(3.290233, abs=1e-4)
    assert cli("sample", "-checkpoint", "run_0", "-start_text", "the cat").out.startswith("the cat")
    cli("train", "--resume", "--checkpoint-name", "run", "--num-epochs", 2, "--device", "cpu")
    assert stats_of("run_1")["val_loss"][1] == pytest.approx(3.20727, abs=1e-3)


def test_conversations_of_version_1(cli):
    shutil.copytree(ROOT / "tests/stored/v1", ".", dirs_exist_ok=True)
    wanted = rnnlm.load("run_0").generate("\nthe cat sat\n", length=50, temperature=0.05, seed=1)
    probe = {"maxlength": 50, "temperature": 0.05, "seed": 1, "ending_tokens": []}
    with serving("run_0", "--store", "conversations.sqlite") as server:
        assert server.get(key="ann", **probe) == wanted != server.get(key="new", **probe)
