"""Two ways to a stack: from a thread, which is safe at any time, and from a signal, which needs no GIL."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import os
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

import wrapt

from ...system.thread_frames import frames_by_thread
from ..core.rank_messages import DUMPS, STACK_SIGNAL
from . import answers

_MOST_THREADS = 100
_MOST_FRAMES = 200
_dump_file: tuple[int, os.stat_result] | None = None


def install(directory: str) -> None:
    """For this process, its forks, and the processes that multiprocessing starts afresh for it."""
    _dump_on_signal(directory)
    os.register_at_fork(after_in_child=lambda: _dump_on_signal(directory))
    wrapt.register_post_import_hook(lambda spawn: _pass_on(spawn, directory), "multiprocessing.spawn")


def _dump_on_signal(directory: str) -> None:
    global _dump_file
    with contextlib.suppress(OSError):
        os.makedirs(os.path.join(directory, DUMPS), exist_ok=True)
        fd = os.open(os.path.join(directory, DUMPS, str(os.getpid())), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(STACK_SIGNAL, fd, all_threads=True)
        inherited, _dump_file = _dump_file, (fd, os.fstat(fd))
        # A daemon closes all its descriptors, and the number may be another file's by now.
        if inherited and os.path.samestat(os.fstat(inherited[0]), inherited[1]):
            os.close(inherited[0])


class _InstallsWhenUnpickled:
    def __init__(self, directory: str) -> None:
        self._directory = directory

    def __reduce__(self) -> tuple[Any, ...]:
        # The child may be another interpreter, without this package.
        modules = (__name__, answers.__name__)
        calls = "; ".join(f"__import__({name!r}, fromlist='_').install({self._directory!r})" for name in modules)
        code = f"try: {calls}\nexcept Exception: pass"
        return exec, (code, {})


def _pass_on(spawn: ModuleType, directory: str) -> None:
    """A spawned child unpickles its preparation data first, and skips the entries that it does not know."""
    if prepare := getattr(spawn, "get_preparation_data", None):
        passenger = {"flyte_multigpu": _InstallsWhenUnpickled(directory)}
        vars(spawn)["get_preparation_data"] = lambda *args, **kwargs: {**prepare(*args, **kwargs), **passenger}


def of_all_threads() -> str:
    """In faulthandler's format and order, the main thread last, so that one parser reads both kinds."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    innermost = frames_by_thread()
    del innermost[threading.get_ident()]
    order = sorted(innermost, key=lambda ident: ident != threading.main_thread().ident)[:_MOST_THREADS]
    blocks = []
    for ident in order:
        frames = [frame for frame, _ in traceback.walk_stack(innermost[ident])]
        blocks.append(_block(f"Thread {names.get(ident, ident)}", frames))
        with contextlib.suppress(Exception):
            blocks += _coroutines(frames)
    return "\n".join(reversed(blocks))


def _block(title: str, innermost_first: Iterable[FrameType]) -> str:
    lines = [
        f'  File "{f.f_code.co_filename}", line {f.f_lineno or 0} in {f.f_code.co_name}\n' for f in innermost_first
    ]
    return f"{title} (most recent call first):\n{''.join(lines[:_MOST_FRAMES])}"


def _coroutines(frames: list[FrameType]) -> Iterator[str]:
    """A coroutine that awaits is on no thread's stack."""
    for frame in frames:
        if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__:
            for task in list(asyncio.all_tasks(frame.f_locals["self"]))[:_MOST_THREADS]:
                chain = []
                awaited: object = task.get_coro()
                while inner := getattr(awaited, "cr_frame", None):
                    chain.append(inner)
                    awaited = getattr(awaited, "cr_await", None)
                yield _block("Coroutine", reversed(chain))
