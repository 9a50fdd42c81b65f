"""Takes the stacks of a pod's ranks and of their child processes, and groups those that are the same."""

from __future__ import annotations

import asyncio
import contextlib
import json
import linecache
import math
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import psutil

from ...protocol.failure import shorten
from ...system import frames
from ..core import side_failure_files, side_failures, stack_pipe
from ..core.rank_messages import DOORBELL, DUMPS, STACK_SIGNAL
from ..core.reports import StackGroup
from ..core.side_failures import SideFailure
from . import kernel
from .tracker import RankTracker, is_stopped

_ANSWER_TIMEOUT = 4.0
_DUMP_TIMEOUT = 1.0
_MOST_CHILDREN = 64
_MOST_STACKS = 300
# With the ranks' states, they must fit in one message.
_MAX_BYTES = 3 * 1024 * 1024
_MOST_OTHER_THREADS = 6
_INNERMOST_FRAMES = 3
_MAX_STACK_CHARACTERS = 4000
_THREAD_TITLE = re.compile(r"^(?:Current t|T)hread (?:0x\w+|(.*)) .*\(most recent|^(Coroutine) ", re.MULTILINE)
_ALIKE = re.compile(r"first, (\d+) alike\):$", re.MULTILINE)
_PEERS = re.compile(r"/(torch/distributed/(?!checkpoint/filesystem)|torch/nn/parallel/|horovod/)|/hangs/rank/\w+_hooks")
_HELPERS = re.compile(r"/python3[.\d]*/((threading|queue|selectors)\.py|(multiprocessing|concurrent|asyncio)/)")
_EXIT_STATUS_FIELD = 49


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
    for stack in filter(None, (*own, *_side_failures(live, children), *of_children)):
        ranks_with[replace(stack, ranks=())].update(stack.ranks)
    groups, room = [], _MAX_BYTES
    for stack, ranks in list(ranks_with.items())[:_MOST_STACKS]:
        group = replace(stack, ranks=tuple(sorted(ranks)))
        if (room := room - len(json.dumps(group, default=vars))) > 0:
            groups.append(group)
    return groups


def _side_failures(trackers: Sequence[RankTracker], children: Mapping[int, list[int]]) -> list[StackGroup]:
    groups = []
    for tracker in trackers:
        rank = tracker.rank
        found = [*side_failure_files.read(rank.directory), *_unreaped(children.get(rank.number, []))[:1]]
        if found:
            text = "\n".join(f"  {each.subject} {each.event}" for each in found)
            groups.append(StackGroup((rank.number,), text, side_failures=tuple(found)))
    return groups


def _unreaped(pids: Sequence[int]) -> list[SideFailure]:
    """Children that have crashed, and whose parent has not looked."""
    found = []
    for pid in pids[:_MOST_CHILDREN]:
        with contextlib.suppress(OSError, IndexError, ValueError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if fields[0] == b"Z" and (status := os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS_FIELD]))):
                found += [side_failures.killed("its child process", status)] * (-status in side_failures.CRASHES)
    return found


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
        if frames.is_cut_short(dump) and (main := await _stack_of_main(tracker.rank.directory)):
            dump = f"{dump.rstrip().removesuffix('...')}\n{main}"
    return describe(tracker.rank.number, dump) if dump else None


async def _stack_of_main(directory: Path) -> str:
    """See `hangs.rank.stack_of_main`."""
    with contextlib.suppress(OSError):
        if (last := directory / stack_pipe.LAST_READ).exists():
            return last.read_text()
        with open(os.open(directory / stack_pipe.PIPE, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
            parts = [b""]

            def is_complete() -> bool:
                parts.append((pipe.read(1 << 20) or b"").replace(stack_pipe.FILLER, b""))
                return any(parts) and (not any(parts[-2:]) or b"".join(parts).count(b"Stack (") > 1)

            await _until(is_complete, _DUMP_TIMEOUT)
        # If the GIL came free meanwhile, the rank has written more than one.
        _, stack, *later = (b"".join(parts).decode(errors="replace") or "Stack (").split("Stack (")
        if stack and not later:
            last.write_text(f"Stack ({stack}")
        return stack and f"Stack ({stack}"
    return ""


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
    for block in reversed(frames.unescape(dump).strip().split("\n\n")):
        title, alike = _THREAD_TITLE.search(block), _ALIKE.search(block)
        stack = frames.frames_in_dump(block)
        # Beyond this a fork shows only where its parent was.
        start = next((at for at, frame in enumerate(stack) if frame.function == "_bootstrap"), len(stack))
        name = re.sub(r"[-_ ]?\d+", "", (title and (title[1] or title[2])) or "")
        threads.append((name, tuple(stack[:start]), int(alike[1]) if alike else 1))
    (_, main, _), *others = threads
    lines = _render(main)
    # Other threads matter if they run the user's code: one of them may hold the lock.
    telling: Counter[tuple[str, tuple[frames.Frame, ...]]] = Counter()
    for name, own, copies in others:
        if frames.users_frame(own):
            telling[name, own] += copies

    def interest(thread: tuple[str, tuple[frames.Frame, ...]]) -> tuple[int, bool, bool]:
        own = thread[1]
        return -max(frames.ownership(frame.file) for frame in own), _awaits(own) == "helpers", telling[thread] > 1

    by_interest = sorted(telling, key=interest)
    for name, own in by_interest[:_MOST_OTHER_THREADS]:
        label = "a coroutine" if name == "Coroutine" else f"the thread {name!r}" if name else "another thread"
        times = f", {telling[name, own]} times" if telling[name, own] > 1 else ""
        lines += [f"  In {label}{times}:", *(f"  {line}" for line in _render(own))]
    location = frames.users_frame(main)
    if frames.is_cut_short(dump):
        lines.insert(0, "  It has too many threads for the main one to be shown.")
    elif not (location or child) and by_interest:  # It has returned from the task, and waits for a thread.
        location = frames.users_frame(by_interest[0][1])
    text = shorten("\n".join(lines), _MAX_STACK_CHARACTERS)
    return StackGroup((rank,), text, shorten(str(location or ""), _MAX_STACK_CHARACTERS), child, _awaits(main))


def _awaits(innermost_first: Sequence[frames.Frame]) -> Literal["", "peers", "helpers"]:
    file = innermost_first[0].file if innermost_first else ""
    return "peers" if _PEERS.search(file) else "helpers" if _HELPERS.search(file) else ""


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
