"""Tasks that a supervised task calls. On Flyte 2 each call is an action of its own, which a controller awaits."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from flyte.errors import NonRecoverableError

from ...sections import slow_section
from . import internals

WAITS = ("submit", "submit_task_ref", "wait_for_condition")

Wait = Callable[..., Awaitable[Any]]


class Refusal:
    """Stands in for the controller in a job of several ranks."""

    def __getattr__(self, name: str) -> NoReturn:
        raise NonRecoverableError(
            "A rank cannot call a task, or a function with @flyte.trace: every rank would start it, and again after "
            "each restart. Call `task.forward(...)` to run its function in this rank, or call both from a parent task"
        )


def declare_waits(controller: Any) -> None:
    """A task that waits for its children is not idle."""
    for name in WAITS:
        if method := getattr(controller, name, None):
            if internals.can_be_watched_twice(controller):
                method = _until_failure(method, controller.watch_for_errors)
            setattr(controller, name, slow_section("a child task")(method))


def _until_failure(method: Wait, watch_for_errors: Wait) -> Wait:
    """`a0` watches the controller from the main thread, which a sync task holds while another thread waits for it."""

    async def wait(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return await method(*args, **kwargs)
        call, watch = asyncio.ensure_future(method(*args, **kwargs)), asyncio.ensure_future(watch_for_errors())
        try:
            await asyncio.wait([call, watch], return_when=asyncio.FIRST_COMPLETED)
            return (call if call.done() else watch).result()
        finally:
            call.cancel()
            watch.cancel()

    return wait
