"""Builds a command's parser from its `Options` dataclass."""

import argparse
import dataclasses
import difflib
import itertools
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from rnnlm.errors import UserError
from rnnlm.options import Options, flag_name

# Flags that people bring from other tools or commands, and what to do instead.
_REFUSED = {
    "--batchnorm": "rnnlm trains without batch normalisation, so drop it",
    "--reset-iterations": "--resume continues a run, and --load-model starts from its weights",
    "--speed-benchmark": "the speed is always shown, so drop it",
    "--memory-benchmark": "drop it",
    "--lr": "use --learning-rate",
    "--input": "a text file goes to preprocess first, and its dataset to --input-h5",
    "--tokens": "it belongs to preprocess",
    "--gpu-backend": "use --device",
    "--max-tokens": "rnnlm merges no tokens, but --input-json takes a vocabulary that has some",
    "--min-merge-count": "rnnlm merges no tokens, so drop it",
}


# Put before each value, since argparse swallows one that is "--". No argument can hold it.
_GUARD = "\0"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = message.replace("unrecognized arguments:", "a flag must come before")
        raise UserError(f"{message.removeprefix('argument ')}; see --help")


def parse(
    command: str, options: type[Options], arguments: Sequence[str], positional: str = ""
) -> dict[str, Any]:
    """The flags that were given, by field name. Leading bare words fill `positional` fields."""
    bare = list(itertools.takewhile(lambda word: word == "-" or word[:1] != "-", arguments))
    if positional and bare:
        *singles, last = positional.split()
        named = [f"{flag_name(name)}={word}" for name, word in zip(singles, bare, strict=False)]
        rest = [flag_name(last)] * (len(bare) > len(named))
        arguments = [*named, *rest, *arguments[len(named) :]]
    parser = _Parser(
        prog=f"rnnlm {command}",
        usage=" ".join(["%(prog)s", *positional.upper().split(), "[flags]"]),
        description=options.__doc__,
        epilog="Every flag also works with one dash and with underscores, as in -seq_length.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    takes_one = {"--help": False, "--h": False}
    for field in dataclasses.fields(options):
        flag, settings = field.metadata["flag"], _argument_settings(field)
        names = [flag_name(name) for name in (field.name, *flag.aliases)]
        parser.add_argument(*names, help=describe(field).replace("%", "%%"), **settings)
        takes_one |= dict.fromkeys(names, "nargs" not in settings)
        if field.name == "device":
            parser.add_argument(
                "--gpu",
                dest="device",
                type=_gpu,
                metavar="N",
                help="--device cuda:N; -1 is the CPU",
            )
            takes_one["--gpu"] = True
    return vars(parser.parse_args(_standardised(arguments, takes_one)))


def describe(field: dataclasses.Field[Any]) -> str:
    flag = field.metadata["flag"]
    choices = f": {flag.rule.wanted}" if flag.rule and flag.rule.wanted.startswith("one of") else ""
    has_default = not isinstance(field.default, bool) and field.default not in (None, (), "")
    return f"{flag.help}{choices}" + (f" (default {field.default})" if has_default else "")


def _standardised(arguments: Sequence[str], takes_one: Mapping[str, bool]) -> list[str]:
    """Spell every flag as --with-dashes, and bind values so that none is taken for a flag."""
    result, remaining = [], iter(arguments)
    for argument in remaining:
        match = re.fullmatch(r"--?([A-Za-z][\w-]*)(=.*)?", argument, re.DOTALL)
        if not match:
            result.append(argument)
            continue
        name, value = flag_name(match[1]), match[2]
        if name not in takes_one:
            longer = [known for known in takes_one if known.startswith(name)]
            close = longer or difflib.get_close_matches(name, takes_one, n=1)
            advice = _REFUSED.get(name) or (f"did you mean {close[0]}?" if close else "see --help")
            raise UserError(f"{argument.partition('=')[0]} is not a flag of this command; {advice}")
        if value is None and takes_one[name] and (following := next(remaining, None)) is not None:
            value = f"={following}"
        if value and takes_one[name]:
            value = f"={_GUARD}{value[1:]}"
        result.append("-h" if name == "--h" else name + (value or ""))
    return result


def _argument_settings(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind: Any = (typing.get_args(field.type) or [field.type])[0]
    if parse := field.metadata["flag"].parse:
        action = "append" if field.metadata["flag"].repeats else "store"
        return {"type": _explained(parse, "understood"), "metavar": "X", "action": action}
    if kind is bool:
        return {"type": _switch, "nargs": "?", "const": True, "metavar": "0|1"}
    wanted, metavar = {int: ("a whole number", "N"), float: ("a number", "X"), str: ("", "TEXT")}[
        kind
    ]
    settings = {"type": _explained(kind, wanted), "metavar": metavar}
    if typing.get_origin(field.type) is tuple:
        settings |= {"nargs": "+", "action": "extend"}
    return settings


def _explained(convert: Callable[[str], Any], wanted: str) -> Callable[[str], Any]:
    def converter(text: str) -> Any:
        text = text.removeprefix(_GUARD)
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from error

    return converter


def _switch(text: str) -> bool:
    """torch-rnn's switches take a value."""
    if text not in ("0", "1"):
        raise argparse.ArgumentTypeError(f"takes 0, 1 or nothing, not {text!r}")
    return text == "1"


def _gpu(text: str) -> str:
    number = _explained(int, "a whole number")(text)
    return "cpu" if number < 0 else f"cuda:{number}"
