"""Waiting for the threads that the task has left running, as Python does at its exit, but before outputs are stored.

This needs private names of `threading`, which are the same in every Python that flytekit runs on.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..hangs.core.rank_messages import WatchNotice
from ..protocol.messages import RankAwaits
from ..protocol.rank_messages import RankAssignment
from ..system.child import Channel
from ..system.thread_frames import frames_by_thread

_LOOK_INTERVAL = 0.25
# A thread that has just been woken still looks as if it slept.
_LOOKS_BEFORE_DROPPING = 4
_NOTICE_AFTER = 10.0
_THREAD_POOLS = "concurrent.futures.thread"
_NEVER_WAKE_OTHERS = ("tqdm.", __name__.partition(".rank.")[0])


def wait(assignment: RankAssignment, channel: Channel) -> None:
    """Returns when the only threads left are idle pools, daemons, and those that nothing can wake."""
    told, began, stuck_looks = "", time.monotonic(), 0
    with _as_if_exiting():
        if hooks := _hooks_before_joining():
            channel.send(RankAwaits(assignment.round, assignment.rank, told := "its process pools"))
            for hook in hooks:
                hook()
        while busy := _busy_threads():
            names = f"its thread{'s' * (len(busy) > 1)} " + ", ".join(repr(thread.name[:100]) for thread in busy[:5])
            if names != told:
                channel.send(RankAwaits(assignment.round, assignment.rank, told := names))
            if time.monotonic() - began > _NOTICE_AFTER:
                began = float("inf")
                channel.send(WatchNotice(f"rank {assignment.rank} has returned from the task, and waits for {names}."))
            stuck_looks = stuck_looks + 1 if _nothing_can_wake_any_thread() else 0
            if stuck_looks >= _LOOKS_BEFORE_DROPPING:
                channel.send(WatchNotice(f"rank {assignment.rank} does not wait for {names}: nothing can wake it."))
                _drop(busy)
                break
            busy[0].join(min(_LOOK_INTERVAL, 0.01 + abs(time.monotonic() - began)))
    if told:
        channel.send(RankAwaits(assignment.round, assignment.rank, ""))


def wait_for_others_than(earlier: set[threading.Thread]) -> None:
    """For the threads that a script has left at work. A process pool's own thread ends only with the process."""

    def is_awaited(thread: threading.Thread) -> bool:
        return thread not in earlier and type(thread).__module__ != "concurrent.futures.process"

    stuck_looks = 0
    with _as_if_exiting():
        while stuck_looks < _LOOKS_BEFORE_DROPPING and (busy := list(filter(is_awaited, _busy_threads()))):
            stuck_looks = stuck_looks + 1 if _nothing_can_wake_any_thread() else 0
            busy[0].join(_LOOK_INTERVAL)


def run_exit_handlers() -> None:
    """The first two steps of Python's exit, which it then finds done."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


@contextlib.contextmanager
def _as_if_exiting() -> Iterator[None]:
    """Some threads run for as long as the main thread lives."""
    main: Any = threading.main_thread()
    main.is_alive = lambda: False
    try:
        yield
    finally:
        del main.is_alive


def _hooks_before_joining() -> list[Any]:
    """They end process pools. Thread pools must stay, since flytekit's uploads use them."""
    registered: list[Any] = threading._threading_atexits  # type: ignore[attr-defined]
    hooks = [hook for hook in registered if getattr(getattr(hook, "func", hook), "__module__", "") != _THREAD_POOLS]
    registered[:] = [hook for hook in registered if hook not in hooks]
    return hooks[::-1]


def _other_threads() -> Iterator[tuple[threading.Thread, list[FrameType]]]:
    """Each with its stack, innermost first."""
    frames = frames_by_thread()
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.ident in frames:
            yield thread, [frame for frame, _ in traceback.walk_stack(frames[thread.ident])]


def _busy_threads() -> list[threading.Thread]:
    awaited = threading._shutdown_locks  # type: ignore[attr-defined]
    return [
        t for t, stack in _other_threads() if getattr(t, "_tstate_lock", None) in awaited and not _ends_at_exit(stack)
    ]


def _drop(threads: list[threading.Thread]) -> None:
    for thread in threads:
        threading._shutdown_locks.discard(thread._tstate_lock)  # type: ignore[attr-defined]


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _ends_at_exit(stack: list[FrameType]) -> bool:
    if _place(stack[0]) == (_THREAD_POOLS, "_worker"):
        variables = stack[0].f_locals
        return bool(variables["work_queue"].empty() and variables.get("work_item") is None)
    joins = _place(stack[0]) == ("threading", "_wait_for_tstate_lock")
    return joins and stack[0].f_locals["self"] is threading.main_thread()


def _nothing_can_wake_any_thread() -> bool:
    return all(
        _ends_at_exit(stack) or _sleeps_until_woken(stack) or type(thread).__module__.startswith(_NEVER_WAKE_OTHERS)
        for thread, stack in _other_threads()
    )


def _sleeps_until_woken(stack: list[FrameType]) -> bool:
    """On a queue, an event or another thread, with no timeout; or in an event loop that has nothing to do."""
    if _place(stack[0]) == ("threading", "wait"):
        awaits_a_result = _place(stack[1])[0].startswith(("concurrent.futures", "multiprocessing"))
        return stack[0].f_locals["timeout"] is None and not awaits_a_result
    if _place(stack[0]) == ("threading", "_wait_for_tstate_lock"):
        return bool(stack[0].f_locals["timeout"] == -1)
    if len(stack) > 1 and _place(stack[1]) == ("asyncio.base_events", "_run_once"):
        return _place(stack[0])[0] == "selectors" and not asyncio.all_tasks(stack[1].f_locals["self"])
    return False
