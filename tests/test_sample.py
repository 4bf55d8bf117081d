import collections
import re
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from tests.support import CELLS, ROOT, prose, python


def test_prompt_then_exactly_length_tokens(trained):
    shutil.rmtree("data")
    out = trained("sample", "--start-text", "the cat", "--length", 1500, "--seed", 1).out
    assert out.startswith("the cat")
    assert len(out) == 1507
    assert len(trained("sample").out) == 2000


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
        assert "\ufffd" not in raw.decode()[:-1]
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
    command = [sys.executable, ROOT / "sample.py", "--length", "0"]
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
sample.write = lambda piece: held.append(tracemalloc.get_traced_memory()[0])
tracemalloc.start()
assert main(["sample", "--length", "300000"]) == 0
assert len(held) > 500 and held[-2] - held[5] < 200_000, held
assert "torch" not in sys.modules
"""
    assert python("-c", script).stdout.startswith(b"loss")


def test_first_use_says_that_it_compiles_and_the_second_does_not(trained, tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (python("-m", "rnnlm", "sample", env=env).stderr for _ in "ab")
    assert first.count(b"Compiling") == 1
    assert second == b""
    next((tmp_path / "cache").rglob("*_work_*.nbi")).write_bytes(b"")
    assert b"Compiling" in python("-m", "rnnlm", "sample", env=env).stderr


def test_a_wrong_name_suggests_a_right_one(trained):
    assert "did you mean models/output_best?" in trained.refuses(
        "sample", "-checkpoint", "models/x"
    )


def test_one_name_a_line(trained):
    flags = "--stop", r"\n", "--seed", 3, "--start-text", "th"
    lines = trained("sample", "--num-samples", 300, *flags).out.splitlines(keepends=True)
    assert len(lines) == 300
    assert all(line.startswith("th") and line.endswith("\n") for line in lines)
    assert len(set(lines)) > 200
    assert trained("sample", *flags).out == lines[0]
    assert trained("sample", "--num-samples", 7, *flags).out == "".join(lines[:7])


def test_separators(trained):
    flags = "--num-samples", 3, "--length", 20, "--seed", 1
    samples = trained("sample", *flags).out.split("\n---\n")
    assert list(map(len, samples)) == [20, 20, 20, 0]
    assert trained("sample", *flags, "--separator", r"\t").out == "\t".join(samples)


def test_bad_words_from_flags_and_files(trained):
    Path("bad.txt").write_bytes(unicodedata.normalize("NFD", "É\r\n\r\n t \r\n").encode("utf-16"))
    flags = "sample", "--seed", 1, "--length", 500
    assert set("étac") <= set(trained(*flags).out)
    text = trained(*flags, "--bad-words", "A， c", "--bad-words-file", "bad.txt").out
    assert text == trained(*flags, "--bad-words", "a", "c", "é", "t").out
    assert not set("étac") & set(text)


def test_novel_lines_are_whole_lines_of_the_corpus(trained):
    flags = "sample", "--stop", r"\n", "--seed", 1, "--length", 3
    drawn = trained(*flags, "--num-samples", 100).out.splitlines()
    known, longer = drawn[:60:2], [f"x{line}x" for line in drawn]
    Path("known.txt").write_bytes("\r\n".join(longer + known).encode("utf-16"))
    firsts = {line.strip(): line for line in reversed(drawn)}
    new = [x for x in dict.fromkeys(drawn) if x.strip() not in {"", *map(str.strip, known)}]
    new = [line for line in new if firsts[line.strip()] == line]
    assert trained(*flags, "--num-samples", 20, "--novel", "known.txt").out.splitlines() == new[:20]


def test_other_samples_are_copies_if_they_stand_anywhere(trained):
    flags = "sample", "--seed", 1, "--length", 30, "--separator", "|"
    drawn = trained(*flags, "--num-samples", 3).out.split("|")
    Path("known.txt").write_text(f"before{drawn[0]}{drawn[1]}after")
    assert trained(*flags, "--novel", "known.txt").out == drawn[2] + "|"


def test_a_model_that_only_copies_is_named(trained):
    Path("known.txt").write_text(trained("sample", "-sample", 0, "--length", 9).out)
    flags = "-sample", 0, "--length", 9, "--novel", "known.txt"
    assert "in a row stand in known.txt" in trained.refuses("sample", *flags)


def test_mistaken_controls(trained):
    for cause, *flags in (
        ("--top-p must be above 0", "--top-p", 0),
        ("--min-p must be from 0 to 1", "--min-p", 2),
        ("--stop must be from 1", "--stop", ""),
        ("--stop has '§'", "--stop", "§"),
        ("name one with --stop", "--softlength-max", 5),
        ("never ends", "--length", 0, "--num-samples", 2),
        ("cannot write", "--num-samples", 10**20),
        ("--bad-words-file", "--bad-words", "models/output_0.json"),
        ("missing.txt", "--novel", "missing.txt"),
    ):
        assert cause in trained.refuses("sample", *flags)


def test_a_subword_prompt_may_end_in_a_space(cli):
    cli.preprocess(None, "--tokens", "words")
    cli.train("--num-epochs", 8, "--learning-rate", 0.02)
    flags = "--num-samples", 30, "--length", 1, "--separator", "|", "--top-k", 5, "--seed", 1
    samples = cli("sample", "--start-text", "the cat ", *flags).out.split("|")[:-1]
    assert {sample.removeprefix("the cat ") for sample in samples} <= set(
        re.findall(r"\w+", prose())
    )
