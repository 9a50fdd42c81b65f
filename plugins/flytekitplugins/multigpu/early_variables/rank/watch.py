"""In a rank: notices an early variable that the scan could not foresee, and starts the rank again as a new process."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol

import wrapt

from ...protocol.workload import workload
from ..core import names

# These import torch only because the fork server already has.
_NOT_THE_USERS = ("flytekit", "flytekitplugins", *names.LIBRARIES)
_STARTED_FOR_SCRIPT = "_FLYTE_MULTIGPU_STARTED_FOR_SCRIPT"


class StartAgain(Protocol):
    def __call__(self, variables: list[str], added: Mapping[str, str]) -> None:
        """`variables` were changed too late. `added` goes on top of what the rank was started with."""


_read_by: dict[str, dict[str, str]] = {}
"""The early variables under which each library was imported, in a rank that watches its scripts."""
_for_first_script: list[tuple[int, StartAgain]] = []


@contextlib.contextmanager
def while_task_loads(start_again: StartAgain, report: Callable[[dict[str, str]], None]) -> Iterator[None]:
    """Calls `start_again` with the names that were changed too late, or else `report` with what torch has read."""
    is_preloaded = any(library in sys.modules for library in names.LIBRARIES)
    at_start = names.among(os.environ)

    def check(library: str) -> None:
        now = names.among(os.environ)
        if is_preloaded and now != at_start:
            start_again(_differences(now, at_start), {})
        if library == "torch":
            report(now)

    with _until_torch_is_imported(check) as imports:
        yield
        imports("torch")  # The task's function may be the first to import torch.


def expect_scripts(start_again: StartAgain) -> None:
    """Called before the task loads."""

    def note(library: ModuleType) -> None:
        _read_by[library.__name__] = names.among(os.environ)

    if not os.environ.pop(_STARTED_FOR_SCRIPT, ""):
        _for_first_script.append((os.getpid(), start_again))
    for library in names.LIBRARIES:
        wrapt.register_post_import_hook(note, library)


@contextlib.contextmanager
def while_script_loads() -> Iterator[None]:
    """A second start repeats the task's lines before the script, so none is made after a script or a collective."""
    pid, start_again = _for_first_script.pop() if _for_first_script else (0, None)
    at_start = names.among(os.environ)

    def check(library: str) -> None:
        now = names.among(os.environ)
        late = sorted(set(_differences(now, at_start)).intersection(_differences(now, _read_by.get(library, now))))
        if late and start_again and pid == os.getpid() and not _has_joined():
            # The values go along, since the task's own module may import torch before the script sets them.
            start_again(late, {**now, _STARTED_FOR_SCRIPT: "1"})
        elif late and library == "torch":
            print(
                f"The script sets {', '.join(late)} too late, since this rank has imported torch for earlier work. "
                f"Set it in `{workload().spelling.variables}`, or run the script in a task of its own.",
                file=sys.stderr,
            )

    with _until_torch_is_imported(check) if _read_by else contextlib.nullcontext():
        yield


def _differences(now: dict[str, str], before: dict[str, str]) -> list[str]:
    return sorted({name for name, _ in now.items() ^ before.items()})


def _has_joined() -> bool:
    libraries = filter(None, map(sys.modules.get, ("torch.distributed", "horovod.torch")))
    return any(hasattr(library, "is_initialized") and library.is_initialized() for library in libraries)


@contextlib.contextmanager
def _until_torch_is_imported(before_import: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """Tells of each import of a library by the user's code, up to torch's. Yields a way to count one as made."""
    pid, original = os.getpid(), builtins.__import__
    is_watching = True

    def imports(library: str) -> None:
        if is_watching and os.getpid() == pid:
            if library == "torch":
                stop()
            before_import(library)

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
                imports(library)
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = watched_import
    try:
        yield imports
    finally:
        stop()
