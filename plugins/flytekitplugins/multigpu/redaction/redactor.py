"""Replaces secrets in text: whole, in part, and in the spellings that programs give them."""

from __future__ import annotations

import base64
import functools
import html
import json
import os
import re
import time
import urllib.parse
from collections.abc import Iterable, Iterator

from . import sources

MASK = "***"
# Anything shorter is in every error. Below `_SHORTEST_INSIDE_A_WORD`, only a whole word counts.
_SHORTEST = 4
_SHORTEST_INSIDE_A_WORD = 6
_SHORTEST_LINE = 8
# So many characters in a row give a secret away, wherever somebody has cut or wrapped it.
_FRAGMENT = 12
_LONGEST_IN_FRAGMENTS = 16 * 1024
_SWITCHES = {"true", "false", "none", "null", "enabled", "disabled"}
_STRUCTURED = re.compile(r"\n|://|^[{\[]|=.*;.*=")
_FIELD = re.compile(r"""([\w-]{1,64})["']?[ \t]*[:=][ \t]*(?="([^"]*)"|'([^']*)'|([^\s;,&]+))""")
_TOKEN = re.compile(r"[\w+/.~-]{16,}")
_seen: set[str] = set()


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._short: set[str] = set()
        self._by_start: dict[str, set[str]] = {}
        self._fragments: set[str] = set()
        self._reach = 0
        for secret in secrets:
            for part, in_fragments in _parts(secret):
                if len(part) >= _SHORTEST and part.lower() not in _SWITCHES and part.strip("*"):
                    self._add(part, in_fragments and len(secret) <= _LONGEST_IN_FRAGMENTS)

    def hide(self, text: str, start: int = 0, stop: int | None = None) -> str:
        """`text[start:stop]` with its secrets masked, also one that the slice cuts."""
        stop = len(text) if stop is None else min(stop, len(text))
        offset = max(0, start - self._reach)
        pieces, position = [], start
        for begin, end in _merged(self._spans(text[offset : stop + self._reach])):
            if offset + end > start and offset + begin < stop:
                pieces += [text[position : offset + begin], MASK]
                position = offset + end
        return "".join([*pieces, text[position:stop]])

    def _add(self, part: str, in_fragments: bool) -> None:
        for spelling in _spellings(part) if len(part) <= _LONGEST_IN_FRAGMENTS else [part]:
            self._reach = max(self._reach, len(spelling))
            if len(spelling) < _FRAGMENT:
                self._short.add(spelling)
            else:
                self._by_start.setdefault(spelling[:_FRAGMENT], set()).add(spelling)
            if in_fragments:
                self._fragments.update(spelling[at : at + _FRAGMENT] for at in range(len(spelling) - _FRAGMENT + 1))

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for spelling in self._short:
            if spelling in text:
                pattern = re.escape(spelling)
                if len(spelling) < _SHORTEST_INSIDE_A_WORD:
                    pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
                yield from (found.span() for found in re.finditer(pattern, text))
        for at in range(len(text) - _FRAGMENT + 1 if self._by_start else 0):
            fragment = text[at : at + _FRAGMENT]
            if fragment in self._fragments:
                yield at, at + _FRAGMENT
            if fragment in self._by_start:
                yield from ((at, at + len(whole)) for whole in self._by_start[fragment] if text.startswith(whole, at))


def current_redactor() -> Redactor:
    """For the secrets that this process has now, and those that it had before they were rotated."""
    return _look_for_secrets(frozenset(os.environ.copy().items()), int(time.monotonic()))


def remember(secrets: Iterable[str]) -> None:
    """For those that another process has found."""
    _seen.update(secrets)
    _look_for_secrets.cache_clear()


@functools.lru_cache(maxsize=1)
def _look_for_secrets(variables: frozenset[tuple[str, str]], second: int) -> Redactor:
    """Files are read once a second at most, since the lead may hear of thousands of failures at once."""
    _seen.update(sources.secret_values(dict(variables)))
    return _redactor_for(frozenset(_seen))


_redactor_for = functools.lru_cache(maxsize=1)(Redactor)


def _parts(secret: str) -> Iterator[tuple[str, bool]]:
    """What to look for, and whether in fragments too. A key file or a URL also holds words that errors need."""
    is_structured = bool(_STRUCTURED.search(secret))
    yield secret, not is_structured
    yield from ((token, True) for token in _TOKEN.findall(secret.replace("\\n", "\n")) if sources.looks_random(token))
    if not is_structured:
        yield urllib.parse.unquote(secret), True
        return
    yield from ((line, False) for line in map(str.strip, secret.splitlines()) if len(line) >= _SHORTEST_LINE)
    for password in sources.url_passwords(secret):
        yield from ((password, True), (urllib.parse.unquote(password), True))
    for name, *values in _FIELD.findall(secret):
        if sources.is_credential(name, value := "".join(values)):
            yield value, True


def _spellings(text: str) -> set[str]:
    data = text.encode(errors="surrogateescape")
    once = _escaped(text)
    found = {*once, *(twice for each in once for twice in _escaped(each)), repr(data)[2:-1]}
    found |= {urllib.parse.quote(data), urllib.parse.quote(data, safe=""), urllib.parse.quote_plus(data)}
    found.add(data.decode(errors="replace"))  # As a relayed line of output has it.
    if len(data) >= _SHORTEST_LINE:
        # Inside a longer text, as in a Basic header, base64 depends on the offset and on both neighbours.
        for shift in range(3):
            found.add(base64.b64encode(bytes(shift) + data).decode()[2 * shift : (shift + len(data)) * 4 // 3])
    return found


def _escaped(text: str) -> set[str]:
    in_json = json.dumps(text)[1:-1]
    return {
        text,
        repr(text)[1:-1],
        repr(text + '"')[1:-2],  # Beside the other quote, a single one is escaped.
        in_json,
        in_json.replace("/", "\\/"),
        json.dumps(text, ensure_ascii=False)[1:-1],
        html.escape(text),
        html.escape(text, quote=False),
    }


def _merged(spans: Iterable[tuple[int, int]]) -> list[list[int]]:
    merged: list[list[int]] = []
    for begin, end in sorted(spans):
        if merged and begin <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([begin, end])
    return merged
