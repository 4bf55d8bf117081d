"""rnnlm preprocess"""

import logging
from collections.abc import Sequence

from rnnlm.cli import flags
from rnnlm.corpus.preprocess import PreprocessOptions, preprocess


def main(arguments: Sequence[str]) -> int:
    given = flags.parse("preprocess", PreprocessOptions, arguments)
    if given.get("encoding") == "bytes":  # torch-rnn's way to say it
        given |= {"encoding": "utf-8", "tokens": "bytes"}
    options = PreprocessOptions(**given)
    if options.quiet:
        logging.getLogger("rnnlm").setLevel(logging.ERROR)
    summary = preprocess(options)
    if not options.quiet:
        splits = ", ".join(f"{size:,} {name}" for name, size in summary.sizes.items())
        print(
            f"{sum(summary.sizes.values()):,} tokens of {len(summary.vocabulary):,} kinds: {splits}"
        )
        if summary.masked == 0:
            print("--mask-regex masked nothing")
        elif summary.masked:
            print(f"{summary.masked:,} are masked; train with --use-masks")
        print(f"Wrote {summary.h5_path} and {summary.json_path}")
    return 0
