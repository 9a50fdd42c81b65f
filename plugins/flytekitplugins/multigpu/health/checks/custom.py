"""Checks that a task's author or the platform supplies: functions without arguments that raise or return False."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import pkgutil
import sys
import traceback
import unittest
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ..core.messages import Finding
from .base import describe, failed, passed, skipped, warned

Function = Callable[[], object]


def from_path(path: str) -> Function:
    """`package.module:function`, or the same with a dot."""
    function: Function = pkgutil.resolve_name(path)
    inspect.signature(function).bind()
    return function


def from_task(name: str, command: Sequence[str], stack: contextlib.ExitStack) -> Function:
    """Loads the task as pyflyte-execute does, in a context that lasts as long as `stack`, so that secrets work."""
    from flytekit.bin import entrypoint
    from flytekit.tools.module_loader import load_object_from_module

    is_map = os.path.basename(command[0]) == "pyflyte-map-execute"
    parser = entrypoint.map_execute_task_cmd if is_map else entrypoint.execute_task_cmd
    options = parser.make_context(command[0], list(command[1:])).params
    raw_prefix = options["raw_output_data_prefix"]
    raw_prefix = None if raw_prefix == "{{.rawOutputDataPrefix}}" else raw_prefix
    stack.enter_context(entrypoint.setup_execution(raw_prefix, options["output_prefix"]))
    sys.path.append(os.getcwd())
    resolver = load_object_from_module(options["resolver"])
    task = (resolver() if is_map else resolver).load_task(loader_args=list(options["resolver_args"]))
    config = getattr(task, "python_function_task", task).task_config
    functions: dict[str, Function] = dict(zip(config.request().user_checks, config.health_checks, strict=True))
    return functions[name]


def _is_false(result: Any) -> bool:
    """Also NumPy's and torch's, any one of an array's, and `False, "why"`. Not None or 0, which mean success."""
    if isinstance(result, tuple | list):
        return any(map(_is_false, result))
    return result is False or (str(getattr(result, "dtype", "")).endswith("bool") and not result.all())


def run(function: Function) -> Finding:
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = function()
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            is_false = any(map(_is_false, result)) if inspect.isgenerator(result) else _is_false(result)
    except unittest.SkipTest as reason:
        return skipped(str(reason))
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            trace = traceback.format_tb(error.__traceback__)[1:]
            print("".join([*trace, describe(error)]), file=sys.stderr)
            return failed(describe(error), "fix what the check reports. In a job, its trace is in the pod's log.")
        result, is_false = None, False
    if is_false:
        answer = result if isinstance(result, tuple) else False
        return failed(f"it returned {answer}", "fix what the check looks for. An exception would say more.")
    if texts := [str(warning.message) for warning in caught if warning.category in (UserWarning, RuntimeWarning)]:
        return warned("; ".join(texts))
    return passed("it raised nothing")
