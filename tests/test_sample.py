import collections
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch

from rnnlm import checkpoint
from rnnlm.generation.engine import open_engine, zero_state
from rnnlm.nn.model import LanguageModel
from tests.support import CELLS, ROOT, prose, python


def test_prompt_then_exactly_length_tokens(trained):
    shutil.rmtree("data")
    out = trained("sample", "--start-text", "the cat", "--length", 1500, "--seed", 1).out
    assert out.startswith("the cat")
    assert len(out) == 1507
    assert len(trained("sample").out) == 2000
    assert trained("sample", "--length", 0, "--start-text", "a").out == "a"


def test_seeds(trained):
    def sample(*flags):
        return trained("sample", "--length", 100, *flags).out

    assert sample("--seed", 1) == sample("--seed", 1) != sample("--seed", 2)
    assert sample() != sample()
    assert sample("--seed", 1, "--length", 3000).startswith(sample("--seed", 1))


@pytest.mark.parametrize("kind", CELLS)
def test_both_paths_write_the_same_text(prepared, kind):
    prepared.train("--layer-type", kind, "--zoneout", 0.2, "--dropout", 0.1)
    flags = "--length", 300, "--seed", 5, "--temperature", 0.7, "--start-text", prose()[:600]
    assert (
        prepared("sample", *flags).out == prepared("sample", *flags, "--backend", "reference").out
    )


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_temperatures(trained, backend):
    def sample(*flags):
        return trained("sample", "--length", 60, "--backend", backend, *flags).out

    assert {sample("--temperature", t) for t in (0, 1e-8, 1e-29, 1e-300)} == {sample("-sample", 0)}
    assert len(set(sample("--temperature", 1e300, "--seed", 0))) > 10
    assert "--temperature" in trained.refuses("sample", "--temperature", -1)


@pytest.mark.parametrize("temperature", [0.3, 1, 100])
def test_draws_follow_the_softmax(trained, temperature):
    layers, rows = checkpoint.load("models/output_0").layers, 4000
    logits = LanguageModel(layers)(torch.tensor([[3]]))[0][0, 0].detach()
    evenly = (np.arange(rows, dtype=np.float32)[None] + 0.5) / rows
    chosen, _ = open_engine(layers).generate(
        np.full(rows, 3, np.int32), zero_state(layers, rows), 1 / temperature, evenly
    )
    shares = np.bincount(chosen[0], minlength=len(logits)) / rows
    np.testing.assert_allclose(shares, (logits / temperature).softmax(0), atol=1.1 / rows)


def test_prompts_from_anywhere_are_read_like_the_corpus(trained):
    prompt, flags = "the café\nthe cat sat\n", ("--length", 3, "--seed", 1)
    wanted = trained("sample", "--start-text", prompt, *flags).out
    assert wanted.startswith(prompt)
    messy = unicodedata.normalize("NFD", prompt).replace("\n", "\r\n")
    Path("p.txt").write_bytes(messy.encode("utf-16"))
    assert trained("sample", "--start-text", messy, *flags).out == wanted
    assert trained("sample", "--start-file", "p.txt", *flags).out == wanted
    assert trained("sample", "--start-file", "-", *flags, stdin=prompt.encode()).out == wanted


@pytest.mark.parametrize("tokens", ["chars", "bytes"])
def test_unknown_characters_are_named_or_skipped_whole(cli, tokens):
    cli.preprocess(None, "--tokens", tokens)
    cli.train()
    message = cli.refuses("sample", "--start-text", "the ü")
    assert "'ü' (U+00FC" in message
    assert "--skip-unknown" in message
    flags = "--length", 30, "--seed", 1, "--skip-unknown"
    skipped = cli("sample", "--start-text", "thüe", *flags).out
    assert skipped == "thüe" + cli("sample", "--start-text", "the", *flags).out[3:]


def test_no_prompt_and_no_newline_or_space(cli):
    cli.preprocess("常记溪亭日暮" * 30)
    cli.train()
    counts = collections.Counter(cli("sample", "--length", 50).out)
    assert counts.total() == 50
    assert set(counts) <= set("常记溪亭日暮")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_byte_models_write_utf8_if_their_corpus_was(cli, encoding):
    corpus = ("мой дядя\n" * 50).encode(encoding)
    cli.preprocess(corpus, "--tokens", "bytes")
    cli.train()
    raw = cli("sample", "--length", 301, "--temperature", 5, "--seed", 0).raw
    if encoding == "utf-8":
        assert "\ufffd" in raw.decode()
    else:
        assert len(raw) == 301
        assert set(raw) <= set(corpus)


def test_ascii_locale(trained):
    env = {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONIOENCODING": "ascii",
    }
    flags = "--start-text", "café", "--length", "200", "--seed", "1"
    assert python(ROOT / "sample.py", *flags, env=env).stdout == trained("sample", *flags).raw


def test_a_closed_pipe_is_quiet(trained):
    trained("sample", "--length", 1)
    command = [sys.executable, ROOT / "sample.py", "--length", str(10**12)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(100)) == 100
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_no_torch_and_constant_memory(trained):
    script = """
import sys, tracemalloc
from rnnlm.cli import main
assert main(["eval"]) == main(["sample"]) == 0
from rnnlm.cli import sample
held = []
sample._write = lambda piece: held.append(tracemalloc.get_traced_memory()[0]) or piece
tracemalloc.start()
assert main(["sample", "--length", "1000000"]) == 0
assert len(held) > 500 and held[-1] - held[5] < 200_000, held
assert "torch" not in sys.modules
"""
    assert python("-c", script).stdout.startswith(b"loss")


def test_first_use_says_that_it_compiles_and_the_second_does_not(trained, tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (python("-m", "rnnlm", "sample", env=env).stderr for _ in "ab")
    assert first.count(b"Compiling") == 1
    assert second == b""
    next((tmp_path / "cache").rglob("*sweep*.nbi")).write_bytes(b"")
    assert b"Compiling" in python("-m", "rnnlm", "sample", env=env).stderr


def test_a_wrong_name_suggests_a_right_one(trained):
    assert "did you mean models/output_best?" in trained.refuses(
        "sample", "-checkpoint", "models/x"
    )
