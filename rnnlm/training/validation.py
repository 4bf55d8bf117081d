"""Scores the validation split, each rank a part."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import torch

from rnnlm.corpus.dataset import Dataset
from rnnlm.corpus.tokens import Tokens
from rnnlm.generation.engine import Engine
from rnnlm.generation.scoring import Score, score
from rnnlm.progress import Progress
from rnnlm.training.team import Team

FEWEST_TOKENS = 1000
# A part is warmed on the text before it. Parts are far longer, so what is still missing is small.
WARM_UP_TOKENS = 4096


def validate(
    engine: Engine, dataset: Dataset, size: int, team: Team, between_blocks: Callable[[], None]
) -> Score:
    """Of the first `size` tokens."""
    targets = team.share(max(size - 1, 0))

    def blocks() -> Iterator[Tokens]:
        place = max(targets.start - WARM_UP_TOKENS, 0)
        with Progress("Validating", targets.stop + 1 - place, "tokens") as progress:
            for ids, mask in dataset.splits["val"].blocks(targets.stop + 1, place):
                between_blocks()
                is_own = place + np.arange(len(ids)) > targets.start
                place += len(ids)
                yield Tokens(ids, is_own if mask is None else mask * is_own)
                progress.advance(len(ids))

    sums = dataclasses.astuple(score(engine, dataset.vocabulary, blocks()))
    return Score(*team.total(torch.tensor(sums, dtype=torch.float64)).tolist())


def score_some_training_text(engine: Engine, dataset: Dataset) -> Score:
    blocks = dataset.splits["train"].blocks(FEWEST_TOKENS)
    return score(engine, dataset.vocabulary, (Tokens(ids) for ids, _ in blocks))
