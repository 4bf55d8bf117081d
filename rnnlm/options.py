"""Each flag is declared once, as a field of a dataclass. The command line is built from that."""

import dataclasses
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rnnlm.errors import UserError

Value = TypeVar("Value")


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str


POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE = Rule(lambda value: 0 <= value < math.inf, "0 or more")
FRACTION = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
SEED = Rule(lambda value: 0 <= value < 2**63, "from 0 to 2**63 - 1")
THREADS = Rule(lambda value: 1 <= value <= 1024, "from 1 to 1024")


def one_of(*choices: object) -> Rule:
    return Rule(choices.__contains__, f"one of {', '.join(map(str, choices))}")


class Flag(NamedTuple):
    help: str
    rule: Rule | None
    aliases: Sequence[str]
    parse: Callable[[str], Any] | None


def option(
    default: Value, help: str, rule: Rule | None = None, *,
    aliases: Sequence[str] = (), parse: Callable[[str], Any] | None = None,
) -> Value:  # fmt: skip
    """A field that is also a flag. The rule applies to each item of a tuple, and never to None."""
    return dataclasses.field(default=default, metadata={"flag": Flag(help, rule, aliases, parse)})


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> str:
    """As one would type them."""
    words = []
    for name, value in values.items():
        items = value if isinstance(value, list | tuple) else [0 if value is False else value]
        words += [flag_name(name), *(str(item) for item in items if item is not True)]
    return shlex.join(words)


@dataclasses.dataclass(frozen=True)
class Options:
    """Checks its fields against their rules when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            rule, value = field.metadata["flag"].rule, getattr(self, field.name)
            if isinstance(value, list):
                value = tuple(value)
                object.__setattr__(self, field.name, value)
            for item in value if isinstance(value, tuple) else [value]:
                if rule and item is not None and not rule.holds(item):
                    raise UserError(f"{flag_name(field.name)} must be {rule.wanted}, not {item}")
