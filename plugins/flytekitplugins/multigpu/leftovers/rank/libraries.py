"""In a rank: the hooks for what Python's audit events do not show."""

from __future__ import annotations

import functools
import os
import pathlib
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

import wrapt

from ..core.notes import Act
from ..core.places import Places

_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
_QUERY = re.compile(r"\s*(select|with)\b(?!.*\bsqlite_)(?=.*\bfrom\b)", re.IGNORECASE | re.DOTALL)
_INSERT = re.compile(r"\s*(insert|replace|update)\b", re.IGNORECASE)


def hook_tests(tested: Callable[[Any], None]) -> None:
    """`exists`, `isfile` and `getsize` all end in one of these."""

    def hooked(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def test(path: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(path, *args, **kwargs)
            tested(path)
            return result

        test.__module__ = "os"  # Where pickle will look for it.
        for functions in _CAPABILITIES:
            if original in functions:
                functions.add(test)
        return test

    for name in ("stat", "lstat", "access"):
        setattr(os, name, hooked(getattr(os, name)))
    if accessor := getattr(pathlib, "_NormalAccessor", None):  # Python 3.10 holds on to the original.
        accessor.stat = staticmethod(os.stat)


def hook_file_store(note: Callable[[Act, str], None], round: int, kinds: Mapping[str, Any]) -> None:
    """A FileStore of an earlier round holds dead ranks' addresses. One that may not be moved gets another name."""

    def hook(distributed: ModuleType) -> None:
        store = getattr(distributed, "FileStore", None)
        if store is None:
            return
        original = store.__init__

        def __init__(self: Any, file_name: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(file_name, str):
                whole = os.path.realpath(file_name)
                if round and not is_own(whole):
                    file_name, whole = f"{file_name}.round-{round}", f"{whole}.round-{round}"
                note("meets", whole)
            original(self, file_name, *args, **kwargs)

        store.__init__ = __init__

    def is_own(path: str) -> bool:
        return Places(kinds).place_of(path)[1] == "own"

    wrapt.register_post_import_hook(hook, "torch.distributed")


def hook_sqlite(touch: Callable[[Act, Any], None]) -> None:
    """SQLite reads a database in order to add to it, so only its statements show whether the code resumes."""

    def hook(sqlite: Any) -> None:
        original = sqlite.connect

        @functools.wraps(original)
        def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
            connection = original(database, *args, **kwargs)
            if file := database_file(database):
                touch("tests", file)
                connection.set_trace_callback(_tracer(os.path.abspath(file), touch))
            return connection

        sqlite.connect = sqlite.dbapi2.connect = connect

    wrapt.register_post_import_hook(hook, "sqlite3")


def _tracer(file: str, touch: Callable[[Act, Any], None]) -> Callable[[str], None]:
    has_added = False

    def trace(statement: str) -> None:
        nonlocal has_added
        if has_added:
            return
        if _QUERY.match(statement):
            touch("reads", file)
        elif _INSERT.match(statement):
            has_added = True
            touch("adds", file)

    return trace


def database_file(database: Any) -> str:
    """Empty for one that is held in memory."""
    name = os.fsdecode(database)
    name = unquote(urlsplit(name).path) if name.startswith("file:") else name
    return "" if name == ":memory:" else name
