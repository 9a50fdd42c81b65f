"""Which threads and child processes the main thread waits for, read from the stacks.

Locals are read only from the libraries' frames below: reading them keeps their values alive.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ...system.thread_frames import frames_by_thread

_MOST_TASKS = 1000

# By module and function: what a frame waits for, given its locals.
_WAITS: dict[tuple[str, str], Callable[[dict[str, Any]], Iterable[Any]]] = {
    ("threading", "join"): lambda names: [names["self"]],
    ("threading", "_shutdown"): lambda names: [thread for thread in threading.enumerate() if not thread.daemon],
    ("concurrent.futures._base", "result"): lambda names: [names["self"]],
    ("concurrent.futures._base", "exception"): lambda names: [names["self"]],
    ("concurrent.futures._base", "wait"): lambda names: list(names["fs"]),
    ("concurrent.futures._base", "as_completed"): lambda names: list(names["pending"]),
    ("concurrent.futures.thread", "shutdown"): lambda names: list(names["self"]._threads),
    ("concurrent.futures.process", "shutdown"): lambda names: list(names["self"]._processes.values()),
    ("multiprocessing.pool", "wait"): lambda names: list(names["self"]._pool._pool),
    ("multiprocessing.pool", "next"): lambda names: list(names["self"]._pool._pool),
    ("multiprocessing.pool", "join"): lambda names: list(names["self"]._pool),
    ("multiprocessing.process", "join"): lambda names: [names["self"]],
    ("subprocess", "wait"): lambda names: [names["self"]],
    ("subprocess", "communicate"): lambda names: [names["self"]],
    ("torch.utils.data.dataloader", "_try_get_data"): lambda names: list(names["self"]._workers),
    ("fsspec.asyn", "sync"): lambda names: [names["loop"]],
    ("queue", "get"): lambda names: _users_of(names["self"]),
    ("queue", "put"): lambda names: _users_of(names["self"]),
    ("queue", "join"): lambda names: _users_of(names["self"]),
}


@dataclass
class Awaited:
    threads: dict[int, FrameType] = field(default_factory=dict)
    """The main thread too. Each with its innermost frame."""
    processes: set[int] = field(default_factory=set)
    parked: dict[int, list[Any]] = field(default_factory=dict)
    """The threads whose event loop runs for coroutines that only sleep or wait for a lock, and those waits."""


def awaited() -> Awaited:
    search = _DependenceSearch()
    search.follow(threading.main_thread())
    return search.found


def _place(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _stack(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _closure(function: Any) -> dict[str, Any]:
    cells = getattr(function, "__closure__", None) or ()
    with contextlib.suppress(ValueError):  # A cell that is still empty.
        return {function.__code__.co_freevars[place]: cell.cell_contents for place, cell in enumerate(cells)}
    return {}


def _users_of(queue: object) -> Iterator[threading.Thread]:
    """The threads that were handed the queue, or whose code names it."""
    frames = frames_by_thread()
    for thread in threading.enumerate():
        target = getattr(thread, "_target", None)
        known = [thread, getattr(target, "__self__", None), *getattr(thread, "_args", ())]
        known += [*getattr(thread, "_kwargs", {}).values(), *_closure(target).values()]
        known += [value for holder in known for value in list(getattr(holder, "__dict__", {}).values())]
        for frame in _stack(frames.get(thread.ident or 0)):
            known += map(frame.f_globals.get, frame.f_code.co_names)
        if any(value is queue for value in known):
            yield thread


class _DependenceSearch:
    """In a rank: one search for what the main thread waits for.

    The other threads run on meanwhile, so whatever is looked for may have gone.
    """

    def __init__(self) -> None:
        self.found = Awaited()
        self._frames = frames_by_thread()
        self._work_items: dict[int, tuple[Any, Any]] | None = None

    def follow(self, target: Any) -> None:
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            if isinstance(target, threading.Thread):
                self._thread(target.ident or 0)
            elif isinstance(target, concurrent.futures.Future):
                self._future(target)
            elif isinstance(target, asyncio.AbstractEventLoop):
                self._thread(vars(target)["_thread_id"])
            elif target.pid:
                self.found.processes.add(target.pid)

    def _thread(self, ident: int) -> None:
        if ident in self.found.threads or ident not in self._frames:
            return
        self.found.threads[ident] = self._frames[ident]
        stack = _stack(self._frames[ident])
        for frame in stack:
            with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError):
                if waits := _WAITS.get(_place(frame)):
                    for target in waits(frame.f_locals):
                        self.follow(target)
                elif _place(frame) == ("asyncio.base_events", "run_forever"):
                    self._loop(ident, frame)

    def _future(self, future: Any) -> None:
        if future.done():
            return
        for callback in future._done_callbacks:
            if loop := _closure(callback).get("source_loop"):  # From run_coroutine_threadsafe.
                self.follow(loop)
                return
        for thread in threading.enumerate():
            if any(item.future is future for item in list(getattr(thread, "pending_work_items", {}).values())):
                self.found.processes.update(vars(thread)["processes"])
                return
        # The whole pool, since what else it runs is usually awaited next. A queued future's pool is unknown.
        items = self._running_work_items()
        pools = [pool for pool, running in items.values() if running is future]
        for ident, (pool, _) in items.items():
            if pool in pools or not future.running():
                self._thread(ident)

    def _running_work_items(self) -> dict[int, tuple[Any, Any]]:
        """For each busy thread of a pool, the pool's queue and the future."""
        if self._work_items is None:
            self._work_items = {}
            for ident, innermost in self._frames.items():
                for frame in _stack(innermost):
                    if _place(frame) == ("concurrent.futures.thread", "run") and frame.f_back:
                        item, pool = frame.f_locals.get("self"), frame.f_back.f_locals.get("work_queue")
                        self._work_items[ident] = pool, getattr(item, "future", None)
        return self._work_items

    def _loop(self, ident: int, running: FrameType) -> None:
        loop, caller = running.f_locals["self"], running.f_back
        if caller and _place(caller) == ("asyncio.base_events", "run_until_complete"):
            ends = list(_ends(caller.f_locals["future"]))
            if ends and all(is_parked for _, is_parked in ends):
                self.found.parked[ident] = [waiter for waiter, _ in ends]
                return
        for task in list(asyncio.all_tasks(loop))[:_MOST_TASKS]:
            for waiter, _ in _ends(task):
                for callback, _ in getattr(waiter, "_callbacks", None) or ():
                    if source := _closure(callback).get("source"):  # From run_in_executor.
                        self.follow(source)


def _ends(future: Any, task: Any = None) -> Iterator[tuple[Any, bool]]:
    """The futures that a task waits for in the end, and whether each is a plain sleep or lock."""
    if isinstance(future, asyncio.Task):
        yield from _ends(getattr(future, "_fut_waiter", None), future)
    elif children := getattr(future, "_children", None):
        for child in children[:_MOST_TASKS]:
            yield from () if child.done() else _ends(child)
    else:
        places, coroutine = [], task and task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            places.append(_place(frame))
            coroutine = coroutine.cr_await
        own = [place for place in places if place[0].startswith("asyncio.")]
        yield future, bool(future and own) and (own[0][0] == "asyncio.locks" or own[0] == ("asyncio.tasks", "sleep"))
