"""rnnlm sample"""

import itertools
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rnnlm.cli import flags
from rnnlm.cli.model_options import WritingOptions
from rnnlm.corpus.text import to_bytes
from rnnlm.generation.settings import unescape
from rnnlm.options import POSITIVE, option

if TYPE_CHECKING:
    from rnnlm.generation.model import Model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleOptions(WritingOptions):
    """Print the prompt, then the model's text as it is made."""

    num_samples: int = option(1, "texts to write, each after the prompt", POSITIVE)
    novel: str | None = option(None, "replace samples that stand in this file or folder")
    separator: str | None = option(
        None, r"after each of several samples (\n if that is a stop, else \n---\n)", parse=unescape
    )
    verbose: bool = option(False, "report the model and the speed on standard error")


def main(arguments: Sequence[str]) -> int:
    options = SampleOptions(**flags.parse("sample", SampleOptions, arguments))
    model = options.open_model()
    started, characters, last = time.perf_counter(), 0, ""
    for piece in _pieces(options, model):
        write(piece)
        characters, last = characters + len(piece), piece or last
    if sys.stdout.isatty() and not last.endswith("\n"):
        write("\n")
    if options.verbose:
        layers = model.checkpoint.layers
        log.info(
            "%s, %s parameters; %d characters in %.2f s",
            " ".join(layer.kind for layer in layers),
            f"{sum(layer.parameter_count for layer in layers):,}",
            characters, time.perf_counter() - started,
        )  # fmt: skip
    return 0


def _pieces(options: SampleOptions, model: "Model") -> Iterator[str]:
    prompt, settings = options.prompt(model), options.settings()
    end = options.separator
    if end is None:
        end = "\n" if "\n" in options.stop else "\n---\n" * (options.num_samples > 1)
    if options.num_samples > 1 or options.novel:
        samples = model.generate_many(
            options.num_samples, prompt, novel=options.novel, encoding=options.encoding, **settings
        )
        return (prompt + sample + end for sample in samples)
    pieces = model.stream(prompt, **settings)
    # The prompt waits for the first piece, so that no notice of compiling lands between them.
    return itertools.chain([prompt + next(pieces, "")], pieces, [end])


def write(text: str) -> None:
    sys.stdout.buffer.write(to_bytes(text))
    sys.stdout.buffer.flush()
