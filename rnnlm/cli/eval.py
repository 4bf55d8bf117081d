"""rnnlm eval"""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rnnlm.cli import flags
from rnnlm.cli.model_options import ModelOptions, ReadingOptions
from rnnlm.corpus import text
from rnnlm.corpus.dataset import SPLITS, open_dataset
from rnnlm.corpus.tokens import Tokens
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.generation.model import Model
from rnnlm.generation.scoring import Score, checked, score
from rnnlm.options import flag_name, one_of, option
from rnnlm.progress import Progress


@dataclass(frozen=True)
class EvalOptions(ReadingOptions, ModelOptions):
    """Measure how well a model predicts a text, or a split of a dataset."""

    text: tuple[str, ...] = option((), "files or folders to score; - is standard input")
    input_h5: str = option("data/tiny-shakespeare.h5", "the dataset, if there is no --text")
    input_json: str | None = option(None, "its vocabulary (beside the HDF5 file)")
    split: str = option("val", "the part of the dataset", one_of(*SPLITS))
    use_masks: bool = option(False, "weigh the loss by the dataset's masks")
    per_line: bool = option(False, "score each line of --text by itself")
    json: bool = option(False, "print one JSON object, or one for each line")


def main(arguments: Sequence[str]) -> int:
    given = flags.parse("eval", EvalOptions, arguments)
    options = EvalOptions(**given)
    if options.text and (clash := given.keys() & {"input_h5", "input_json", "split", "use_masks"}):
        raise UserError(f"{flag_name(min(clash))} is for a dataset; drop it, or drop --text")
    if options.per_line and not options.text:
        raise UserError("--per-line scores the lines of a file; name it with --text")
    model = options.open_model()
    vocabulary = model.vocabulary
    if options.text:
        name, blocks = ", ".join(options.text), options.read(options.text, vocabulary.settings)
        if options.per_line:
            _print_lines(model, text.lines(text.not_empty(blocks, name), name), options.json)
            return 0
        tokens = model.encoder.encode(blocks, name, options.skip_unknown)
    else:
        name = f"the {options.split} split of {options.input_h5}"
        tokens = _split_tokens(options, name, vocabulary)
    figures = _figures(checked(score(model.engine, vocabulary, tokens), name))
    line = (
        "loss {loss:.4f} nats, {bpc:.4f} bits/char, perplexity {perplexity:.4g}, "
        "accuracy {accuracy:.2%}, {tokens:,} tokens"
    )
    print(json.dumps(figures) if options.json else line.format(**figures))
    return 0


def _figures(result: Score) -> dict[str, float]:
    return {
        "loss": result.loss,
        "bpc": result.bits_per_character,
        "perplexity": result.perplexity,
        "accuracy": result.accuracy,
        "tokens": round(result.tokens),
    }


def _print_lines(model: Model, lines: Iterator[str], as_json: bool) -> None:
    scored, shown = itertools.tee(lines)
    if sys.stdout.isatty() and not as_json:
        print("    loss      bpc  tokens  line")
    for result, line in zip(model.score_lines(scored), shown, strict=True):
        if as_json:
            print(
                json.dumps(_figures(result) | {"text": line}, ensure_ascii=not line.isprintable())
            )
        else:
            print(
                f"{result.loss:8.4f} {result.bits_per_character:8.4f} {result.tokens:7.0f}  {line}"
            )


def _split_tokens(options: EvalOptions, name: str, vocabulary: Vocabulary) -> Iterator[Tokens]:
    """The split in the model's ids, which need not be the dataset's."""
    with contextlib.ExitStack() as stack:
        dataset = stack.enter_context(
            open_dataset(options.input_h5, options.input_json, options.use_masks)
        )
        split, known = dataset.splits[options.split], vocabulary.ids()
        progress = stack.enter_context(Progress("Scoring", len(split), "tokens"))
        table = np.array([known.get(token, -1) for token in dataset.vocabulary.tokens], np.int32)
        for ids, mask in split.blocks():
            is_known = table[ids] >= 0
            if not (options.skip_unknown or is_known.all()):
                token = dataset.vocabulary.tokens[ids[~is_known][0]]
                raise UserError(
                    f"{name} has {token.decode(errors='backslashreplace')!r}, which the model has "
                    "never seen; add --skip-unknown"
                )
            yield Tokens(table[ids], mask).part(is_known)
            progress.advance(len(ids))
