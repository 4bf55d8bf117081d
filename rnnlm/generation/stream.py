"""One text in the making.

The engine writes several tokens ahead. A stream keeps them up to the first that a stop, a bad word
or a changed boost rules out, and goes on from the state there. So its text does not depend on how
far ahead the engine ran.
"""

import bisect
import functools
import itertools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnlm.corpus.tokens import Ids
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.generation.phrases import BadWords, Flags, Stops
from rnnlm.generation.settings import Sampling
from rnnlm.kernels.buffers import Floats
from rnnlm.kernels.choice import HAS_BARRED, Choices
from rnnlm.limits import MAX_PHRASE

# Below this, 1 / temperature is past the range of float32; above the other, it rounds to 0.
_COLDEST, _HOTTEST = 1e-30, 1e30
_FEWEST_AHEAD = 14  # running ahead wastes arithmetic, and looking often wastes Python
_DRAWS_AT_ONCE = 128
TAIL_BYTES = 4 * MAX_PHRASE
_NOTHING: Ids = np.zeros(0, np.int32)
_NO_DRAWS: Floats = np.zeros(0, np.float32)


@functools.cache
def _unseeded(process: int) -> np.random.Generator:
    """Making one takes longer than writing a short line. A forked process needs its own."""
    return np.random.default_rng()


class Context(NamedTuple):
    """All that is remembered of a text."""

    state: Floats  # from before the last token
    last: int
    tail: bytes  # its end, in which a bad word may have begun


class Rules(NamedTuple):
    sampling: Sampling
    stops: Stops | None = None
    bad_words: BadWords | None = None


