import dataclasses
import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import rnnlm
import rnnlm.nn
from rnnlm.generation.settings import Sampling, Settings
from rnnlm.training.learner import Learner
from tests.support import CELLS, ROOT, prose, random_checkpoint, saved, weights_of

SMALL = {"hidden_dim": 20, "embedding_dim": 12, "batch_size": 8, "seq_length": 16, "seed": 1}


def test_the_examples_in_the_docs_run(cli):
    Path("input.txt").write_text(prose() + "The cat\nThe dog\n")
    examples = [
        re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        for page in ("docs/python.md", "README.md", "docs/export.md")
    ]
    assert all(examples)
    for page in examples:
        names = {}
        for code in page:
            exec(code, names)
        cli("export")


def test_the_api_equals_the_commands(cli):
    cli.preprocess(None, "--tokens", "bytes")
    cli.train("--checkpoint-name", "by/hand")
    Path("input.txt").write_text(prose())
    torch.manual_seed(5)
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        model = rnnlm.train(Path("input.txt"), tokens="bytes", num_epochs=np.int64(1), **SMALL)
    assert torch.get_rng_state().equal(random_state)
    assert torch.get_num_threads() == threads
    np.testing.assert_array_equal(weights_of("models/output_0"), weights_of("by/hand_0"))
    assert not list(Path("models").glob(".dataset*"))

    text = model.generate("the", seed=1, top_p=0.9)
    assert "the" + text == cli("sample", "--start-text", "the", "--seed", 1, "--top-p", 0.9).out
    figures = json.loads(cli("eval", "--text", "input.txt", "--json").out)
    assert model.score(prose()).loss == figures["loss"]


def test_an_interrupted_call_resumes(cli, monkeypatch):
    Path("input.txt").write_text(prose())
    rnnlm.train("input.txt", num_epochs=1, checkpoint_name="whole", **SMALL)
    step = Learner.step
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", lambda *a: signal.raise_signal(signal.SIGINT) or step(*a))
        with pytest.raises(KeyboardInterrupt):
            rnnlm.train("input.txt", num_epochs=1, **SMALL)
    rnnlm.train("input.txt", num_epochs=1, resume=True, **SMALL)
    np.testing.assert_array_equal(weights_of("models/output_0"), weights_of("whole_0"))


@pytest.mark.parametrize("kind", ["LSTM", "TRANSFORMER"])
def test_lines_are_scored_from_one_newline_to_the_next(cli, kind):
    model = rnnlm.load(saved(random_checkpoint(kind)))
    lines = ["ab", "", "é" * 300, "c B", "ab"] * 45
    flags = "eval", "--checkpoint", "model", "--text", "-", "--per-line"
    printed = cli(*flags, "--json", stdin="\r\n".join(lines).encode("utf-16")).out.splitlines()
    assert [json.loads(row)["text"] for row in printed] == lines
    for line, row in zip(lines[-5:], map(json.loads, printed[-5:]), strict=True):
        ids = torch.tensor(model.encode(f"\n{line}\n")).long()
        logits, _ = model.module()(ids[:-1, None])
        loss = torch.nn.functional.cross_entropy(logits[:, 0], ids[1:]).item()
        assert (row["loss"], row["tokens"]) == (pytest.approx(loss, abs=1e-5), len(line) + 1)
    assert cli(*flags, stdin=b"ab\n").out.split() == [
        f"{row['loss']:.4f}", f"{row['bpc']:.4f}", "3", "ab",
    ]  # fmt: skip
    assert "is empty" in cli.refuses(*flags)
    assert "line 2 has 'z'" in cli.refuses(*flags, stdin=b"a\nz")


def test_mistakes_are_raised_at_the_call(cli):
    model = rnnlm.load(saved(random_checkpoint()))
    for error, cause, call in (
        (rnnlm.UserError, "no checkpoint", lambda: rnnlm.load("none")),
        (rnnlm.UserError, "never seen", lambda: model.stream("z")),
        (rnnlm.UserError, "not valid Unicode", lambda: model.stream("\ud800")),
        (rnnlm.UserError, "top-p", lambda: model.generate_many(2, top_p=2)),
        (rnnlm.UserError, "minimum is 2", lambda: model.score("a")),
        (TypeError, "length cannot be 1.5", lambda: model.generate(length=1.5)),
        (TypeError, "heat", lambda: model.generate(heat=1)),
        (TypeError, "takes lines", lambda: model.score_lines("ab")),
        (TypeError, "hiden_dim", lambda: rnnlm.train("a.txt", hiden_dim=3)),
    ):
        with pytest.raises(error, match=cause):
            call()
    assert list(Settings.__annotations__) == [field.name for field in dataclasses.fields(Sampling)]


@pytest.mark.parametrize("kind", CELLS)
def test_layers_in_another_model_under_autocast(kind):
    torch.manual_seed(0)
    before, layer = torch.nn.Linear(5, 12), getattr(rnnlm.nn, kind)(12, 12)
    x, gradients = torch.randn(3, 7, 5).transpose(0, 1), []
    for is_cast in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
            y, state = layer(before(x))
            y, _ = layer(y, state)
        gradients.append(
            torch.autograd.grad(y.square().sum(), [before.weight, *layer.parameters()])
        )
    for exact, rounded in zip(*gradients, strict=True):
        assert rounded.dtype == torch.float32
        assert (rounded - exact).norm() < 0.05 * exact.norm()

    copy = type(layer)(12, 12).double()
    copy.load_state_dict(layer.state_dict())
    torch.testing.assert_close(copy(y.double())[0].float(), layer(y)[0], atol=1e-5, rtol=0)
