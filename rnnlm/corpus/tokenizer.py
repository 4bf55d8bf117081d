"""From text to token ids, by greedy longest match on its bytes."""

import itertools
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlm.corpus import text as texts
from rnnlm.corpus.masks import Mask, MaskedText, mark
from rnnlm.corpus.vocabulary import Vocabulary, as_text
from rnnlm.errors import UserError

Ids = NDArray[np.int32]


class Tokens(NamedTuple):
    """A stretch of tokenised text, with each token's weight in the loss if it has a mask."""

    ids: NDArray[Any]
    mask: NDArray[Any] | None = None

    def part(self, span: slice | NDArray[np.bool_]) -> "Tokens":
        return Tokens(self.ids[span], None if self.mask is None else self.mask[span])

    def joined(self, more: "Tokens") -> "Tokens":
        masks = [mask for mask in (self.mask, more.mask) if mask is not None]
        return Tokens(
            np.concatenate([self.ids, more.ids]), np.concatenate(masks) if masks else None
        )


class UnknownCharacterError(Exception):
    def __init__(self, character: str) -> None:
        code = ord(character)
        if 0xDC80 <= code <= 0xDCFF:
            super().__init__(f"the byte 0x{code - 0xDC00:02x}")
        else:
            name = unicodedata.name(character, "")
            super().__init__(f"{character!r} ({f'U+{code:04X} {name}'.strip()})")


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
        """A token takes the mask of its first character."""
        if self._table is None:
            return self._encode_longest(pieces)
        return (self._encode_units(self._table, text, mask) for text, mask in pieces if text)

    def knows(self, character: str) -> bool:
        try:
            list(self.encode([(character, None)]))
        except UnknownCharacterError:
            return False
        return True

    def _encode_units(self, table: Ids, text: str, mask: Mask | None) -> Tokens:
        codes: NDArray[Any]
        if self._by_bytes or text.isascii():
            codes, mask = np.frombuffer(texts.to_bytes(text), np.uint8), _by_byte(text, mask)
        else:
            codes = _code_points(text)
        ids = table.take(codes)
        if not ids.all():
            missing = np.flatnonzero(ids == 0)
            if not self._grows:
                first = int(missing[0])
                raise UnknownCharacterError(
                    _character_at(texts.to_bytes(text), first) if self._by_bytes else text[first]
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
                more = _by_byte(*piece)
                mask = more if mask is None or more is None else np.concatenate([mask, more])
            # A token that starts in the last few bytes might go on in the next block.
            settled = len(data) if piece is None else len(data) - self._longest
            ids, starts, position = [], [], 0
            for index, start, position in self._cover(data, settled):  # noqa: B007
                ids.append(index)
                starts.append(start)
            if ids:
                yield Tokens(np.array(ids, np.int32), None if mask is None else mask[starts])
            data, mask = data[position:], None if mask is None else mask[position:]

    def _cover(self, data: bytes, settled: int) -> Iterator[tuple[int, int, int]]:
        """The id, start and end of each token that starts before `settled`, with no gaps."""
        position = 0
        last = (-1, len(data), len(data))
        for index, start, end in [*self._matcher.find_matches_as_indexes(data), last]:
            while position < min(start, settled):
                character = _character_at(data, position)
                if not self._grows:
                    raise UnknownCharacterError(character)
                unit = texts.to_bytes(character)
                if self._by_bytes or not data.startswith(unit, position, start):
                    unit = data[position : position + 1]
                yield self._id_of(unit), position, position + len(unit)
                position += len(unit)
            if start >= settled:
                return
            yield index, start, end
            position = end

    def _id_of(self, token: bytes) -> int:
        if token not in self._ids:
            self._ids[token] = len(self.tokens)
            self.tokens.append(token)
        return self._ids[token]


def encode_for_model(
    blocks: Iterable[str], name: str, vocabulary: Vocabulary, skip_unknown: bool
) -> Iterator[Tokens]:
    """Tokenise a prompt or a text to score."""
    tokenizer = Tokenizer(vocabulary)

    def without_unknown(text: str) -> str:
        return text.translate({ord(c): None for c in set(text) if not tokenizer.knows(c)})

    if skip_unknown:
        blocks = map(without_unknown, blocks)
    try:
        yield from tokenizer.encode(mark(blocks, None))
    except UnknownCharacterError as error:
        raise UserError(
            f"{name} has {error}, which the model has never seen; remove it or add --skip-unknown"
        ) from error


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _by_byte(text: str, mask: Mask | None) -> Mask | None:
    if mask is None or text.isascii():
        return mask
    codes = _code_points(text)
    widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, side="right")
    return np.repeat(mask, np.where(codes >> 8 == 0xDC, 1, widths))


def _character_at(data: bytes, position: int) -> str:
    """The character that the byte at `position` belongs to."""
    offset = max(position - 3, 0)
    for character in data[offset : position + 4].decode(errors="surrogateescape"):
        offset += len(texts.to_bytes(character))
        if offset > position:
            break
    return character
