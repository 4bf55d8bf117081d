"""The loss of a text: every token but the first, scored once, as one stream from a zero state.

One stream is slow, so a long text is cut into rows that run side by side from zero. Then each row
is run again from the state in which the row before it ended, until the states agree.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rnnlm.corpus.tokens import Ids, Tokens
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.generation.engine import Engine, Scores, State, flattened, most_rows, zero_state

_MIN_ROW = 3072
_MAX_ROWS = 192
_BLOCK = _MIN_ROW * _MAX_ROWS
_FIRST_CHECK = 64
# Root mean square. States this close give mean losses that are far closer than 0.001.
_AGREEMENT = 0.002


@dataclass
class Score:
    """Sums over tokens, each weighted by its mask if there is one."""

    nats: float = 0.0
    hits: float = 0.0
    tokens: float = 0.0
    characters: float = 0.0

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else 0.0

    @property
    def bits_per_character(self) -> float:
        return self.nats / max(self.characters, 1) / math.log(2)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def accuracy(self) -> float:
        return self.hits / self.tokens if self.tokens else 0.0


def score(engine: Engine, vocabulary: Vocabulary, text: Iterable[Tokens]) -> Score:
    total, state = Score(), zero_state(engine.layers, 1)
    characters = vocabulary.character_counts
    for ids, mask in _overlapping_blocks(text):
        losses, hits, state = _score_in_rows(engine, ids, state)
        weights = np.ones(len(losses)) if mask is None else mask[1:].astype(np.float64)
        with np.errstate(invalid="ignore"):
            total.nats += float((losses * weights).sum())
        total.hits += float((hits * weights).sum())
        total.characters += float((characters[ids[1:]] * weights).sum())
        total.tokens += float(weights.sum())
    return total


def checked(result: Score, name: str) -> Score:
    if not result.tokens:
        raise UserError(f"{name} has nothing to score: the minimum is 2 tokens")
    _check_finite(result.nats)
    return result


def score_apart(engine: Engine, vocabulary: Vocabulary, texts: Iterable[Ids]) -> Iterator[Score]:
    """Each text by itself, as if after a newline. All its tokens count."""
    characters = vocabulary.character_counts
    for block in _blocks_of_texts(texts):
        scores = [Score()] * len(block)
        for group in _similar_lengths([len(ids) for ids in block], most_rows(engine.layers)):
            lengths = np.array([len(block[index]) for index in group])
            is_used = np.arange(lengths.max()) < lengths[:, None]
            rows = np.full((len(group), lengths.max() + 1), vocabulary.opening_token, np.int32)
            rows[:, 1:][is_used] = np.concatenate([block[index] for index in group])
            start = zero_state(engine.layers, len(group))
            losses, hits, _ = engine.score(rows.T[:-1], rows.T[1:], start)
            parts = losses.T, hits.T, is_used, characters[rows[:, 1:]]
            sums = np.array([part.sum(1, np.float64, where=is_used) for part in parts])
            _check_finite(sums.sum())
            for index, values in zip(group, sums.T.tolist(), strict=True):
                scores[index] = Score(*values)
        yield from scores


def _check_finite(nats: float) -> None:
    if not math.isfinite(nats):
        raise UserError("the model is broken: its weights overflow; use another --checkpoint")


def _blocks_of_texts(texts: Iterable[Ids]) -> Iterator[list[Ids]]:
    block, size = [], 0
    for ids in texts:
        block.append(ids)
        size += len(ids) + _FIRST_CHECK
        if size >= _BLOCK:
            yield block
            block, size = [], 0
    yield block


def _similar_lengths(lengths: list[int], most: int) -> Iterator[list[int]]:
    """Groups of indices, so that little of a batch is padding."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if group and (len(group) == most or lengths[index] > 2 * lengths[group[0]] + 8):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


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
    rows = min((len(ids) - 1) // _MIN_ROW, most_rows(engine.layers))
    if rows < 2:
        return _score_stream(engine, ids, start)
    steps = (len(ids) - 1) // rows
    inputs, targets = (ids[at : at + rows * steps].reshape(rows, steps).T for at in (0, 1))

    # The runs are compared after 64 steps, 128, 256 and so on.
    marks = [0, *(_FIRST_CHECK << n for n in range((steps // _FIRST_CHECK).bit_length())), steps]
    parts = [slice(*span) for span in itertools.pairwise(marks) if span[0] < span[1]]
    losses, hits = np.empty((2, steps, rows), np.float32)
    state, first_states = _shifted(start, zero_state(engine.layers, rows)), []
    for part in parts:
        losses[part], hits[part], state = engine.score(inputs[part], targets[part], state)
        first_states.append(state)
    ends = first_states[-1]
    state = _shifted(start, ends)
    for part, first_state in zip(parts, first_states, strict=True):
        losses[part], hits[part], state = engine.score(inputs[part], targets[part], state)
        if _agree(state, first_state):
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


def _agree(one: State, other: State) -> bool:
    a, b = flattened(one), flattened(other)
    with np.errstate(all="ignore"):
        return not np.sqrt(np.mean(((a - b) / (1 + np.abs(b))) ** 2)) > _AGREEMENT


def _shifted(first_row: State, others: State) -> State:
    """Each row takes the state of the row before it."""
    return [
        [np.concatenate([first, part[:-1]]) for first, part in zip(firsts, parts, strict=True)]
        for firsts, parts in zip(first_row, others, strict=True)
    ]
