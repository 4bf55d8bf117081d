import json
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rnnlm.kernels.copying import copied_lengths


def codes(text):
    return np.array(list(map(ord, text)), np.int32)


@given(
    st.text("ab😀", min_size=1, max_size=40), st.lists(st.text("ab😀x", max_size=25), max_size=4)
)
def test_copied_lengths_equal_a_plain_search(sample, blocks):
    corpus = "".join(blocks)
    wanted = [
        max(n for n in range(end + 1) if sample[end - n : end] in corpus)
        for end in range(1, len(sample) + 1)
    ]
    assert copied_lengths(codes(sample), map(codes, blocks)).tolist() == wanted


def test_the_report(cli):
    Path("corpus.txt").write_bytes("мой дядя\r\nсамых".encode("cp1251"))
    flags = "novelty", "-", "corpus.txt", "--encoding", "cp1251"
    assert json.loads(cli(*flags, "--json", stdin="я\nсам!".encode()).out) == {
        "novel": {str(n): 1 - (6 - n) / (7 - n) for n in range(1, 7)},
        "longest_copy": "я\nсам",
    }
    lines = cli(*flags, "--max-length", 2, stdin="я\nсам!".encode()).out.splitlines()
    assert [line.split() for line in lines[1:3]] == [["1", "16.67%"], ["2", "20.00%"]]
    assert lines[3] == r"The longest copy has 5 characters: 'я\nсам'"


def test_one_repeated_character_takes_linear_time(cli):
    Path("a.txt").write_text("a" * 1_000_000)
    assert "1,000,000 characters" in cli("novelty", "a.txt", "a.txt").out


def test_mistakes(cli):
    Path("empty.txt").touch()
    Path("old.txt").write_bytes(b"it\x92s")
    assert "SAMPLE CORPUS" in cli.refuses("novelty", "empty.txt")
    assert "empty.txt is empty" in cli.refuses("novelty", "empty.txt", "old.txt")
    assert "empty.txt is empty" in cli.refuses("novelty", "-", "empty.txt", stdin=b"a")
    assert "--sample-encoding" in cli.refuses("novelty", "old.txt", "empty.txt")
    assert "none.txt" in cli.refuses("novelty", "old.txt", "none.txt")
