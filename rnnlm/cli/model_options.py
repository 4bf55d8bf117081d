"""The flags that the commands which run a trained model share."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rnnlm import checkpoint
from rnnlm.corpus import sources, text
from rnnlm.errors import UserError
from rnnlm.generation.settings import Sampling
from rnnlm.limits import MAX_BAD_CHARACTERS
from rnnlm.options import EngineOptions, Options, option, pick

if TYPE_CHECKING:
    from rnnlm.generation.model import Model


@dataclass(frozen=True)
class CheckpointOptions(Options):
    checkpoint: str = option("models/output_best", "the model: rnnlm's, pytorch-rnn's or a .t7")


@dataclass(frozen=True)
class ModelOptions(EngineOptions, CheckpointOptions):
    device: str = option("cpu", "such as cpu or cuda:0")
    skip_unknown: bool = option(False, "skip characters that the model has never seen")

    def open_model(self) -> "Model":
        loaded = checkpoint.load(self.checkpoint)
        from rnnlm.generation.model import Model  # late, so that mistakes are refused at once

        return Model.open(loaded, self.device, self.backend, self.threads, self.skip_unknown)


@dataclass(frozen=True)
class ReadingOptions(Options):
    encoding: str = option("utf-8", "for text files with no byte-order mark", text.ENCODING)

    def read(self, names: Sequence[str], settings: text.TextSettings) -> Iterator[str]:
        return text.read(sources.find(names), settings, self.encoding)


@dataclass(frozen=True)
class WritingOptions(Sampling, ReadingOptions, ModelOptions):
    start_text: str = option("", "the prompt")
    start_file: str | None = option(None, "read the prompt from this file; - is standard input")
    bad_words_file: str | None = option(None, "more bad words, one a line")
    bad_words_encoding: str = option("utf-8", "as --encoding, for that file", text.ENCODING)
    sample: bool = option(True, "0 is greedy")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_file and self.start_text:
            raise UserError("give --start-text or --start-file, not both")

    def prompt(self, model: "Model") -> str:
        if self.start_file:
            return "".join(self.read([self.start_file], model.vocabulary.settings))
        return model.clean(_as_typed(self.start_text), "--start-text")

    def settings(self) -> dict[str, Any]:
        """The fields of `Sampling`."""
        if named := [item for item in self.bad_words if "." in item and os.path.isfile(item)]:
            raise UserError(f"{named[0]} is a file; give it to --bad-words-file")
        items: Iterable[str] = map(_as_typed, self.bad_words)
        if self.bad_words_file:
            blocks = text.read(
                sources.find([self.bad_words_file]), text.TextSettings(), self.bad_words_encoding,
                "--bad-words-encoding",
            )  # fmt: skip
            lines = filter(None, map(str.strip, text.lines(blocks, self.bad_words_file)))
            items = itertools.chain(items, itertools.islice(lines, MAX_BAD_CHARACTERS + 1))
        words = [word for item in items for word in _listed(item)]
        return pick(Sampling, vars(self)) | {
            "temperature": self.temperature if self.sample else 0,
            "stop": tuple(map(_as_typed, self.stop)),
            "bad_words": words,
        }


def _as_typed(argument: str) -> str:
    """Under an ASCII locale, Python hands over each byte of a character by itself."""
    return text.to_bytes(argument).decode(errors="surrogateescape")


def _listed(item: str) -> list[str]:
    """Commas separate words, unless there is nothing else."""
    parts = re.split("[,，、،]", item)
    words = [part.strip() for part in parts if part.strip()]
    return words if len(parts) > 1 and words else [item]
