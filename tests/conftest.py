import io
import sys
from typing import NamedTuple

import hypothesis
import pytest

from rnnlm.cli import main
from tests.support import SHARED, TINY, prose

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
hypothesis.settings.load_profile("seeded")


class Result(NamedTuple):
    status: int
    raw: bytes
    err: str

    @property
    def out(self):
        return self.raw.decode()


class Cli:
    """Runs the commands in this process, in an empty folder. Each must end as expected."""

    def __init__(self, capture, monkeypatch):
        self._capture, self._monkeypatch = capture, monkeypatch

    def attempt(self, *arguments, stdin=b""):
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        self._capture.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = self._capture.readouterr()
        lines = err.decode().splitlines(keepends=True)
        return Result(status, out, "".join(x for x in lines if not x.startswith("Compiling")))

    def __call__(self, *arguments, stdin=b""):
        result = self.attempt(*arguments, stdin=stdin)
        assert result.status == 0, result.err
        return result

    def refuses(self, *arguments, stdin=b""):
        """The one line that it was refused with."""
        result = self.attempt(*arguments, stdin=stdin)
        assert (result.status, result.raw) == (1, b"")
        assert result.err.startswith("error: ")
        assert result.err.count("\n") == 1
        return result.err

    def preprocess(self, text=None, *flags):
        text = prose() if text is None else text
        content = text.encode() if isinstance(text, str) else text
        return self("preprocess", "--input", "-", *flags, stdin=content)

    def train(self, *flags):
        return self("train", *TINY, *flags)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfdbinary):
    monkeypatch.chdir(tmp_path)
    return Cli(capfdbinary, monkeypatch)


@pytest.fixture
def prepared(cli):
    cli.preprocess()
    return cli


@pytest.fixture
def trained(prepared):
    prepared.train()
    return prepared


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real corpora and checkpoints in ../shared/data")
    return SHARED
