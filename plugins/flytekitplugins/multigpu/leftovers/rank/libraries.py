"""In a rank: the hooks that stand in for Python's audit events, and those for what the events do not show."""

from __future__ import annotations

import functools
import os
import pathlib
import re
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

import wrapt

from ..core.notes import Act, meeting_suffix
from ..core.places import Kind, Places

_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids)
# These keep a built-in function under a name of their own, as does pathlib's accessor in Python 3.10.
_HOLDERS = ("io", "tarfile", "bz2", "sqlite3.dbapi2")
_QUERY = re.compile(r"\s*(select|with)\b(?!.*\bsqlite_)(?=.*\bfrom\b)", re.IGNORECASE | re.DOTALL)
_INSERT = re.compile(r"\s*(insert|replace|update)\b", re.IGNORECASE)


class _Observed:
    """Like the built-in function that it replaces, it is pickled by name, and does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], observer: Callable[..., None]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._observer = original, observer

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:  # noqa: SIM105  `suppress` would double the cost.
            self._observer(*args, **kwargs)
        except Exception:  # The call itself will complain, if there is cause.
            pass
        return self._original(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


class _Followed(_Observed):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._original(*args, **kwargs)
        try:  # noqa: SIM105
            self._observer(result, *args, **kwargs)
        except Exception:
            pass
        return result


def observe(module: ModuleType, name: str, observer: Callable[..., None]) -> None:
    """Calls `observer` before each call of a built-in function, with the same arguments."""
    _replace(module, _Observed(getattr(module, name), observer))


def follow(module: ModuleType, name: str, observer: Callable[..., None]) -> None:
    """Calls `observer` after each call that succeeds, with the result and then the arguments."""
    _replace(module, _Followed(getattr(module, name), observer))


def _replace(module: ModuleType, observed: _Observed) -> None:
    original = observed._original
    observed.__module__ = module.__name__
    for holder in (module, *map(sys.modules.get, _HOLDERS), getattr(pathlib, "_NormalAccessor", None)):
        for key in [key for key, value in getattr(holder, "__dict__", {}).items() if value is original]:
            setattr(holder, key, observed)
    for functions in _CAPABILITIES:
        if original in functions:
            functions.add(observed)


def caller() -> Any:
    """The frame that made the call which is being noted."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def hook_file_store(note: Callable[[Act, str], None], round: int, kinds: Mapping[str, Kind]) -> None:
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
                    file_name, whole = file_name + meeting_suffix(round), whole + meeting_suffix(round)
                note(Act.MEETS, whole)
            original(self, file_name, *args, **kwargs)

        store.__init__ = __init__

    def is_own(path: str) -> bool:
        return Places(kinds).place_of(path)[1] == Kind.OWN

    wrapt.register_post_import_hook(hook, "torch.distributed")


def hook_sqlite(touch: Callable[[Act, Any], None]) -> None:
    """SQLite reads a database in order to add to it, so only its statements show whether the code resumes."""

    def hook(sqlite: Any) -> None:
        original = sqlite.connect

        @functools.wraps(original)
        def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
            connection = original(database, *args, **kwargs)
            if file := database_file(database):
                touch(Act.TESTS, file)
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
            touch(Act.READS, file)
        elif _INSERT.match(statement):
            has_added = True
            touch(Act.ADDS, file)

    return trace


def database_file(database: Any) -> str:
    """Empty for one that is held in memory."""
    name = os.fsdecode(database)
    name = unquote(urlsplit(name).path) if name.startswith("file:") else name
    return "" if name == ":memory:" else name
