"""The same protection for a task of one process."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flytekit.core.python_function_task import AsyncPythonFunctionTask
from flytekit.extend import TaskPlugins

from ..settings.job import JobRequest
from .options import Default, Supervision
from .supervised import SupervisedTask


@dataclass(kw_only=True)
class Guarded(Supervision):
    """Runs the task's function, plain or async, in one watched process. Raises ValueError for a bad value."""

    max_restarts: int = Default(0)
    """Restarts in place within one of Flyte's attempts. Zero by default: the function may not be safe to repeat."""

    def request(self) -> JobRequest:
        return self._request("single")


class AsyncGuardedTask(SupervisedTask, AsyncPythonFunctionTask[Any]):
    """flytekit takes one class for each config, and wants an async one for a coroutine function."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        function: Callable[..., Any] | None = args[1] if args[1:] else kwargs.get("task_function")
        if function is None or inspect.iscoroutinefunction(function):
            return super().__new__(cls)
        return SupervisedTask(*args, **kwargs)


TaskPlugins.register_pythontask_plugin(Guarded, AsyncGuardedTask)
