"""What a user can ask of a sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from rnnlm.errors import UserError
from rnnlm.limits import MAX_BAD_CHARACTERS, MAX_PHRASE, MAX_STOPS
from rnnlm.options import NOT_NEGATIVE, SEED, SHARE, Options, Rule, option

_PHRASE = Rule(lambda text: 0 < len(text) <= MAX_PHRASE, f"from 1 to {MAX_PHRASE} characters long")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def unescape(text: str) -> str:
    """A newline is hard to type in a shell."""
    return re.sub(r"\\([ntr\\])", lambda match: _ESCAPES[match[1]], text)


@dataclass(frozen=True)
class Sampling(Options):
    length: int = option(2000, "tokens to write, at most; 0 is no end", NOT_NEGATIVE)
    temperature: float = option(1.0, "lower is safer, higher is wilder; 0 is greedy", NOT_NEGATIVE)
    top_k: int = option(0, "keep only this many of the likeliest tokens; 0 is all", NOT_NEGATIVE)
    top_p: float = option(1.0, "keep the fewest tokens that have this much probability", SHARE)
    min_p: float = option(
        0.0, "drop tokens under this share of the likeliest one's probability",
        Rule(lambda value: 0 <= value <= 1, "from 0 to 1"),
    )  # fmt: skip
    stop: tuple[str, ...] = option(
        (), r"end before this text; \n is a newline", _PHRASE, parse=unescape, repeats=True
    )
    bad_words: tuple[str, ...] = option((), "never write these, in any letter case", _PHRASE)
    softlength_max: int = option(
        0, "tokens after which a stop grows ever likelier; 0 is never", NOT_NEGATIVE
    )
    softlength_mult: float = option(
        0.03, "what each further token adds to a stop's score",
        Rule(lambda value: 0 <= value <= 1e6, "from 0 to 1e6"),
    )  # fmt: skip
    seed: int | None = option(None, "makes the text repeatable", SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.stop) > MAX_STOPS:
            raise UserError(f"--stop has more than the limit of {MAX_STOPS} texts")
        if sum(map(len, self.bad_words)) > MAX_BAD_CHARACTERS:
            raise UserError(f"--bad-words is over the limit of {MAX_BAD_CHARACTERS:,} characters")


class Settings(TypedDict, total=False):
    """`Sampling` as keyword arguments."""

    length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    stop: str | Sequence[str]
    bad_words: str | Sequence[str]
    softlength_max: int
    softlength_mult: float
    seed: int | None
