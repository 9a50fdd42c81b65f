"""An event loop on a virtual clock, whose tasks belong to processes that can be paused."""

import asyncio
import contextlib
import contextvars
import selectors
import time
from unittest import mock

PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """Whatever is started through `run` belongs to it, and so does all that this starts."""

    def __init__(self):
        self.is_paused = self.is_dead = False
        self.held = []
        self.context = contextvars.copy_context()
        self.context.run(PROCESS.set, self)

    def run(self, function, *arguments):
        asyncio.get_running_loop().call_soon(function, *arguments, context=self.context.copy())

    def wake(self):
        self.is_paused, held, self.held = False, self.held, []
        asyncio.get_running_loop()._ready.extend(held)


class _Clock(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout + 1e-6  # Code that sleeps until an instant must find that it has come.
        return []


def run(coroutine):
    clock, run_handle = _Clock(), asyncio.Handle._run

    def unless_paused(handle):
        process = handle._context.get(PROCESS)
        if process and process.is_paused:
            process.held.append(handle)
        else:
            run_handle(handle)

    with (
        mock.patch.object(time, "monotonic", lambda: clock.now),
        mock.patch.object(asyncio.Handle, "_run", unless_paused),
        contextlib.closing(asyncio.SelectorEventLoop(clock)) as loop,
    ):
        try:
            return loop.run_until_complete(coroutine)
        finally:
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=1))
