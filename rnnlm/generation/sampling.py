"""Writing new text."""

import math
from collections.abc import Iterator

import numpy as np

from rnnlm.corpus.vocabulary import Vocabulary, as_text
from rnnlm.generation.engine import Engine, zero_state
from rnnlm.kernels.plan import Ids

# Below this, 1 / temperature is past the range of float32; above the other, it rounds to 0.
_COLDEST, _HOTTEST = 1e-30, 1e30
# Multiply-adds between two writes to the output: a few hundredths of a second.
_WORK_A_CHUNK = 200_000_000


def sample(
    engine: Engine, vocabulary: Vocabulary, prompt: Ids, length: int, temperature: float,
    seed: int | None,
) -> Iterator[bytes]:  # fmt: skip
    """The text of `length` tokens after the prompt, in pieces that hold whole characters."""
    if not len(prompt):
        prompt = np.array([_opening_token(vocabulary)], np.int32)
    return vocabulary.spell(_sample_ids(engine, prompt, length, temperature, seed))


def _sample_ids(
    engine: Engine, prompt: Ids, length: int, temperature: float, seed: int | None
) -> Iterator[list[int]]:
    state, last = zero_state(engine.layers, 1), prompt[-1:]
    if len(prompt) > 1:
        state = engine.score(prompt[:-1, None], prompt[1:, None], state).state
    sharpness = math.inf if temperature < _COLDEST else 1 / min(temperature, _HOTTEST)
    random = np.random.default_rng(seed)
    work = sum(layer.parameter_count for layer in engine.layers[1:])
    chunk = min(max(_WORK_A_CHUNK // work, 1), 1024)
    for start in range(0, length, chunk):
        draws = random.random((min(chunk, length - start), 1), np.float32)
        chosen, state = engine.generate(last, state, sharpness, draws)
        last = chosen[-1]
        yield chosen[:, 0].tolist()


def _opening_token(vocabulary: Vocabulary) -> int:
    """With no prompt, text starts as if after a newline, or else after the first whole token."""
    if b"\n" in vocabulary.tokens:
        return vocabulary.tokens.index(b"\n")
    return next((index for index, token in enumerate(vocabulary.tokens) if as_text(token)), 0)
