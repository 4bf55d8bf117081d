"""From bytes to the text that a model sees. Corpus, prompt and scored text all come through here.

Text travels as blocks of `str`. With byte tokens, bytes that are not UTF-8 ride along as
surrogate escapes, so none is lost.
"""

import codecs
import io
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import webencodings

from rnnlm.corpus.sources import Source
from rnnlm.errors import UserError
from rnnlm.limits import MAX_COMBINING_MARKS, MAX_LINE
from rnnlm.options import Rule
from rnnlm.progress import Progress

_HEAD, _MOST_NULS_IN_HEAD = 512, 8

TOKEN_KINDS = ("chars", "bytes", "bpe", "words")


@dataclass(frozen=True)
class TextSettings:
    """How a corpus was read. Its vocabulary and checkpoints record this."""

    tokens: str = "chars"
    unify_newlines: bool = True
    compose: bool = True  # Unicode NFC
    is_utf8: bool = True  # false for a byte corpus that was not valid UTF-8

    def __post_init__(self) -> None:
        if self.tokens not in (*TOKEN_KINDS, "tokenizer"):
            raise ValueError(f"unknown kind of token {self.tokens!r}")


BYTES = TextSettings("bytes", unify_newlines=False, compose=False)


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


ENCODING = Rule(_is_encoding, "the name of an encoding, such as utf-8, cp1252 or gb18030")


def read(
    sources: Sequence[Source], settings: TextSettings, encoding: str, flag: str = "--encoding"
) -> Iterator[str]:
    """The sources as one text, however their blocks were cut. `flag` gave the encoding."""
    last = "\n"
    sizes = [source.size for source in sources]
    with Progress("Reading", None if None in sizes else sum(filter(None, sizes)), "bytes") as shown:
        for source in sources:
            # Or the last line of one file would run into the first of the next.
            if last != "\n" and settings.tokens != "bytes":
                yield (last := "\n")
            for text in _clean(shown.track(source.blocks()), source.name, settings, encoding, flag):
                if text:
                    last = text[-1]
                    yield text


def of_string(text: str, name: str, settings: TextSettings) -> str:
    """A string as `read` would give it from a file."""
    if text.isascii() and "\r" not in text:
        return text
    try:
        text.encode(errors="surrogateescape" if settings.tokens == "bytes" else "strict")
    except UnicodeEncodeError as error:
        raise UserError(f"{name} is not valid Unicode at character {error.start + 1}") from error
    if settings.tokens == "bytes":
        return text
    return "".join(_normalise([text.removeprefix("\ufeff")], name, settings))


def not_empty(blocks: Iterator[str], name: str) -> Iterator[str]:
    if not (first := next(blocks, "")):
        raise UserError(f"{name} is empty")
    return itertools.chain([first], blocks)


def lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    """Without their newlines."""
    begun = ""
    for block in blocks:
        *whole, begun = (begun + block).split("\n")
        yield from whole
        if len(begun) > MAX_LINE:
            raise UserError(f"{name} has a line over the limit of {MAX_LINE:,} characters")
    if begun:
        yield begun


def _clean(
    blocks: Iterable[bytes], name: str, settings: TextSettings, encoding: str, flag: str
) -> Iterator[str]:
    if settings.tokens == "bytes" and codecs.lookup(encoding).name == "utf-8":
        return codecs.iterdecode(blocks, "utf-8", "surrogateescape")
    return _normalise(_decode(blocks, name, encoding, flag), name, settings)


def _normalise(texts: Iterable[str], name: str, settings: TextSettings) -> Iterator[str]:
    if settings.unify_newlines:
        texts = _unify_newlines(texts)
    return _compose(texts, name) if settings.compose else iter(texts)


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _decode(blocks: Iterable[bytes], name: str, encoding: str, flag: str) -> Iterator[str]:
    offset, line, head = 0, 1, ""

    def counted() -> Iterator[bytes]:
        nonlocal offset
        for block in blocks:
            offset += len(block)
            yield block

    fallback = webencodings.Encoding(encoding, codecs.lookup(encoding))
    try:
        for text in webencodings.iter_decode(counted(), fallback, errors="strict")[0]:
            # UTF-16 with no byte-order mark is valid UTF-8, and would be misread in silence.
            head += text[: _HEAD - len(head)]
            if head.count("\0") > _MOST_NULS_IN_HEAD:
                raise UserError(
                    f"{name} is full of NUL characters: if it is text, save it as UTF-8 or try "
                    f"{flag} utf-16-le; if not, leave it out or use --tokens bytes"
                )
            line += _count_newlines(text) or text.count("\r")
            yield text
    except UnicodeDecodeError as error:
        line += len((error.object[: error.start] + b".").splitlines()) - 1
        offset -= len(error.object) - error.start
        raise UserError(
            f"{name} is not valid {error.encoding} at line {line} (byte 0x"
            f"{error.object[error.start]:02x} at offset {offset}); name its encoding with "
            f"{flag}, such as cp1252 or gb18030"
        ) from error
    except UnicodeError as error:
        raise UserError(f"{name} is not valid {encoding} ({error}); change {flag}") from error


def _count_newlines(text: str) -> int:
    if not text.isascii():
        return text.count("\n")
    return int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n")))  # quicker


def _unify_newlines(texts: Iterable[str]) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(None, translate=True)
    for text in texts:
        yield decoder.decode(text)
    yield decoder.decode("", final=True)


def _compose(texts: Iterable[str], name: str) -> Iterator[str]:
    """NFC. The last base character waits, since the next block may begin with its accent."""
    waiting = ""
    for text in texts:
        text = waiting + text
        if not text.isascii():
            _refuse_endless_marks(text, name)
            text = unicodedata.normalize("NFC", text)
        cut = max(len(text) - 1, 0)
        while cut and unicodedata.combining(text[cut]):
            cut -= 1
        cut += text[cut:] == "\n"  # it takes no accent, and a conversation waits for it
        waiting = text[cut:]
        yield text[:cut]
    yield waiting


def _refuse_endless_marks(text: str, name: str) -> None:
    """Normalising sorts each run of marks in quadratic time."""
    for start in range(0, len(text) - MAX_COMBINING_MARKS, MAX_COMBINING_MARKS):
        stretch = range(start, start + MAX_COMBINING_MARKS + 1)
        if all(unicodedata.category(text[index])[0] == "M" for index in stretch):
            raise UserError(
                f"{name} has over {MAX_COMBINING_MARKS} combining marks on one character; "
                "remove them or use --tokens bytes"
            )
