"""A trained model that takes and gives text."""

import functools
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from rnnlm.checkpoint import Checkpoint
from rnnlm.corpus import text as texts
from rnnlm.corpus.known import KnownText
from rnnlm.corpus.tokenizer import Encoder
from rnnlm.corpus.tokens import Ids
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.generation import scoring
from rnnlm.generation.batch import Batch
from rnnlm.generation.engine import Engine, flattened, open_engine, zero_state
from rnnlm.generation.phrases import BadWords, Stops
from rnnlm.generation.scoring import Score
from rnnlm.generation.settings import Sampling, Settings
from rnnlm.generation.stream import TAIL_BYTES, Context, Rules, Stream

if TYPE_CHECKING:
    from rnnlm.nn.model import LanguageModel

_MOST_COPIES_IN_A_ROW = 2000
_REMEMBERED_LISTS = 16


class Model:
    """Made by `rnnlm.load` and `rnnlm.train`. Threads may share one.

    With `skip_unknown`, characters that the model has never seen are skipped and not refused.
    """

    def __init__(self, checkpoint: Checkpoint, engine: Engine, skip_unknown: bool = False) -> None:
        self.checkpoint, self.vocabulary = checkpoint, checkpoint.vocabulary
        self.engine, self.skip_unknown = engine, skip_unknown
        self.encoder = Encoder(self.vocabulary)
        # Not methods: a cycle through the caches would keep the engine's memory after the model.
        remembered = functools.lru_cache(_REMEMBERED_LISTS)
        self._stops = remembered(
            functools.partial(_stops, self.vocabulary, self.encoder, skip_unknown)
        )
        self._bad_words = remembered(functools.partial(_bad_words, self.vocabulary))

    @classmethod
    def open(
        cls, checkpoint: Checkpoint, device: str, backend: str, threads: int | None,
        skip_unknown: bool,
    ) -> "Model":  # fmt: skip
        return cls(
            checkpoint, open_engine(checkpoint.layers, device, backend, threads), skip_unknown
        )

    def generate(self, prompt: str = "", **settings: Unpack[Settings]) -> str:
        """The text that follows the prompt."""
        return "".join(self.stream(prompt, **settings))

    def stream(self, prompt: str = "", **settings: Unpack[Settings]) -> Iterator[str]:
        """The same text, in pieces as it is made."""
        return Batch(self.engine).follow(next(self._streams(prompt, _sampling(settings))))

    def generate_many(
        self, count: int, prompt: str = "", *, novel: str | os.PathLike[str] | None = None,
        encoding: str = "utf-8", **settings: Unpack[Settings],
    ) -> Iterator[str]:  # fmt: skip
        """`count` texts that follow the prompt, made side by side.

        `novel` names a file or folder in that `encoding`. Copies and repeats are replaced.
        """
        sampling = _sampling(settings)
        if not 0 <= operator.index(count) <= sys.maxsize:
            raise UserError(f"cannot write {count} samples")
        if not (sampling.length or sampling.stop):
            raise UserError("with --length 0 the first sample never ends; add --stop")
        streams = self._streams(prompt, sampling)

        def draw(many: int) -> Iterator[str]:
            return (s.take() for s in Batch(self.engine).finish(itertools.islice(streams, many)))

        if novel is None:
            return draw(count)
        known = KnownText(
            os.fspath(novel), self.vocabulary.settings, encoding, by_line="\n" in sampling.stop
        )
        return _novel(count, self.clean(prompt, "the prompt"), draw, known)

    def score(self, text: str) -> Score:
        """How well the model predicts every token of the text but the first."""
        blocks = self.encoder.encode([self.clean(text, "the text")], "the text", self.skip_unknown)
        return scoring.checked(scoring.score(self.engine, self.vocabulary, blocks), "the text")

    def score_lines(self, lines: Iterable[str]) -> Iterator[Score]:
        """Each line by itself, from one newline to the next. It may lack its own."""
        if isinstance(lines, str):
            raise TypeError("score_lines takes lines; use text.splitlines()")
        end = "\n" if self.encoder.knows("\n") else ""

        def ids_of(line: str, name: str) -> Ids:
            return self.encode(self.clean(line, name).removesuffix("\n") + end, name)

        encoded = (ids_of(line, f"line {number}") for number, line in enumerate(lines, 1))
        return scoring.score_apart(self.engine, self.vocabulary, encoded)

    def module(self) -> "LanguageModel":
        """A copy as a `torch.nn.Module`, on the CPU and in evaluation mode."""
        from rnnlm.nn.model import LanguageModel

        return LanguageModel(self.checkpoint.layers).eval()

    def clean(self, text: str, name: str) -> str:
        """With the line ends and accents that the corpus was given."""
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a str, not {type(text).__name__}")
        return texts.of_string(text, name, self.vocabulary.settings)

    def encode(self, text: str, name: str = "the text", skip_unknown: bool = False) -> Ids:
        """The ids of a text's tokens."""
        skips = skip_unknown or self.skip_unknown
        blocks = self.encoder.encode([self.clean(text, name)], name, skips)
        return np.concatenate([np.zeros(0, np.int32), *(block.ids for block in blocks)])

    def start(self, ids: Ids | None = None) -> Context:
        """After these tokens from a zero state or, with none, as if after a newline."""
        state = zero_state(self.engine.layers, 1)
        if ids is None or not len(ids):
            ids = np.array([self.vocabulary.opening_token], np.int32)
        if len(ids) > 1:
            state = self.engine.score(ids[:-1, None], ids[1:, None], state).state
        tail = b"".join(self.vocabulary.tokens[index] for index in ids[-TAIL_BYTES:])
        return Context(flattened(state)[0], int(ids[-1]), tail[-TAIL_BYTES:])

    def rules(self, sampling: Sampling) -> Rules:
        # Bytes that make no character decode as U+FFFD, so barring that keeps the text valid.
        words = sampling.bad_words + ("\ufffd",) * self.vocabulary.can_misspell
        stops = self._stops(sampling.stop) if sampling.stop else None
        return Rules(sampling, stops, self._bad_words(words) if words else None)

    def _streams(self, prompt: str, sampling: Sampling) -> Iterator[Stream]:
        if sampling.softlength_max and not sampling.stop:
            raise UserError("--softlength-max makes a stop likelier; name one with --stop")
        rules, ids = self.rules(sampling), self.encode(prompt, "the prompt")
        shared = max(len(ids) - bool(self.vocabulary.tokenizer), 1)  # a stream may redo the last
        context = self.start(ids[:shared])
        return (
            Stream(self.vocabulary, context, rules, feed=ids[shared:], number=number)
            for number in itertools.count()
        )


