"""Messages between processes: one line of JSON each, limited in size and checked against a dataclass. Never pickles."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

T = TypeVar("T")

MAX_MESSAGE_BYTES = 4 * 1024 * 1024


class BadMessage(ValueError):
    """The bytes are not a message that this process knows."""


@dataclasses.dataclass(frozen=True)
class Message:
    """Subclasses are frozen dataclasses, known on the wire by their class name."""

    _kinds: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls) -> None:
        known = Message._kinds.setdefault(cls.__name__, cls)
        if known is not cls:
            raise TypeError(f"{cls.__name__} is already a message in {known.__module__}")


def encode(message: Message) -> bytes:
    """Raises BadMessage past the size limit."""
    body = {"kind": type(message).__name__, "body": message}
    line = json.dumps(body, default=vars, separators=(",", ":")).encode() + b"\n"
    if len(line) > MAX_MESSAGE_BYTES:
        raise BadMessage(f"{type(message).__name__} takes {len(line)} bytes, and the limit is {MAX_MESSAGE_BYTES}")
    return line


def decode(line: bytes) -> Message:
    """Raises BadMessage. Unknown fields are skipped, so that a newer sender may add some."""
    try:
        envelope = json.loads(line)
        kind: Any = Message._kinds[envelope["kind"]]
        message: Message = _converter(kind)(envelope["body"])
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise BadMessage(f"not a known message ({type(error).__name__})") from error
    return message


def decode_as(kind: type[T], line: bytes) -> T:
    message = decode(line)
    if not isinstance(message, kind):
        raise BadMessage(f"expected {kind.__name__}, got {type(message).__name__}")
    return message


def convert(kind: type[T], value: object) -> T:
    """From parsed JSON to a dataclass, which need not be a message. Raises BadMessage."""
    try:
        converted: T = _converter(cast(Any, kind))(value)
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        raise BadMessage(f"not a {kind.__name__} ({error})") from error
    return converted


def _checked(kind: type[T], value: object) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}")
    return value


@functools.cache
def _converter(hint: Any) -> Callable[[Any], Any]:
    """For str, int, float, bool, dataclasses, `X | None`, `tuple[X, ...]`, `dict[str, X]`, Literal and enums."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        (present,) = (_converter(argument) for argument in arguments if argument is not type(None))
        return lambda value: None if value is None else present(value)
    if origin is typing.Literal:
        return lambda value: arguments[arguments.index(value)]
    if origin is tuple:
        item = _converter(arguments[0])
        return lambda value: tuple(map(item, _checked(list, value)))
    if origin is dict:
        entry = _converter(arguments[1])
        return lambda value: {key: entry(each) for key, each in _checked(dict, value).items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints = typing.get_type_hints(hint)
        known = {field.name: _converter(hints[field.name]) for field in dataclasses.fields(hint)}
        return lambda value: hint(**{k: known[k](v) for k, v in _checked(dict, value).items() if k in known})
    if isinstance(hint, type) and issubclass(hint, enum.Enum):
        return hint
    if hint is float:
        return lambda value: float(value) if type(value) is int else _checked(float, value)
    return functools.partial(_checked, hint)
