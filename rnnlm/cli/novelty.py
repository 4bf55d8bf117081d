"""rnnlm novelty"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnlm.cli import flags
from rnnlm.cli.model_options import ReadingOptions
from rnnlm.corpus import sources, text
from rnnlm.corpus.tokens import code_points
from rnnlm.errors import UserError
from rnnlm.kernels.copying import Ints, copied_lengths
from rnnlm.limits import MAX_NOVELTY_SAMPLE
from rnnlm.options import POSITIVE, option

_SHOWN = 200


@dataclass(frozen=True)
class NoveltyOptions(ReadingOptions):
    """For each length, the share of a sample's substrings that are nowhere in a corpus."""

    sample: str | None = option(None, "the sample's file; - is standard input")
    corpus: tuple[str, ...] = option((), "the corpus's files or folders, in --encoding")
    sample_encoding: str = option("utf-8", "as --encoding, for the sample", text.ENCODING)
    max_length: int = option(100, "the longest length to report", POSITIVE)
    json: bool = option(False, "print one JSON object")


def main(arguments: Sequence[str]) -> int:
    options = NoveltyOptions(**flags.parse("novelty", NoveltyOptions, arguments, "sample corpus"))
    if not (options.sample and options.corpus):
        raise UserError("name a sample and a corpus: rnnlm novelty SAMPLE CORPUS")
    sources.find([options.sample, *options.corpus])  # refuses a wrong path before the work
    sample = _read_sample(options.sample, options.sample_encoding)
    corpus = options.read(options.corpus, text.TextSettings())
    corpus = text.not_empty(corpus, ", ".join(options.corpus))
    copied = copied_lengths(_codes(sample), map(_codes, corpus))

    end, longest = int(copied.argmax()) + 1, int(copied.max())
    lengths = np.arange(1, min(longest + 1, options.max_length, len(sample)) + 1)
    at_least = np.bincount(copied, minlength=longest + 2)[::-1].cumsum()[::-1]
    shares = 1 - at_least[lengths] / (len(sample) - lengths + 1)
    novel = dict(zip(lengths.tolist(), shares.tolist(), strict=True))
    passage = sample[end - longest : end]
    if options.json:
        print(json.dumps({"novel": novel, "longest_copy": passage}, ensure_ascii=False))
        return 0
    print("length    novel")
    for length, share in novel.items():
        print(f"{length:6} {share if share == 1 else min(share, 0.9999):8.2%}")
    shown = repr(passage[:_SHOWN]) + "..." * (longest > _SHOWN)
    print(f"The longest copy has {longest:,} characters: {shown}")
    return 0


def _read_sample(name: str, encoding: str) -> str:
    sample = ""
    blocks = text.read(sources.find([name]), text.TextSettings(), encoding, "--sample-encoding")
    for block in text.not_empty(blocks, name):
        sample += block
        if len(sample) > MAX_NOVELTY_SAMPLE:
            raise UserError(
                f"{name} is over the limit of {MAX_NOVELTY_SAMPLE:,} characters for a sample; "
                "the sample comes first, then the corpus"
            )
    return sample


def _codes(block: str) -> Ints:
    return code_points(block).astype(np.int32)
