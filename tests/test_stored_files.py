"""Files that each released format version wrote must keep opening. Never regenerate them."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rnnlm
from rnnlm.server.store import Store, model_checksum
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
    model = rnnlm.load("run_0")
    store = Store(Path("conversations.sqlite"), model.checkpoint, model_checksum(model.checkpoint))
    with contextlib.closing(store):
        stored, wanted = store.get("ann"), model.start(model.encode("\nthe cat sat\n"))
    assert stored.last == wanted.last
    np.testing.assert_allclose(stored.state, wanted.state, atol=1e-5)
