"""`slow_section`. An open section is a file, so the agent sees it from any thread or child process, without the GIL."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

from .settings.timeouts import Duration, to_seconds

F = TypeVar("F", bound=Callable[..., Any])

SECTIONS = "sections"
DIRECTORY_VARIABLE = "_FLYTE_MULTIGPU_SECTIONS"
_MAX_NAME_CHARACTERS = 100
_MAX_FILE_NAME_BYTES = 255
_serials = itertools.count()


class slow_section:
    """Declares work or a wait that may look like a hang. Use it in a `with` statement, or as a decorator.

    While any one rank is inside, `timeout` replaces the `hang`, `collective` and `idle` limits for the whole job. It
    counts from the section's start or from the rank's last collective, whichever is later. None means no limit.
    Outside a supervised task it does nothing. Raises ValueError for a bad name or timeout.
    """

    def __init__(self, name: str, timeout: Duration | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f'slow_section needs a name, as in slow_section("evaluation", timeout=3600), not {name!r}')
        self._name = name[:_MAX_NAME_CHARACTERS]
        self._limit = math.inf if timeout is None else to_seconds("timeout", timeout)
        self._files: list[tuple[int, Path]] = []

    def __call__(self, function: F) -> F:
        """Each call of the function gets a section of its own, since calls may overlap."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with slow_section(self._name, self._limit):
                return function(*args, **kwargs)

        async def call_and_await(*args: Any, **kwargs: Any) -> Any:
            with slow_section(self._name, self._limit):
                return await function(*args, **kwargs)

        return cast(F, functools.wraps(function)(call_and_await if inspect.iscoroutinefunction(function) else call))

    def __enter__(self) -> None:
        if directory := os.environ.get(DIRECTORY_VARIABLE):
            # All is in the file's name, since a full disk has no room for any content.
            label = re.sub("[%/\0]", lambda special: quote(special[0], safe=""), self._name).encode(errors="replace")
            numbers = f"{os.getpid()} {threading.get_ident()} {next(_serials)} {self._limit} ".encode()
            file = Path(directory, os.fsdecode((numbers + label)[:_MAX_FILE_NAME_BYTES]))
            self._files.append((os.getpid(), file))
            with contextlib.suppress(OSError):
                file.touch()

    def __exit__(self, *_: object) -> None:
        if self._files:
            owner, file = self._files.pop()
            if owner == os.getpid():
                file.unlink(missing_ok=True)


@dataclass(frozen=True)
class OpenSection:
    pid: int
    thread: int
    serial: int
    name: str
    timeout: float


def open_sections(directory: Path) -> Iterator[OpenSection]:
    """For the agent."""
    try:
        names = os.listdir(directory)
    except OSError:
        return
    for file_name in names:
        with contextlib.suppress(ValueError):
            pid, thread, serial, timeout, label = os.fsencode(file_name).decode(errors="ignore").split(" ", 4)
            yield OpenSection(int(pid), int(thread), int(serial), unquote(label), float(timeout))
