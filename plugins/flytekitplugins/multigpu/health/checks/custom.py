"""Checks that a task's author or the platform supplies: functions without arguments that raise or return False."""

from __future__ import annotations

import asyncio
import inspect
import pkgutil
import sys
import traceback
import unittest
import warnings
from collections.abc import Callable
from typing import Any

from ...system.wording import describe_error
from ..core.messages import Finding
from .base import failed, passed, skipped, warned

Function = Callable[[], object]


def from_path(path: str) -> Function:
    """`package.module:function`, or the same with a dot."""
    function: Function = pkgutil.resolve_name(path)
    inspect.signature(function).bind()
    return function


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
            print("".join([*trace, describe_error(error)]), file=sys.stderr)
            return failed(describe_error(error), "fix what the check reports. In a job, its trace is in the pod's log.")
        result, is_false = None, False
    if is_false:
        answer = result if isinstance(result, tuple) else False
        return failed(f"it returned {answer}", "fix what the check looks for. An exception would say more.")
    if texts := [str(warning.message) for warning in caught if warning.category in (UserWarning, RuntimeWarning)]:
        return warned("; ".join(texts))
    return passed("it raised nothing")
