"""HTML in which every plain string is escaped."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Html(str):
    """Text that is markup already."""


def printable(text: str) -> str:
    return _TERMINAL_CODES.sub("", text).encode(errors="backslashreplace").decode()


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(printable(part)) for part in parts))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """`name` may end in classes, as in "div.row.failed"."""
    element, *classes = name.split(".")
    given = {"class": " ".join(classes), **attributes}
    written = "".join(f' {key}="{html.escape(printable(value))}"' for key, value in given.items() if value)
    return Html(f"<{element}{written}>{join(children)}</{element}>")