def _stops(
    vocabulary: Vocabulary, encoder: Encoder, skip_unknown: bool, stops: tuple[str, ...]
) -> Stops:
    cleaned = [texts.of_string(stop, "--stop", vocabulary.settings) or stop for stop in stops]
    for stop in cleaned:  # the model could never write an unknown character
        list(encoder.encode([stop], "--stop", skip_unknown))
    return Stops(list(map(texts.to_bytes, cleaned)), vocabulary.tokens)


def _bad_words(vocabulary: Vocabulary, words: tuple[str, ...]) -> BadWords:
    cleaned = [texts.of_string(word, "--bad-words", vocabulary.settings) or word for word in words]
    if not all(map(_is_unicode, cleaned)):
        raise UserError("--bad-words holds bytes that are not UTF-8")
    return BadWords(cleaned, vocabulary.tokens)


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


def _sampling(settings: Settings) -> Sampling:
    values: dict[str, Any] = dict(settings)
    if unknown := values.keys() - Settings.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not one of {', '.join(Settings.__annotations__)}")
    return Sampling(**values)


def _novel(
    count: int, prompt: str, draw: Callable[[int], Iterator[str]], known: KnownText
) -> Iterator[str]:
    copies = 0
    while count:
        for sample in draw(max(count, copies)):
            copies = 0 if known.add(prompt + sample) else copies + 1
            if copies >= _MOST_COPIES_IN_A_ROW:
                raise UserError(
                    f"{copies:,} samples in a row stand in {known.name} or were repeats; raise "
                    "--temperature, or use an earlier checkpoint"
                )
            if not copies:
                yield sample
                if not (count := count - 1):
                    return
