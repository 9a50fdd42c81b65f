"""Whether the caller of a local run is looking into the task, with tools that see only their own process."""

from __future__ import annotations

import gc
import sys

_DEBUGGERS = ("bdb", "pydevd", "_pydevd", "debugpy")


def tool_in_use() -> str | None:
    return "a debugger" if _is_debugged() else "mock.patch" if _is_patched() else None


def _is_debugged() -> bool:
    tracer = sys.gettrace()
    module = getattr(tracer, "__module__", None) or ""
    monitoring = getattr(sys, "monitoring", None)
    return module.startswith(_DEBUGGERS) or bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))


def _is_patched() -> bool:
    """`unittest.mock` keeps no list of the patches in force, but each holds the object that it has replaced."""
    patch = getattr(sys.modules.get("unittest.mock"), "_patch", None)
    return patch is not None and any(
        type(each) is patch and "temp_original" in vars(each) for each in gc.get_referrers(patch)
    )
