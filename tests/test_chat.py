import os
import pty
import subprocess
import sys

import pytest

import rnnlm
from tests.support import random_checkpoint, saved

GREEDY = "chat", "--checkpoint", "model", "--temperature", "0", "--length", "12"


@pytest.fixture
def model(cli):
    return rnnlm.load(saved(random_checkpoint("LSTM", seed=3)))


def replies(model, lines, transcript="\n"):
    for line in lines:
        transcript += line and line + "\n"
        for _ in range(4):
            reply = model.generate(transcript, temperature=0, length=12, stop="\n") + "\n"
            transcript += reply
            if reply != "\n":
                break
        yield reply


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_each_reply_continues_the_whole_conversation(cli, model, encoding):
    lines = ["abc", "", "é B", "aaa", "c"]
    wanted = list(replies(model, lines))
    assert len(set(wanted)) > 1
    assert cli(*GREEDY, stdin="\r\n".join(lines).encode(encoding)).out == "".join(wanted)
    primed = cli(*GREEDY, "--start-text", "BB", stdin=b"abc\n").out
    assert [primed] == list(replies(model, ["abc"], "BB\n"))


def test_unknown_characters_in_a_pipe(cli, model):
    assert "line 1 has 'z'" in cli.refuses(*GREEDY, stdin=b"az\n")
    assert cli(*GREEDY, "--skip-unknown", stdin=b"az\n").out == next(replies(model, ["a"]))


def test_a_program_can_take_turns_through_pipes(model):
    command, pipe = [sys.executable, "-m", "rnnlm", *GREEDY], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as chat:
        for line, wanted in zip(["abc", "b"], replies(model, ["abc", "b"]), strict=True):
            chat.stdin.write(f"{line}\n".encode())
            assert chat.stdout.readline().decode() == wanted
    assert chat.returncode == 0


def test_a_mistake_at_a_terminal_loses_nothing(model):
    ours, theirs = pty.openpty()
    os.write(ours, b"abc\nzzz\nb\n\x04")
    done = subprocess.run(
        [sys.executable, "-m", "rnnlm", *GREEDY], stdin=theirs, capture_output=True, timeout=99
    )
    assert done.stdout.decode() == "".join(replies(model, ["abc", "b"]))
    assert (done.returncode, done.stderr.count(b"'z'")) == (0, 1)
