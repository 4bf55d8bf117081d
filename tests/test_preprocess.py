import codecs
import hashlib
import http.server
import os
import threading
import unicodedata
from pathlib import Path

import pytest

from rnnlm.corpus import sources
from tests.support import (
    arrays_of,
    prose,
    python,
    read_json,
    spelled,
    tokens_of,
    whole,
    write_dataset,
)

CLEAN = "Café naïve 한국어 йод\nTest 😀!\n常记溪亭\n" * 3


def characters(text):
    return [character.encode() for character in text]


def test_splits_are_consecutive_and_ids_follow_first_appearance(cli):
    text = prose()
    cli.preprocess(text, "--val-frac", 0.15, "--test-frac", 0.05)
    sizes = {name: len(array) for name, array in arrays_of().items()}
    assert (sizes["val"], sizes["test"]) == (int(0.15 * len(text)), int(0.05 * len(text)))
    assert spelled() == characters(text)
    assert tokens_of() == characters(dict.fromkeys(text))


SAVED_AS = {
    "plain": CLEAN.encode(),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "mixed": CLEAN.replace("\n", "\r\n", 2).replace("!\n", "!\r").encode(),
    "notepad": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "nfd": unicodedata.normalize("NFD", CLEAN).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_saved_forms_give_the_clean_dataset_and_bytes_keep_all(cli, form):
    cli.preprocess(SAVED_AS[form])
    assert spelled() == characters(CLEAN)
    cli.preprocess(SAVED_AS[form], "--tokens", "bytes")
    assert spelled() == [bytes([byte]) for byte in SAVED_AS[form]]


@pytest.mark.parametrize(
    ("encoding", "line"), [("cp1252", "it’s"), ("gb18030", "常记"), ("koi8_r", "мой дядя")]
)
def test_legacy_encodings_are_named_not_guessed(cli, encoding, line):
    text = "first line of text\nsecond\n" + line
    Path("old.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    message = cli.refuses("preprocess", "--input", "old.txt")
    assert all(part in message for part in ("old.txt", "line 3", "--encoding"))
    assert not list(Path("data").glob("*"))
    cli("preprocess", "--input", "old.txt", "--encoding", encoding)
    assert spelled() == characters(text)


def test_a_bad_byte_is_placed_exactly_in_a_later_block(cli):
    content = b"abc\n" * 100_000 + b"it\x92s"
    message = cli.refuses("preprocess", "--input", "-", stdin=content)
    assert "line 100001 (byte 0x92 at offset 400002)" in message


def test_utf16_with_no_mark_is_not_misread(cli):
    content = prose().replace("é", "e").encode("utf-16-le")
    assert "--encoding utf-16-le" in cli.refuses("preprocess", "--input", "-", stdin=content)
    cli.preprocess(content, "--encoding", "utf-16-le")
    assert spelled() == characters(content.decode("utf-16-le"))


def test_all_byte_values(cli):
    cli.preprocess(bytes(range(256)) * 2, "--encoding", "bytes")
    assert read_json("data/tiny-shakespeare.json")["idx_to_token"][127:129] == ["\x7f", [128]]
    assert whole().tolist() == list(range(256)) * 2
    cli.train()


@pytest.mark.parametrize(("kinds", "width"), [(256, 1), (257, 2), (40_000, 4), (70_000, 4)])
def test_the_id_type_widens(cli, monkeypatch, kinds, width):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 500)
    text = "".join(chr(0xF0000 + index) for index in range(kinds))
    cli.preprocess(text)
    assert whole().dtype.itemsize == width
    assert spelled() == characters(text)
    cli.train("--max-batches", 1, "--max-batches-val", 1)
    assert len(cli("sample", "--length", 5).out) == 5


def test_files_folders_and_stdin_make_one_corpus(cli):
    contents = {
        "my books/b.txt": b"bee\r\n", "my books/a/стихи.txt": "ay".encode("utf-16"),
        "my books/Z.txt": codecs.BOM_UTF8 + b"zed\n", "my books/empty": b"",
        "my books/.DS_Store": b"\xff", "my books/Thumbs.db": b"\xff", "last.txt": b"the end",
    }  # fmt: skip
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
    cli("preprocess", "--input", "my books", "-", "--input", "last.txt", stdin=b"piped\n")
    assert b"".join(spelled()) == b"zed\nay\nbee\npiped\nthe end"


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b"", [], "minimum is 20"),
        (b"hello", [], "minimum is 20"),
        (b"a" * 99, ["--val-frac", 0.5, "--test-frac", 0.5], "--val-frac and --test-frac"),
        (b"a" * 99, ["--val-frac", 0.999, "--test-frac", 0], "minimum of 2"),
        (b"a" * 99, ["--val-frac", -0.1], "--val-frac"),
        (b"a" * 99, ["--val-frac", "nan"], "--val-frac"),
        (b"a" * 99, ["--encoding", "rot13"], "--encoding"),
        (b"a" * 99, ["--mask-regex", "("], "--mask-regex"),
        (b"a" * 99, ["--input", "-"], "only once"),
        (b"a" * 99, ["--freeze-vocab"], "--input-json"),
        (b"a" * 99, ["--input", "missing.txt"], "missing.txt: No such file"),
        (b"a" * 99, ["--dataset", "python-docs"], "not both"),
        (b"a" * 99, ["--output-h5", "x", "--output-json", "x"], "both outputs"),
        (("a" + "\u0301\u0316" * 200_000).encode(), [], "combining marks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_leave_the_old_dataset(prepared, content, flags, cause):
    before = spelled()
    assert cause in prepared.refuses("preprocess", "--input", "-", *flags, stdin=content)
    assert spelled() == before
    assert len(os.listdir("data")) == 2


def test_outputs_never_replace_other_files(cli):
    Path("chat.json").write_text('{"messages": ["hello there, how are you"]}')
    Path("other.txt").write_text(prose())
    assert "both an input" in cli.refuses(
        "preprocess", "-input", "chat.json", "-output_h5", "chat.h5"
    )
    assert "chat.json" in cli.refuses("preprocess", "-input", "other.txt", "-output_h5", "chat.h5")
    assert read_json("chat.json")["messages"]
    write_dataset("keras", ["a"], model_weights=[1.5])
    assert "keras.h5" in cli.refuses("preprocess", "-input", "other.txt", "-output_h5", "keras.h5")


def test_a_full_disk_is_one_line_and_keeps_the_old_dataset(prepared):
    before = spelled()
    Path("big.txt").write_text(prose(5000))
    for limit in (1000, len(prose(5000)) + 200):  # while reading, then while writing the HDF5
        script = (
            "import resource, sys; from rnnlm.cli import main;"
            f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}));"
            "sys.exit(main(['preprocess', '--input', 'big.txt']))"
        )
        done = python("-B", "-c", script, check=False)
        assert (done.returncode, done.stderr.count(b"\n")) == (1, 1), done.stderr
        assert b"data/tiny-shakespeare.h5" in done.stderr
        assert spelled() == before


