"""The loss of a text: every token but the first, scored once, as one stream from a zero state.

One stream is slow, so a long text is cut into rows that run side by side from zero. Then each row
is run again from the state in which the row before it ended, until the two runs agree.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rnnlm.corpus.tokenizer import Tokens
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.generation.engine import Engine, Scores, State, zero_state
from rnnlm.kernels.plan import Ids

_MIN_ROW = 2048
_MAX_ROWS = 192
_BLOCK = _MIN_ROW * _MAX_ROWS
_RERUN_STEPS = 32
# In nats a token. What is left of the wrong start costs less than this, and fades from there.
_AGREEMENT = 2e-4


@dataclass
class Score:
    """Sums over tokens, each weighted by its mask if there is one."""

    nats: float = 0.0
    hits: float = 0.0
    tokens: float = 0.0
    characters: float = 0.0

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_character(self) -> float:
        return self.nats / max(self.characters, 1) / math.log(2)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def accuracy(self) -> float:
        return self.hits / self.tokens


def score(engine: Engine, vocabulary: Vocabulary, text: Iterable[Tokens]) -> Score:
    total, state = Score(), zero_state(engine.layers, 1)
    characters = vocabulary.character_counts()
    for ids, mask in _overlapping_blocks(text):
        losses, hits, state = _score_in_rows(engine, ids, state)
        weights = np.ones(len(losses)) if mask is None else mask[1:].astype(np.float64)
        with np.errstate(invalid="ignore"):
            total.nats += float((losses * weights).sum())
        total.hits += float((hits * weights).sum())
        total.characters += float((characters[ids[1:]] * weights).sum())
        total.tokens += float(weights.sum())
    return total


def _overlapping_blocks(text: Iterable[Tokens]) -> Iterator[Tokens]:
    """Blocks of one size, however the text arrives. Each begins with the last one's last token."""
    waiting = None
    for piece in text:
        waiting = piece if waiting is None else waiting.joined(piece)
        while len(waiting.ids) > _BLOCK:
            yield waiting.part(slice(_BLOCK + 1))
            waiting = waiting.part(slice(_BLOCK, None))
    if waiting is not None and len(waiting.ids) > 1:
        yield waiting


def _score_stream(engine: Engine, ids: Ids, state: State) -> Scores:
    losses, hits, state = engine.score(ids[:-1, None], ids[1:, None], state)
    return Scores(losses[:, 0], hits[:, 0], state)


def _score_in_rows(engine: Engine, ids: Ids, start: State) -> Scores:
    rows = (len(ids) - 1) // _MIN_ROW
    if rows < 2:
        return _score_stream(engine, ids, start)
    steps = (len(ids) - 1) // rows
    inputs, targets = (ids[at : at + rows * steps].reshape(rows, steps).T for at in (0, 1))

    losses, hits, ends = engine.score(
        inputs, targets, _shifted(start, zero_state(engine.layers, rows))
    )
    state = _shifted(start, ends)
    for first in range(0, steps, _RERUN_STEPS):
        part = slice(first, first + _RERUN_STEPS)
        again, hits[part], state = engine.score(inputs[part], targets[part], state)
        with np.errstate(invalid="ignore"):
            change = np.abs(again - losses[part]).mean()
        losses[part] = again
        if change < _AGREEMENT or not np.isfinite(change):
            break
    else:
        return _score_stream(engine, ids, start)  # this model never forgets how it started

    last_row = [[part[-1:] for part in parts] for parts in ends]
    rest = _score_stream(engine, ids[rows * steps :], last_row)
    return Scores(
        np.concatenate([losses.T.ravel(), rest.losses]),
        np.concatenate([hits.T.ravel(), rest.hits]),
        rest.state,
    )


def _shifted(first_row: State, others: State) -> State:
    """Each row takes the state of the row before it."""
    return [
        [np.concatenate([first, part[:-1]]) for first, part in zip(firsts, parts, strict=True)]
        for firsts, parts in zip(first_row, others, strict=True)
    ]
