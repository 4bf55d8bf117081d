"""rnnlm sample"""

import logging
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnlm import checkpoint
from rnnlm.cli import flags
from rnnlm.cli.model_options import ModelOptions
from rnnlm.corpus import sources, text
from rnnlm.corpus.tokenizer import encode_for_model
from rnnlm.errors import UserError
from rnnlm.options import NOT_NEGATIVE, SEED, option

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleOptions(ModelOptions):
    """Print the prompt, then the model's text as it is made."""

    length: int = option(2000, "tokens to write after the prompt", NOT_NEGATIVE)
    start_text: str = option("", "the prompt")
    start_file: str | None = option(None, "read the prompt from this file; - is standard input")
    temperature: float = option(1.0, "lower is safer, higher is wilder; 0 is greedy", NOT_NEGATIVE)
    sample: bool = option(True, "0 is greedy")
    seed: int | None = option(None, "makes the text repeatable", SEED)
    verbose: bool = option(False, "report the model and the speed on standard error")


def main(arguments: Sequence[str]) -> int:
    options = SampleOptions(**flags.parse("sample", SampleOptions, arguments))
    if options.start_file and options.start_text:
        raise UserError("give --start-text or --start-file, not both")
    model = checkpoint.load(options.checkpoint)
    vocabulary = model.vocabulary
    if options.start_file:
        source, encoding = sources.find([options.start_file]), options.encoding
    else:
        source, encoding = [sources.Source.of_text("--start-text", options.start_text)], "utf-8"
    prompt = list(text.read(source, vocabulary.settings, encoding))
    blocks = encode_for_model(prompt, "the prompt", vocabulary, options.skip_unknown)
    ids = np.concatenate([np.zeros(0, np.int32), *(block.ids for block in blocks)])

    from rnnlm.generation.sampling import sample

    engine = options.open_engine(model)
    temperature = options.temperature if options.sample else 0
    started = time.perf_counter()
    pieces = sample(engine, vocabulary, ids, options.length, temperature, options.seed)
    # The prompt waits for the first piece, so that no notice of compiling lands between them.
    last = _write(text.to_bytes("".join(prompt)) + next(pieces, b""))
    for piece in pieces:
        last = _write(piece)
    if sys.stdout.isatty() and not last.endswith(b"\n"):
        _write(b"\n")
    if options.verbose:
        log.info(
            "%s, %s parameters; %d tokens in %.2f s",
            " ".join(layer.kind for layer in model.layers),
            f"{sum(layer.parameter_count for layer in model.layers):,}",
            options.length, time.perf_counter() - started,
        )  # fmt: skip
    return 0


def _write(content: bytes) -> bytes:
    sys.stdout.buffer.write(content)
    sys.stdout.buffer.flush()
    return content
