"""From the JSON of a request to a job. /put and /get ignore unknown fields, as pytorch-rnn does."""

import json
import re
import reprlib
from typing import Any, TypeVar

from rnnlm.errors import UserError
from rnnlm.generation.model import Model
from rnnlm.generation.settings import Sampling
from rnnlm.generation.stream import Rules, Stream
from rnnlm.limits import MAX_KEY, MAX_REQUEST_TOKENS
from rnnlm.server.worker import Job

Value = TypeVar("Value", int, float, str, bool)

_WANTED = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}
# Where a field is not named after its flag.
_FIELDS = {"--length": "maxlength", "--stop": "ending_tokens"}


class Fields:
    """A null stands for the default."""

    def __init__(self, body: bytes) -> None:
        try:
            document = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise UserError(f"the body is not JSON in UTF-8: {error}") from error
        if not isinstance(document, dict):
            raise UserError("the body is not a JSON object")
        self._values = {name: value for name, value in document.items() if value is not None}
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Value) -> Value:
        self._read.add(name)
        return _converted(name, self._values.get(name, default), type(default))

    def strings(self, name: str, default: list[str]) -> tuple[str, ...]:
        self._read.add(name)
        values = self._values.get(name, default)
        if not isinstance(values, list):
            raise UserError(f"{name} must be a list of strings")
        return tuple(_converted(f"each of {name}", value, str) for value in values)

    def refuse_unread(self) -> None:
        if unread := self._values.keys() - self._read:
            known = ", ".join(sorted(self._read | {"seed"}))
            raise UserError(f"there is no field {reprlib.repr(min(unread))}; there are {known}")

    def key(self) -> str:
        value = self._values.get("key", "")
        key = _converted("key", str(value) if type(value) is int else value, str)  # a chat's id
        if len(key) > MAX_KEY:
            raise UserError(f"key is over the limit of {MAX_KEY:,} characters")
        return key


def put(fields: Fields, model: Model) -> Job:
    if "text" not in fields:
        raise UserError("text is missing")
    text = fields.get("text", "") + "\n" * fields.get("append_newline", True)
    feed = model.encode(text, "text", fields.get("skip_unknown", False))
    return Job(
        fields.key(),
        lambda context: Stream(model.vocabulary, context, None, feed=feed),
        fields.get("force_commit", False),
    )


def get(fields: Fields, model: Model) -> Job:
    rules = _rules(fields, model, ["\n"] * model.encoder.knows("\n"))
    return Job(fields.key(), lambda context: Stream(model.vocabulary, context, rules))


def generate(fields: Fields, model: Model) -> Job:
    """What `sample` would write after the prompt."""
    rules = _rules(fields, model, [])
    ids = model.encode(fields.get("prompt", ""), "prompt", fields.get("skip_unknown", False))
    fields.refuse_unread()
    return Job(None, lambda _: Stream(model.vocabulary, model.start(ids[:1]), rules, feed=ids[1:]))


def in_fields(error: UserError) -> str:
    """Its message, naming fields where it named flags."""
    message = str(error).replace("add --skip-unknown", 'send "skip_unknown": true')
    return re.sub(
        r"^--[a-z-]+", lambda flag: _FIELDS.get(flag[0], flag[0][2:].replace("-", "_")), message
    )


def _rules(fields: Fields, model: Model, endings: list[str]) -> Rules:
    length = fields.get("maxlength", 1024)
    if length > MAX_REQUEST_TOKENS:
        raise UserError(f"maxlength is over the limit of {MAX_REQUEST_TOKENS:,} tokens")
    sampling = Sampling(
        length=length or MAX_REQUEST_TOKENS,
        temperature=fields.get("temperature", 0.8),
        top_k=fields.get("top_k", Sampling.top_k),
        top_p=fields.get("top_p", Sampling.top_p),
        min_p=fields.get("min_p", Sampling.min_p),
        stop=fields.strings("ending_tokens", endings),
        bad_words=fields.strings("bad_words", []),
        softlength_max=min(max(fields.get("softlength_max", 400), 0), MAX_REQUEST_TOKENS),
        softlength_mult=fields.get("softlength_mult", Sampling.softlength_mult),
        seed=fields.get("seed", 0) if "seed" in fields else None,
    )
    return model.rules(sampling)


def _converted(name: str, value: Any, kind: type[Value]) -> Value:
    """pytorch-rnn also takes numbers in quotes, and 0 or 1 for a switch."""
    try:
        if kind is str:
            str.encode(value)  # JSON can spell half a character
        elif (kind is bool and value not in (0, 1)) or (kind is not bool and type(value) is bool):
            raise TypeError
        if kind is int and isinstance(value, float) and value % 1:
            raise ValueError
        return kind(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{name} must be {_WANTED[kind]}, not {reprlib.repr(value)}") from error
