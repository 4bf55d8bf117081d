"""What tokenizers produce."""

import unicodedata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnlm.corpus import text as texts
from rnnlm.corpus.masks import Mask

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


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def mask_by_byte(text: str, mask: Mask | None) -> Mask | None:
    if mask is None or text.isascii():
        return mask
    codes = code_points(text)
    widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], codes, side="right")
    return np.repeat(mask, np.where(codes >> 8 == 0xDC, 1, widths))


def character_at(data: bytes, position: int) -> str:
    """The character that the byte at `position` belongs to."""
    offset = max(position - 3, 0)
    for character in data[offset : position + 4].decode(errors="surrogateescape"):
        offset += len(texts.to_bytes(character))
        if offset > position:
            break
    return character


def mask_by_token(mask: Mask | None, lengths: NDArray[Any]) -> Mask | None:
    """From a mask by byte. A token counts unless all of it is masked."""
    if mask is None:
        return None
    ends = np.cumsum(lengths)
    return np.maximum.reduceat(mask[: ends[-1]], ends - lengths)
