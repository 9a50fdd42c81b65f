"""Takes the stacks of a pod's ranks and of their child processes, and groups those that are the same."""

from __future__ import annotations

import asyncio
import contextlib
import linecache
import math
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import psutil

from ...protocol.failure import shorten
from ...system import frames
from ..core.rank_messages import DOORBELL, DUMPS, STACK_SIGNAL
from ..core.reports import StackGroup
from . import kernel
from .tracker import RankTracker, is_stopped

_ANSWER_TIMEOUT = 4.0
_DUMP_TIMEOUT = 1.0
_MOST_CHILDREN = 64
_MOST_STACKS = 300
_MOST_OTHER_THREADS = 6
_INNERMOST_FRAMES = 3
_MAX_STACK_CHARACTERS = 4000
_THREAD_TITLE = re.compile(r"^(?:Current t|T)hread (?:0x\w+|(.*)) .*\(most recent|^(Coroutine) ", re.MULTILINE)


async def take(
    trackers: Sequence[RankTracker], children: Mapping[int, list[int]], clock: Callable[[], float]
) -> list[StackGroup]:
    """Also leaves each tracker with a status that is newer than this call, or else silent."""
    live = [tracker for tracker in trackers if tracker.pid and not tracker.rank.reported]
    for tracker in live:
        tracker.stacks = None
        _ring(tracker)

    def may_yet_answer(tracker: RankTracker) -> bool:
        return tracker.stacks is None and bool(tracker.pid) and not (tracker.is_silent(clock()) or tracker.is_stopped())

    await _until(lambda: not any(map(may_yet_answer, live)), _ANSWER_TIMEOUT)
    own, of_children = await asyncio.gather(
        asyncio.gather(*(_own_stack(tracker) for tracker in live)),
        asyncio.gather(
            *(_child_stack(t, pid) for t in live for pid in children.get(t.rank.number, [])[:_MOST_CHILDREN])
        ),
    )
    ranks_with: dict[StackGroup, set[int]] = defaultdict(set)
    for stack in filter(None, (*own, *of_children)):
        ranks_with[replace(stack, ranks=())].update(stack.ranks)
    return [replace(stack, ranks=tuple(sorted(ranks))) for stack, ranks in ranks_with.items()][:_MOST_STACKS]


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


def _ring(tracker: RankTracker) -> None:
    with contextlib.suppress(OSError):
        bell = os.open(tracker.rank.directory / DOORBELL, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(bell, b"?")
        finally:
            os.close(bell)


async def _own_stack(tracker: RankTracker) -> StackGroup | None:
    dump = tracker.stacks
    if dump is None and (pid := tracker.pid) and not is_stopped(pid):
        # Aimed at the reporter's thread, the signal cuts short no system call of the user's.
        target = tracker.reporter_thread if sys.platform == "linux" else 0
        dump = await _dump(tracker, pid, target if os.path.exists(f"/proc/{pid}/task/{target}") else pid)
    return describe(tracker.rank.number, dump) if dump else None


async def _child_stack(tracker: RankTracker, pid: int) -> StackGroup | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        ranks, child = (tracker.rank.number,), "child process"
        if is_stopped(pid):
            return StackGroup(ranks, f"  {process.name()} is stopped by SIGSTOP or a debugger.", child=child)
        # A dump reads other threads' frames without the GIL, which is safe only while they rest.
        if process.status() != psutil.STATUS_RUNNING and (dump := await _dump(tracker, pid, pid)):
            return describe(tracker.rank.number, dump, "DataLoader worker" if " in _worker_loop" in dump else child)
        if process.status() != psutil.STATUS_ZOMBIE:  # Only the name: a command line may hold a secret.
            return StackGroup(
                ranks, f"  {process.name()} is {process.status()}. No Python stack was taken.", child=child
            )
    return None


async def _dump(tracker: RankTracker, pid: int, target: int) -> str:
    file = (tracker.rank.directory / DUMPS / str(pid)).resolve()
    with contextlib.suppress(OSError):
        # After an exec, or in a daemon that closed its descriptors, the handler is gone or would write elsewhere.
        if sys.platform == "linux" and str(file) not in kernel.open_files(pid):
            return ""
        os.truncate(file, 0)
        os.kill(target, STACK_SIGNAL)
        sizes = [0]

        def is_complete() -> bool:
            sizes.append(file.stat().st_size)
            return len(sizes) > 2 and 0 < sizes[-1] == sizes[-3]

        await _until(is_complete, _DUMP_TIMEOUT)
        tracker.meter.dumped_bytes += sizes[-1]
        return file.read_text(errors="replace")
    return ""


def describe(rank: int, dump: str, child: str = "") -> StackGroup:
    """From faulthandler's text, in which the main thread comes last."""
    threads = []
    for block in reversed(dump.strip().split("\n\n")):
        title = _THREAD_TITLE.search(block)
        stack = frames.frames_in_dump(block)
        # Beyond this a fork shows only where its parent was.
        start = next((at for at, frame in enumerate(stack) if frame.function == "_bootstrap"), len(stack))
        threads.append((title and (title[1] or title[2]), stack[:start]))
    (_, main), *others = threads
    lines = _render(main)
    # Other threads matter if they run the user's code: one of them may hold the lock.
    telling = Counter(
        (re.sub(r"[-_ ]?\d+", "", name or ""), tuple(stack)) for name, stack in others if frames.users_frame(stack)
    )
    by_interest = sorted(telling, key=lambda thread: -max(frames.ownership(frame.file) for frame in thread[1]))
    for name, own in by_interest[:_MOST_OTHER_THREADS]:
        label = "a coroutine" if name == "Coroutine" else f"the thread {name!r}" if name else "another thread"
        copies = f", {telling[name, own]} times" if telling[name, own] > 1 else ""
        lines += [f"  In {label}{copies}:", *(f"  {line}" for line in _render(own))]
    anywhere = [frame for _, stack in threads for frame in stack]
    location = frames.users_frame(main if child else anywhere)
    return StackGroup((rank,), shorten("\n".join(lines), _MAX_STACK_CHARACTERS), str(location or ""), child)


def _render(innermost_first: Sequence[frames.Frame]) -> list[str]:
    """Outermost first, like a traceback, and without the frames of flytekit and torch in between."""
    lines = []
    innermost_first = [frame for frame in innermost_first if not frames.is_plugin(frame.file)]
    own_code_at = next((at for at, frame in enumerate(innermost_first) if frames.ownership(frame.file)), math.inf)
    for depth, frame in enumerate(innermost_first):
        if frames.ownership(frame.file) or (depth < own_code_at and depth < _INNERMOST_FRAMES):
            source = linecache.getline(frame.file, frame.line).strip()[:200]
            file = re.sub(r".*/((site|dist)-packages|lib/python3\.\d+)/", "", frame.file)
            lines.append(f"  {file}:{frame.line}, in {frame.function}" + (f": {source}" if source else ""))
    return lines[::-1]
