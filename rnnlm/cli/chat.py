"""rnnlm chat"""

import contextlib
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rnnlm.cli import flags
from rnnlm.cli.model_options import WritingOptions
from rnnlm.cli.sample import write
from rnnlm.corpus import text
from rnnlm.errors import UserError
from rnnlm.generation.batch import Batch
from rnnlm.generation.settings import Sampling
from rnnlm.generation.stream import Stream

log = logging.getLogger(__name__)

_MOST_BLANK_LINES = 4


@dataclass(frozen=True)
class ChatOptions(WritingOptions):
    """Type a line, and the model writes the next. An empty line lets it go on; Ctrl-D ends."""


def main(arguments: Sequence[str]) -> int:
    options = ChatOptions(**flags.parse("chat", ChatOptions, arguments))
    if options.start_file == "-":
        raise UserError("the conversation is on standard input; give --start-file a file")
    model, settings = options.open_model(), options.settings()
    vocabulary, is_typed = model.vocabulary, sys.stdin.isatty()
    if not model.encoder.knows("\n"):
        raise UserError(f"{options.checkpoint} has never seen a newline; use sample instead")
    settings["stop"] = settings["stop"] or "\n"
    rules = model.rules(Sampling(**settings))
    prompt = options.prompt(model)
    context = model.start(model.encode(prompt and prompt.removesuffix("\n") + "\n", "the prompt"))

    lines = _typed() if is_typed else text.lines(options.read("-", vocabulary.settings), "-")
    turns = itertools.count()
    unsaid = ""  # the newline that a reply lacks if it was cut short
    for number, line in enumerate(lines):
        try:
            feed = model.encode(unsaid + (line and line + "\n"), f"line {number + 1}")
        except UserError as error:
            if not is_typed:
                raise
            log.error("%s; type the line again", str(error).rpartition(";")[0] or error)
            continue
        for _ in range(_MOST_BLANK_LINES):  # models of plays and logs write them between turns
            reply, said = Stream(vocabulary, context, rules, feed=feed, number=next(turns)), ""
            for said in Batch(model.engine).follow(reply):
                write(said)
            context, feed = reply.context, feed[:0]
            if said:
                break
        write("\n")
        unsaid = "" if reply.ending.endswith(b"\n") else "\n"
    return 0


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  # gives `input` editing and history
    log.info("Type a line, or nothing to let the model go on. Ctrl-D ends.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " * sys.stdout.isatty())
    log.info("")
