"""In a rank: notices an early variable that the scan could not foresee, and starts the rank again as a new process."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..core import names

# These import torch only because the fork server already has.
_NOT_THE_USERS = ("flytekit", "flytekitplugins", *names.LIBRARIES)


@contextlib.contextmanager
def while_task_loads(
    start_again: Callable[[list[str]], None], report: Callable[[dict[str, str]], None]
) -> Iterator[None]:
    """Calls `start_again` with the names that were changed too late, or else `report` with what torch has read."""
    pid, original = os.getpid(), builtins.__import__
    is_preloaded = any(library in sys.modules for library in names.LIBRARIES)
    at_start = names.among(os.environ)
    is_watching = True

    def check(*, is_last: bool) -> None:
        nonlocal is_watching
        if not is_watching or os.getpid() != pid:
            return
        now = names.among(os.environ)
        if is_preloaded and now != at_start:
            start_again(sorted({name for name, _ in now.items() ^ at_start.items()}))
        if is_last:
            stop()
            report(now)

    def stop() -> None:
        nonlocal is_watching
        is_watching = False
        if builtins.__import__ is watched_import:
            builtins.__import__ = original

    def watched_import(
        name: str, globals: Mapping[str, Any] | None = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if level == 0 and (library := name.partition(".")[0]) in names.LIBRARIES:
            importer = str((globals or {}).get("__name__")).partition(".")[0]
            if importer not in _NOT_THE_USERS:
                check(is_last=library == "torch")
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = watched_import
    try:
        yield
        check(is_last=True)  # The task's function may be the first to import torch.
    finally:
        stop()
