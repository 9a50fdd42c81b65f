"""An exit in an async task. It would end flytekit's event loop, whose caller then waits for ever."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def passed_to_caller(task: Any, execute: Callable[..., Any]) -> Callable[..., Any]:
    """`execute`, but it raises the coroutine's SystemExit."""
    function = getattr(task, "_task_function", None)
    if not inspect.iscoroutinefunction(function):
        return execute
    kept: list[SystemExit] = []

    @functools.wraps(function)
    async def keep_exit(**values: Any) -> Any:
        task._task_function = function
        try:
            return await function(**values)
        except SystemExit as exit:
            kept.append(exit)

    def execute_and_exit(**values: Any) -> Any:
        task._task_function = keep_exit
        value = execute(**values)
        if kept:
            raise kept[0]
        return value

    return execute_and_exit
