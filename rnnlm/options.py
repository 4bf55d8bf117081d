"""Each flag is declared once, as a field of a dataclass. The command line is built from that."""

import dataclasses
import functools
import math
import os
import reprlib
import shlex
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from rnnlm.errors import UserError

Value = TypeVar("Value")

_WIDER: dict[type, list[type]] = {bool: [int], float: [float, int]}


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str


POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE = Rule(lambda value: 0 <= value < math.inf, "0 or more")
FRACTION = Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")
SHARE = Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")
SEED = Rule(lambda value: 0 <= value < 2**63, "from 0 to 2**63 - 1")
THREADS = Rule(lambda value: 1 <= value <= 1024, "from 1 to 1024")


def one_of(*choices: object) -> Rule:
    return Rule(choices.__contains__, f"one of {', '.join(map(str, choices))}")


class Flag(NamedTuple):
    help: str
    rule: Rule | None
    aliases: Sequence[str]
    parse: Callable[[str], Any] | None
    repeats: bool  # each use adds one item to a tuple


def option(
    default: Value, help: str, rule: Rule | None = None, *,
    aliases: Sequence[str] = (), parse: Callable[[str], Any] | None = None, repeats: bool = False,
) -> Value:  # fmt: skip
    """A field that is also a flag. The rule applies to each item of a tuple, and never to None."""
    flag = Flag(help, rule, aliases, parse, repeats)
    return dataclasses.field(default=default, metadata={"flag": flag})


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> str:
    """As one would type them."""
    words = []
    for name, value in values.items():
        items = value if isinstance(value, list | tuple) else [0 if value is False else value]
        words += [flag_name(name), *(str(item) for item in items if item is not True)]
    return shlex.join(words)


def _plain(value: Any) -> Any:
    """Python callers bring paths and NumPy's numbers, which JSON cannot store."""
    if hasattr(value, "__fspath__"):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value


def pick(options: type["Options"], values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are fields of `options`."""
    return {name: values[name] for name in options.__dataclass_fields__ if name in values}


@dataclasses.dataclass(frozen=True)
class Options:
    """Checks its fields against their types and rules when it is made."""

    def __post_init__(self) -> None:
        for name, kind, is_tuple, rule in self._checks():
            value = getattr(self, name)
            if is_tuple:
                is_one = isinstance(value, str) or not isinstance(value, Iterable)
                value = (value,) if is_one else value
            value = tuple(map(_plain, value)) if is_tuple else _plain(value)
            object.__setattr__(self, name, value)
            for item in value if is_tuple else [value]:
                if not isinstance(item, kind):
                    raise TypeError(f"{name} cannot be {reprlib.repr(item)}")
                if rule and item is not None and not rule.holds(item):
                    shown = reprlib.repr(item) if isinstance(item, str) else item
                    raise UserError(f"{flag_name(name)} must be {rule.wanted}, not {shown}")

    @classmethod
    @functools.cache
    def _checks(cls) -> list[tuple[str, tuple[type, ...], bool, Rule | None]]:
        checks = []
        for field in dataclasses.fields(cls):
            kinds: list[Any] = [*(typing.get_args(field.type) or [field.type])]
            allowed = tuple(a for k in kinds if k is not ... for a in _WIDER.get(k, [k]))
            is_tuple = typing.get_origin(field.type) is tuple
            checks.append((field.name, allowed, is_tuple, field.metadata["flag"].rule))
        return checks


@dataclasses.dataclass(frozen=True)
class EngineOptions(Options):
    backend: str = option(
        "auto", "the fastest proven path, plain PyTorch, or the GPU kernels",
        one_of("auto", "reference", "triton"),
    )  # fmt: skip
    threads: int | None = option(None, "CPU threads (one a core)", THREADS)