class Stream:
    """Reads `feed`, then writes by the `rules`, if it has any.

    `number` sets it apart from others with the same seed.
    """

    def __init__(
        self, vocabulary: Vocabulary, context: Context, rules: Rules | None, *,
        feed: Ids = _NOTHING, number: int = 0,
    ) -> None:  # fmt: skip
        self.state, self.last, self._tail = context
        self.written, self.is_seeded = 0, False
        self.ending = b""  # the stop that ended it
        self._vocabulary, self._decoder, self._feed = vocabulary, vocabulary.decoder(), feed
        self._text = bytearray()
        self._left: float = 0
        if rules is None:
            return
        sampling, self._stops, self._bad_words = rules
        self._sampling, self._left = sampling, sampling.length or math.inf
        self.is_seeded = sampling.seed is not None or not sampling.temperature
        self._random, self._draws = _unseeded(os.getpid()), _NO_DRAWS
        if sampling.seed is not None:
            self._random = np.random.default_rng([sampling.seed, number])
        heat, top_k = sampling.temperature, min(sampling.top_k, len(vocabulary))
        sharpness = math.inf if heat < _COLDEST else 1 / min(heat, _HOTTEST)
        self._filters = np.array([sharpness, top_k, sampling.top_p, sampling.min_p, 0], np.float32)
        self._begun = b""  # held back, since it may become a stop
        self._is_retrying, self._kept_in_a_row = False, 0
        # Subwords carry their leading space, so a model has hardly seen a word follow a lone one.
        # The first token that is written takes the place of that space, and must start with one.
        self._owes_space = bool(
            vocabulary.tokenizer and len(feed) and vocabulary.tokens[feed[-1]] == b" "
        )
        self._feed = feed[: len(feed) - self._owes_space]

    @property
    def context(self) -> Context:
        return Context(self.state, self.last, self._tail)

    @property
    def steps_left(self) -> float:
        return len(self._feed) or self._left

    @property
    def steps_ahead(self) -> float:
        """How many steps are worth running before the stream looks at them."""
        if len(self._feed) or not (self._stops or self._bad_words):
            return math.inf
        return max(_FEWEST_AHEAD, self._kept_in_a_row // 2)

    def take(self) -> str:
        """The text since the last call, in whole characters."""
        text = self._decoder.decode(self._text, final=not self.steps_left)
        self._text.clear()
        return text

    def prepare(self, choices: Choices, row: int, steps: int) -> None:
        """Fill in a row, whose forced tokens are FREE and whose boosts are 0."""
        if len(self._feed):
            choices.forced[:steps, row] = 0  # past the feed, any token will do
            choices.forced[: min(steps, len(self._feed)), row] = self._feed[:steps]
            return
        if len(self._draws) < steps:
            more = self._random.random(max(steps, _DRAWS_AT_ONCE), np.float32)
            self._draws = np.concatenate([self._draws, more])
        choices.draws[:steps, row] = self._draws[:steps]
        choices.filters[row] = self._filters
        if self._is_retrying or self._owes_space:
            choices.filters[row, HAS_BARRED] = True
            choices.barred[row] = np.where(self._barred(), -np.inf, 0)
        if self._stops and self._unboosted() < steps:
            over = np.arange(steps) + self.written - self._sampling.softlength_max
            choices.boosts[:steps, row] = over.clip(0) * self._sampling.softlength_mult
            choices.favoured[row] = self._stops.favoured(self._begun)

    def accept(self, ids: list[int]) -> int:
        """Take in the tokens of a run, and return how many of them stand."""
        used = ids if len(ids) <= (left := self.steps_left) else ids[: int(left)]
        pieces = list(map(self._vocabulary.tokens.__getitem__, used))
        if len(self._feed):
            self._feed = self._feed[len(pieces) :]
        else:
            pieces = self._keep(pieces)
        self._tail = (self._tail + b"".join(pieces))[-TAIL_BYTES:]
        return len(pieces)

    def _keep(self, pieces: list[bytes]) -> list[bytes]:
        shown = [pieces[0][self._owes_space :], *pieces[1:]]
        count = valid = self._count_until_stop(self._stops, shown) if self._stops else len(pieces)
        if self._bad_words:
            count = self._bad_words.clean_count(self._tail, pieces[:valid])
        is_stuck = self._is_retrying and not count  # a retry fails only if every token is barred
        self._is_retrying = count < valid
        self._owes_space &= not count
        self._kept_in_a_row = 0 if self._is_retrying else self._kept_in_a_row + count
        self._draws = self._draws[count + self._is_retrying :]
        self.written += count
        self._left = 0 if is_stuck else self._left - count
        if excess := self._write(self._begun + b"".join(shown[:count])):
            # The stop ended inside a token. The state must not hold text that nobody is shown.
            self._feed = self._vocabulary.spelling_of(pieces[count - 1][:-excess])
            count -= bool(len(self._feed))
        return pieces[:count]

    def _barred(self) -> Flags:
        barred = self._vocabulary.lacks_leading_space & self._owes_space
        if self._bad_words and self._is_retrying:
            barred |= self._bad_words.barred(self._tail)
        return barred

    def _unboosted(self) -> float:
        """How many more tokens are chosen before the soft limit acts."""
        limit = self._sampling.softlength_max if self._sampling.softlength_mult else 0
        return max(limit + 1 - self.written, 0) if limit else math.inf

    def _count_until_stop(self, stops: Stops, pieces: Sequence[bytes]) -> int:
        data, count = self._begun + b"".join(pieces), len(pieces)
        found = stops.find(data)
        if not found and self._unboosted() >= count:
            return count
        starts = list(itertools.accumulate(map(len, pieces), initial=len(self._begun)))
        if found:
            count = bisect.bisect_left(starts, found[0])
        # The run boosted the tokens that suit `_begun`, which is wrong once that has changed.
        for index in range(int(min(self._unboosted(), count)), count):
            if stops.begun(data[: starts[index]]) != self._begun:
                return index
        return count

    def _write(self, data: bytes) -> int:
        """Returns the number of bytes after the stop, if there is one."""
        if self._stops and (found := self._stops.find(data)):
            end, start = found
            self.ending, self._left = data[start:end], 0
            self._text += data[:start]
            return len(data) - end
        self._begun = self._stops.begun(data) if self._stops and self._left else b""
        self._text += data[: len(data) - len(self._begun)]
        return 0
