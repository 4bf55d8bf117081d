"""rnnlm eval"""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rnnlm import checkpoint
from rnnlm.cli import flags
from rnnlm.cli.model_options import ModelOptions
from rnnlm.corpus import sources, text
from rnnlm.corpus.dataset import SPLITS, open_dataset
from rnnlm.corpus.tokenizer import encode_for_model
from rnnlm.corpus.tokens import Tokens
from rnnlm.corpus.vocabulary import Vocabulary
from rnnlm.errors import UserError
from rnnlm.generation.scoring import score
from rnnlm.options import flag_name, one_of, option
from rnnlm.progress import Progress


@dataclass(frozen=True)
class EvalOptions(ModelOptions):
    """Measure how well a model predicts a text, or a split of a dataset."""

    text: tuple[str, ...] = option((), "files or folders to score; - is standard input")
    input_h5: str = option("data/tiny-shakespeare.h5", "the dataset, if there is no --text")
    input_json: str | None = option(None, "its vocabulary (beside the HDF5 file)")
    split: str = option("val", "the part of the dataset", one_of(*SPLITS))
    use_masks: bool = option(False, "weigh the loss by the dataset's masks")
    json: bool = option(False, "print one JSON object")


def main(arguments: Sequence[str]) -> int:
    given = flags.parse("eval", EvalOptions, arguments)
    options = EvalOptions(**given)
    if options.text and (clash := given.keys() & {"input_h5", "input_json", "split", "use_masks"}):
        raise UserError(f"{flag_name(min(clash))} is for a dataset; drop it, or drop --text")
    model = checkpoint.load(options.checkpoint)
    vocabulary = model.vocabulary
    if options.text:
        name = ", ".join(options.text)
        blocks = text.read(sources.find(options.text), vocabulary.settings, options.encoding)
        tokens = encode_for_model(blocks, name, vocabulary, options.skip_unknown)
    else:
        name = f"the {options.split} split of {options.input_h5}"
        tokens = _split_tokens(options, name, vocabulary)
    result = score(options.open_engine(model), vocabulary, tokens)
    if not result.tokens:
        raise UserError(f"{name} has nothing to score: the minimum is 2 tokens")
    if not math.isfinite(result.loss):
        raise UserError(f"{options.checkpoint} is broken: its weights overflow")

    figures = {
        "loss": result.loss,
        "bpc": result.bits_per_character,
        "perplexity": result.perplexity,
        "accuracy": result.accuracy,
        "tokens": round(result.tokens),
    }
    line = (
        "loss {loss:.4f} nats, {bpc:.4f} bits/char, perplexity {perplexity:.4g}, "
        "accuracy {accuracy:.2%}, {tokens:,} tokens"
    )
    print(json.dumps(figures) if options.json else line.format(**figures))
    return 0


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
