"""The tokens of a model, and their JSON forms."""

import codecs
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnlm import files
from rnnlm.corpus.text import BYTES, TextSettings
from rnnlm.errors import UserError
from rnnlm.limits import MAX_TOKEN_BYTES, MAX_VOCABULARY

FORMAT_VERSION = 1

_NEVER_IN_UTF8 = re.compile(rb"[\xc0\xc1\xf5-\xff]")
_TORCH_RNN_BYTE = re.compile(rb"\[(\d{1,3})\]")


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[bytes, ...]
    settings: TextSettings
    tokenizer: dict[str, Any] | None = None  # a tokenizer.json, in place of the longest match

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def checked(
        cls, tokens: Iterable[bytes], settings: TextSettings, tokenizer: dict[str, Any] | None
    ) -> "Vocabulary":
        return cls(_checked(tokens), settings, tokenizer)

    @classmethod
    def of_foreign(cls, tokens: Iterable[bytes]) -> "Vocabulary":
        """Other tools record no settings. Clean text only where their corpus was clean."""
        tokens = _checked(tokens)
        texts = [as_text(token) for token in tokens]
        if None in texts:
            is_utf8 = not _NEVER_IN_UTF8.search(b"".join(tokens))
            return cls(tokens, dataclasses.replace(BYTES, is_utf8=is_utf8))
        characters = set("".join(filter(None, texts)))
        is_composed = all(
            unicodedata.is_normalized("NFC", character) and not unicodedata.combining(character)
            for character in characters
        )
        return cls(tokens, TextSettings("chars", "\r" not in characters, is_composed))

    @classmethod
    def of_torch_rnn(cls, tokens: Iterable[bytes]) -> "Vocabulary":
        """In torch-rnn's byte mode, `[200]` stands for the byte 200."""
        matches = ((token, _TORCH_RNN_BYTE.fullmatch(token)) for token in tokens)
        return cls.of_foreign(bytes([int(m[1])]) if m else token for token, m in matches)

    @classmethod
    def from_json(cls, document: dict[str, Any], path: Path) -> "Vocabulary":
        with files.parsing(path):
            own = own_keys(document, path)
            entries = document["idx_to_token"]
            if len(entries) > MAX_VOCABULARY:
                raise UserError(f"{path} has more than the limit of {MAX_VOCABULARY:,} tokens")
            if isinstance(entries, dict):
                ordered = (entries[str(index + 1)] for index in range(len(entries)))
                return cls.of_torch_rnn(map(_from_entry, ordered))
            if not isinstance(entries, list):
                raise ValueError("idx_to_token is neither a list nor an object")
            if own is None:
                return cls.of_foreign(map(_from_entry, entries))
            settings = TextSettings(**own["text"])
            return cls.checked(map(_from_entry, entries), settings, own.get("tokenizer"))

    def to_json(self) -> dict[str, Any]:
        own = {"format_version": FORMAT_VERSION, "text": dataclasses.asdict(self.settings)}
        return {
            "idx_to_token": [as_text(token) or list(token) for token in self.tokens],
            "rnnlm": own | ({"tokenizer": self.tokenizer} if self.tokenizer else {}),
        }

    def digest(self) -> str:
        """Covers the tokens, and how text becomes them."""
        tokens = [token.hex() for token in self.tokens]
        return files.json_digest([tokens, dataclasses.asdict(self.settings), self.tokenizer])

    def ids(self) -> dict[bytes, int]:
        return dict(self._ids)

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    def spelling_of(self, piece: bytes) -> NDArray[np.int32]:
        """Tokens for a part of one token, which need not be text. Empty if there are none."""
        ids: list[int] = []
        while piece:
            size = next((n for n in range(len(piece), 0, -1) if piece[:n] in self._ids), 0)
            ids, piece = ([*ids, self._ids[piece[:size]]], piece[size:]) if size else ([], b"")
        return np.array(ids, np.int32)

    @functools.cached_property
    def lacks_leading_space(self) -> NDArray[np.bool_]:
        return np.array([not token.startswith(b" ") for token in self.tokens])

    @functools.cached_property
    def can_misspell(self) -> bool:
        """Whether its tokens can make bytes that are not UTF-8, though its corpus was."""
        return self.settings.is_utf8 and None in map(as_text, self.tokens)

    @functools.cached_property
    def opening_token(self) -> int:
        """With no prompt, text starts as if after a newline, or else the first whole token."""
        if b"\n" in self.tokens:
            return self.tokens.index(b"\n")
        return next((index for index, token in enumerate(self.tokens) if as_text(token)), 0)

    @functools.cached_property
    def character_counts(self) -> NDArray[np.int64]:
        """How many characters begin in each token."""
        if not self.settings.is_utf8:
            return np.array([len(token) for token in self.tokens])
        return np.array([sum(byte >> 6 != 0b10 for byte in token) for token in self.tokens])

    def decoder(self) -> codecs.IncrementalDecoder:
        """Turns tokens' bytes into text, never cut inside a character.

        A byte model can write what is not UTF-8. That becomes U+FFFD, unless its corpus did too.
        """
        errors = "replace" if self.settings.is_utf8 else "surrogateescape"
        return codecs.getincrementaldecoder("utf-8")(errors)


def own_keys(document: dict[str, Any], path: Path) -> dict[str, Any] | None:
    """What rnnlm added to a JSON file, or None if another tool wrote it."""
    own: dict[str, Any] | None = document.get("rnnlm")
    if own is not None and own["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {own['format_version']!r}, and this rnnlm reads "
            f"version {FORMAT_VERSION}; upgrade rnnlm"
        )
    return own


def as_text(token: bytes) -> str | None:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return None


def _from_entry(entry: Any) -> bytes:
    if isinstance(entry, str):
        return entry.encode(errors="surrogatepass")
    if isinstance(entry, list):
        return bytes(entry)
    raise ValueError("a token is neither a string nor a list of bytes")


def _checked(tokens: Iterable[bytes]) -> tuple[bytes, ...]:
    tokens = tuple(tokens)
    if not 0 < len(tokens) <= MAX_VOCABULARY:
        raise ValueError(f"a vocabulary holds 1 to {MAX_VOCABULARY:,} tokens")
    if not all(0 < len(token) <= MAX_TOKEN_BYTES for token in tokens):
        raise ValueError(f"a token holds 1 to {MAX_TOKEN_BYTES} bytes")
    if len(set(tokens)) < len(tokens):
        raise ValueError("a token is listed twice")
    return tokens
