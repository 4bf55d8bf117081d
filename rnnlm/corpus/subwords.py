"""Tokens longer than a character, through a Hugging Face tokenizer that the vocabulary carries."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers

from rnnlm.corpus import text as texts
from rnnlm.corpus.masks import MaskedText
from rnnlm.corpus.tokens import (
    Tokens,
    UnknownCharacterError,
    character_at,
    mask_by_byte,
    mask_by_token,
)
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError

# Text is encoded in pieces, cut between a word and the next, where tokenizers cut it too.
_PIECE, _LONGEST_PIECE = 1 << 13, 1 << 16
_PIECES_AT_ONCE = 32
_CUT = re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)")
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def vocabulary_of(definition: dict[str, Any], settings: texts.TextSettings) -> Vocabulary:
    """The vocabulary of a `tokenizer.json`. Raises ValueError if it is not one."""
    if "idx_to_token" in definition:
        raise ValueError("it is a vocabulary, for --input-json")
    definition = _faithful(definition)
    tokens = dict.fromkeys(filter(None, _spellings(definition, _load(definition))))
    return Vocabulary.checked(tokens, settings, definition)


class SubwordTokenizer:
    """Every piece is checked to spell its text exactly, so nothing is lost in silence."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        assert vocabulary.tokenizer
        self.tokens, ids = list(vocabulary.tokens), vocabulary.ids()
        self._tokenizer = _load(vocabulary.tokenizer)
        spellings = _spellings(vocabulary.tokenizer, self._tokenizer)
        self._ids = np.array([ids.get(spelling, 0) for spelling in spellings], np.int32)
        self._lengths = np.array(list(map(len, self.tokens)))

    def encode(self, blocks: Iterable[MaskedText]) -> Iterator[Tokens]:
        remaining = pieces(blocks)
        while batch := list(itertools.islice(remaining, _PIECES_AT_ONCE)):
            try:
                encodings = self._tokenizer.encode_batch_fast(
                    [text for text, _ in batch], add_special_tokens=False
                )
            except Exception as error:  # the library raises nothing narrower
                raise UserError(
                    f"the tokenizer fails on this text ({error}); use another"
                ) from error
            for (text, mask), encoding in zip(batch, encodings, strict=True):
                ids, wanted = self._ids[encoding.ids], text.encode()
                spelled = b"".join([self.tokens[index] for index in ids.tolist()])
                if spelled != wanted:
                    pairs = enumerate(zip(spelled, wanted, strict=False))
                    end = min(len(spelled), len(wanted) - 1)
                    first = next((at for at, (a, b) in pairs if a != b), end)
                    raise UnknownCharacterError(character_at(wanted, first))
                yield Tokens(ids, mask_by_token(mask_by_byte(text, mask), self._lengths[ids]))


def pieces(blocks: Iterable[MaskedText]) -> Iterator[MaskedText]:
    """The text cut anew, at places that depend on nothing but the text."""
    text, mask = "", None
    for block in itertools.chain(blocks, [None]):
        if block is not None:
            text += block[0]
            mask = block[1] if mask is None or block[1] is None else np.append(mask, block[1])
        start = 0
        while len(text) - start > (0 if block is None else _LONGEST_PIECE):
            cut = _CUT.search(text, start + _PIECE, start + _LONGEST_PIECE)
            stop = cut.start() if cut else start + _LONGEST_PIECE
            yield text[start:stop], None if mask is None else mask[start:stop]
            start = stop
        text, mask = text[start:], None if mask is None else mask[start:]


def _load(definition: dict[str, Any]) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"it holds no valid tokenizer ({error})") from error


def _faithful(definition: dict[str, Any]) -> dict[str, Any]:
    """Without what would pad, shorten or randomise a text, or put a space before each piece."""

    def without_prefix(part: Any) -> Any:
        if isinstance(part, list):
            return [without_prefix(item) for item in part if item.get("type") != "Prepend"]
        if not isinstance(part, dict):
            return part
        part = {key: without_prefix(value) for key, value in part.items()}
        if part.get("type") == "Metaspace":
            part.pop("add_prefix_space", None)
            return part | {"prepend_scheme": "never"}
        return part | {"add_prefix_space": False} if part.get("type") == "ByteLevel" else part

    stages = {
        name: without_prefix(definition.get(name)) for name in ("normalizer", "pre_tokenizer")
    }
    model = definition["model"] | ({"dropout": None} if "dropout" in definition["model"] else {})
    return definition | stages | {"model": model, "truncation": None, "padding": None}


def _spellings(definition: dict[str, Any], tokenizer: Any) -> list[bytes]:
    """The bytes of each of the tokenizer's ids. Two may be alike, and an unused id has none."""
    stages = json.dumps([definition.get(name) for name in ("normalizer", "pre_tokenizer")])
    literal = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    has_byte_tokens = definition["model"].get("byte_fallback")
    # A byte-level tokenizer writes the unprintable bytes as the characters from U+0100 up.
    hidden = [*range(33), *range(127, 161), 173]
    to_byte = {0x100 + number: byte for number, byte in enumerate(hidden)}

    def spell(token: str) -> bytes:
        if has_byte_tokens and (match := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(match[1])
        if token in literal:
            return token.encode()
        if '"ByteLevel"' in stages:
            return token.translate(to_byte).encode("latin-1", "ignore")
        return (token.replace("\u2581", " ") if r"\u2581" in stages else token).encode()

    by_id = {index: spell(token) for token, index in tokenizer.get_vocab().items()}
    if max(by_id, default=0) > 2 * len(by_id):
        raise ValueError("its ids are not consecutive")
    return [by_id.get(index, b"") for index in range(max(by_id, default=0) + 1)]