@pytest.mark.parametrize("tokens", ["chars", "bytes"])
def test_masks(cli, tokens):
    cli.preprocess("Zoë: hi\nBob: a: b\n" * 3, "--mask-regex", r"^\w+: ", "--tokens", tokens)
    counted = [token for token, weight in zip(spelled(), whole("_mask"), strict=True) if weight]
    assert b"".join(counted) == b"hi\na: b\n" * 3


def test_starting_vocabulary_grows_unless_frozen(cli):
    write_dataset("base", ["b", "ab", "abc", "[65]", "a"])
    cli.preprocess("abcabab[65]xa" * 4, "--input-json", "base.json")
    assert whole().tolist() == [2, 1, 1, 3, 5, 4] * 4
    frozen = "preprocess", "--input", "-", "--input-json", "base.json", "--freeze-vocab"
    assert "'x'" in cli.refuses(*frozen, stdin=b"abcx" * 20)
    cli(*frozen, stdin=b"abc" * 30)
    assert len(tokens_of()) == 5


def test_torch_rnn_byte_vocabulary(cli):
    write_dataset("base", {"2": "[195]", "1": "a", "3": "[169]"})
    cli.preprocess("aé" * 10, "--input-json", "base.json", "--freeze-vocab")
    assert whole().tolist() == [0, 1, 2] * 10


def test_python_docs(cli):
    assert cli("preprocess", "--dataset", "python-docs", "--quiet") == (0, b"", "")
    assert b'The "assert" statement' in b"".join(spelled())


def test_shakespeare_is_downloaded_verified_and_cached(cli, monkeypatch, tmp_path):
    replies = [b"a captive portal's login page", prose().encode()]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if replies else 404)
            self.end_headers()
            self.wfile.write(replies.pop(0) if replies else b"")

        def log_message(self, *_):
            pass

    monkeypatch.setattr(sources, "SHAKESPEARE_SHA256", hashlib.sha256(replies[1]).hexdigest())
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = "preprocess", "--dataset", "tiny-shakespeare"
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("RNNLM_SHAKESPEARE_URL", f"http://127.0.0.1:{server.server_port}/t")
        assert "wrong checksum" in cli.refuses(*command)
        cli(*command)
        cli(*command)
        (tmp_path / "cache/tiny-shakespeare.txt").unlink()
        assert "cannot download" in cli.refuses(*command)
        server.shutdown()
    assert spelled() == characters(prose())


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    script = (
        "import sys, tracemalloc; import rnnlm.cli.preprocess; from rnnlm.cli import main;"
        "tracemalloc.start(); main(sys.argv[1:]); print(tracemalloc.get_traced_memory()[1])"
    )
    (tmp_path / "big.txt").write_bytes(prose().encode() * 20_000)
    done = python("-c", script, "preprocess", "--input", "big.txt", "--quiet", cwd=tmp_path)
    assert int(done.stdout) < (tmp_path / "big.txt").stat().st_size / 3
