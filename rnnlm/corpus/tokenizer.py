"""From text to token ids, by greedy longest match on its bytes."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rnnlm.corpus import text as texts
from rnnlm.corpus.masks import Mask, MaskedText, mark
from rnnlm.corpus.tokens import (
    Ids,
    Tokens,
    UnknownCharacterError,
    character_at,
    code_points,
    mask_by_byte,
    mask_by_token,
)
from rnnlm.corpus.vocabulary import Vocabulary, as_text
from rnnlm.errors import UserError

if TYPE_CHECKING:
    from rnnlm.corpus.subwords import SubwordTokenizer

_UNKNOWN_BYTE = 255


class Tokenizer:
    """With `grows`, a character or byte that no token covers becomes the next token."""

    def __init__(self, vocabulary: Vocabulary, grows: bool = False) -> None:
        self.tokens = list(vocabulary.tokens)
        self._ids = vocabulary.ids()
        self._grows = grows
        self._by_bytes = vocabulary.settings.tokens == "bytes"
        # When every token is one unit, as nearly always, the longest match is a table look-up.
        units = self.tokens if self._by_bytes else [as_text(token) or "" for token in self.tokens]
        self._table: Ids | None = None
        if all(len(unit) == 1 for unit in units):
            # Ids are stored plus one, so that untouched pages of zeros stand for "unknown".
            self._table = np.zeros(sys.maxunicode + 1, np.int32)
            self._table[list(map(ord, units))] = np.arange(1, len(units) + 1)
        else:
            import ahocorasick_rs

            kind = ahocorasick_rs.MatchKind.LeftmostLongest
            self._matcher = ahocorasick_rs.BytesAhoCorasick(self.tokens, matchkind=kind)
            self._longest = max(map(len, self.tokens))

    def encode(self, pieces: Iterable[MaskedText]) -> Iterator[Tokens]:
        if self._table is None:
            return self._encode_longest(pieces)
        return (self._encode_units(self._table, text, mask) for text, mask in pieces if text)

    def _encode_units(self, table: Ids, text: str, mask: Mask | None) -> Tokens:
        codes: NDArray[Any]
        if self._by_bytes or text.isascii():
            data, mask = texts.to_bytes(text), mask_by_byte(text, mask)
            if self._grows and len(self.tokens) < _UNKNOWN_BYTE:
                # A corpus's ids are stored as bytes anyway, and this is three times as quick.
                narrow = data.translate((table[:256] - 1).astype(np.uint8).data)
                if _UNKNOWN_BYTE not in narrow:
                    return Tokens(np.frombuffer(narrow, np.uint8), mask)
            codes = np.frombuffer(data, np.uint8)
        else:
            codes = code_points(text)
        ids = table.take(codes)
        if not ids.all():
            missing = np.flatnonzero(ids == 0)
            if not self._grows:
                first = int(missing[0])
                raise UnknownCharacterError(
                    character_at(texts.to_bytes(text), first) if self._by_bytes else text[first]
                )
            for code in dict.fromkeys(codes[missing].tolist()):
                token = bytes([code]) if self._by_bytes else texts.to_bytes(chr(code))
                table[code] = self._id_of(token) + 1
            ids = table.take(codes)
        ids -= 1
        return Tokens(ids, mask)

    def _encode_longest(self, pieces: Iterable[MaskedText]) -> Iterator[Tokens]:
        data, mask = b"", None
        for piece in itertools.chain(pieces, [None]):
            if piece is not None:
                data += texts.to_bytes(piece[0])
                more = mask_by_byte(*piece)
                mask = more if mask is None or more is None else np.concatenate([mask, more])
            # A token that starts in the last few bytes might go on in the next block.
            settled = len(data) if piece is None else len(data) - self._longest
            ids = list(self._cover(data, settled))
            lengths = np.array([len(self.tokens[index]) for index in ids], np.int64)
            if ids:
                yield Tokens(np.array(ids, np.int32), mask_by_token(mask, lengths))
            used = int(lengths.sum())
            data, mask = data[used:], None if mask is None else mask[used:]

    def _cover(self, data: bytes, settled: int) -> Iterator[int]:
        """The id of each token that starts before `settled`, with no gaps."""
        position = 0
        last = (-1, len(data), len(data))
        for index, start, end in [*self._matcher.find_matches_as_indexes(data), last]:
            while position < min(start, settled):
                character = character_at(data, position)
                if not self._grows:
                    raise UnknownCharacterError(character)
                unit = texts.to_bytes(character)
                if self._by_bytes or not data.startswith(unit, position, start):
                    unit = data[position : position + 1]
                yield self._id_of(unit)
                position += len(unit)
            if start >= settled:
                return
            yield index
            position = end

    def _id_of(self, token: bytes) -> int:
        if token not in self._ids:
            self._ids[token] = len(self.tokens)
            self.tokens.append(token)
        return self._ids[token]


def tokenizer_for(vocabulary: Vocabulary, grows: bool = False) -> "Tokenizer | SubwordTokenizer":
    if not vocabulary.tokenizer:
        return Tokenizer(vocabulary, grows)
    from rnnlm.corpus.subwords import SubwordTokenizer  # late: character models never need it

    return SubwordTokenizer(vocabulary)


class Encoder:
    """Tokenises prompts and texts to score."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.knows = functools.lru_cache(1 << 16)(self._knows)

    @functools.cached_property
    def _tokenizer(self) -> "Tokenizer | SubwordTokenizer":
        return tokenizer_for(self._vocabulary)

    def encode(self, blocks: Iterable[str], name: str, skip_unknown: bool) -> Iterator[Tokens]:
        if skip_unknown:
            blocks = map(self._without_unknown, blocks)
        try:
            yield from self._tokenizer.encode(mark(blocks, None))
        except UnknownCharacterError as error:
            raise UserError(
                f"{name} has {error}, which the model has never seen; "
                "remove it or add --skip-unknown"
            ) from error

    def _knows(self, character: str) -> bool:
        try:
            list(self._tokenizer.encode([(character, None)]))
        except UnknownCharacterError:
            return False
        return True

    def _without_unknown(self, text: str) -> str:
        return text.translate({ord(c): None for c in set(text) if not self.knows(c)})
