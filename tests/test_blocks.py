"""Where text is cut into blocks never changes the result."""

import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnlm.corpus import masks, sources, text
from rnnlm.corpus.tokenizer import Tokenizer
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError

AWKWARD = "ae\r\n\u0301\u0323\u0344é😀常\u1112\u1161\u11ab\u0b47\u0b3e\u0f73\u212b"
block_sizes = st.integers(1, 9)


def cut(sequence, size):
    return [sequence[start : start + size] for start in range(0, len(sequence), size)]


@settings(max_examples=400)
@given(
    st.text(AWKWARD, max_size=30),
    block_sizes,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
)
def test_decoding(original, size, encoding):
    saved = sources.Source.of_text("t", original.encode(encoding).decode(errors="surrogateescape"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "BLOCK_BYTES", size)
        named = "gb18030" if encoding == "gb18030" else "utf-8"
        result = "".join(text.read([saved], text.TextSettings(), named))
    assert result == unicodedata.normalize("NFC", re.sub("\r\n?", "\n", original))


@settings(max_examples=400)
@given(
    st.text("ab:\n<>", max_size=120), block_sizes,
    st.sampled_from([r"^\w{1,3}:", r"<[^>]{0,4}>", r"a{1,5}", r"(?<=ab):", r"b$",
                     r"\Aa|b\Z", "aa|x*"]),
)  # fmt: skip
def test_masks(original, size, pattern):
    compiled, wanted = masks.compile_pattern(pattern), np.ones(len(original))
    for match in compiled.finditer(original):
        wanted[match.start() : match.end()] = 0
    pieces = list(masks.mark(cut(original, size), compiled, reach=7))
    assert "".join(piece for piece, _ in pieces) == original
    np.testing.assert_array_equal(np.concatenate([mask for _, mask in pieces]), wanted)


def test_an_endless_mask_match_is_refused():
    with pytest.raises(UserError, match="--mask-regex"):
        list(masks.mark(cut("a" * 100, 3), re.compile("a+"), reach=7))


@settings(max_examples=400)
@given(
    st.text("abé常", max_size=40), block_sizes, st.booleans(),
    st.lists(st.text("abé", min_size=1, max_size=4), unique=True, max_size=6),
)  # fmt: skip
def test_longest_match(original, size, by_bytes, known):
    start = tuple(token.encode() for token in known)
    wanted, rest = [], original.encode()
    while rest:
        unit = rest[:1] if by_bytes else rest.decode()[0].encode()
        wanted.append(max(filter(rest.startswith, start), key=len, default=unit))
        rest = rest[len(wanted[-1]) :]

    tokenizer = Tokenizer(Vocabulary(start, text.BYTES if by_bytes else text.TextSettings()), True)
    pieces = [(part, np.uint8([c != "é" for c in part])) for part in cut(original, size)]
    blocks = list(tokenizer.encode(pieces))
    assert [tokenizer.tokens[index] for block in blocks for index in block.ids] == wanted
    assert [weight for block in blocks for weight in block.mask] == [
        bool(set(token) - set("é".encode())) for token in wanted
    ]


@given(st.text("aé常😀", max_size=20), block_sizes)
def test_streamed_characters_are_never_torn(original, size):
    vocabulary = Vocabulary(tuple(bytes([byte]) for byte in range(256)), text.BYTES)
    decoder = vocabulary.decoder()
    pieces = [
        *map(decoder.decode, cut(original.encode() + b"\xe5", size)),
        decoder.decode(b"", True),
    ]
    assert "".join(pieces) == original + "\ufffd"
