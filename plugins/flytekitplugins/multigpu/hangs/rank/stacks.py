"""Two ways to a stack: from a thread, which is safe at any time, and from a signal, which needs no GIL."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import os
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

import wrapt

from ...system.frames import ownership
from ...system.thread_frames import frames_by_thread
from ..core.rank_messages import DUMPS, STACK_SIGNAL
from . import answers, side_failures

_MOST_COROUTINES = 1000
_INNERMOST_FRAMES, _OUTERMOST_FRAMES = 100, 60
_LONGEST_NAME = 500
# A character can take 12 bytes in a message, which holds 4 MiB.
_MAX_DUMP_CHARACTERS = 250_000
_dump_file: tuple[int, os.stat_result] | None = None


def install(directory: str) -> None:
    """For this process, its forks, and the processes that multiprocessing starts afresh for it."""
    side_failures.install(directory)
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
    """In faulthandler's format and order, the main thread last, so that one parser reads both kinds.

    Equal stacks are given once, with their number. If there is still too much, those without the user's code go first.
    """
    threads = {thread.ident: thread for thread in threading.enumerate()}
    innermost = frames_by_thread()
    del innermost[threading.get_ident()]
    main = innermost.pop(threading.main_thread().ident or 0, None)
    stacks = [("Thread MainThread", [frame for frame, _ in traceback.walk_stack(main)] if main else [])]
    # A rank that has returned waits for those that are no daemons.
    for ident in sorted(innermost, key=lambda ident: getattr(threads.get(ident), "daemon", True)):
        name = " ".join(str(getattr(threads.get(ident), "name", ident))[:100].split())
        stacks.append((f"Thread {name}", [frame for frame, _ in traceback.walk_stack(innermost[ident])]))
    for _, frames in list(stacks):
        with contextlib.suppress(Exception):
            stacks += (("Coroutine", chain) for chain in _coroutines(frames))

    first, *others = stacks
    others.sort(key=lambda stack: -max((ownership(frame.f_code.co_filename) for frame in stack[1]), default=0))
    titles_of: dict[str, list[str]] = {}
    for title, frames in others:
        titles_of.setdefault(_lines(frames), []).append(title)
    blocks = [f"{first[0]} (most recent call first):\n{_lines(first[1])}"]
    room = _MAX_DUMP_CHARACTERS - len(blocks[0])
    for lines, titles in titles_of.items():
        block = f"{titles[0]} (most recent call first, {len(titles)} alike):\n{lines}"
        if len(block) < room:
            blocks.append(block)
            room -= len(block) + 1
    return "\n".join(reversed(blocks))


def _lines(innermost_first: list[FrameType]) -> str:
    kept = innermost_first[:_INNERMOST_FRAMES] + innermost_first[_INNERMOST_FRAMES:][-_OUTERMOST_FRAMES:]
    places = ((f.f_code.co_filename[-_LONGEST_NAME:], f.f_lineno or 0, f.f_code.co_name[:_LONGEST_NAME]) for f in kept)
    return "".join(f'  File "{file}", line {line} in {function}\n' for file, line, function in places)


def _coroutines(frames: list[FrameType]) -> Iterator[list[FrameType]]:
    """A coroutine that awaits is on no thread's stack."""
    for frame in frames:
        if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__:
            for task in list(asyncio.all_tasks(frame.f_locals["self"]))[:_MOST_COROUTINES]:
                chain = []
                awaited: object = task.get_coro()
                while inner := getattr(awaited, "cr_frame", None):
                    chain.append(inner)
                    awaited = getattr(awaited, "cr_await", None)
                yield chain[::-1]
