"""The process in which checks run."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace

from .. import child, wire
from ..gang.health import Finding
from .base import Context, describe, skipped, warned
from .catalogue import Check


@dataclass(frozen=True)
class RunChecks(wire.Message):
    """Each is answered by `CheckBegan` once it is loaded, and then by a `Finding`."""

    checks: tuple[Check, ...]
    context: Context
    task_command: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckBegan(wire.Message):
    pass


def run_built_in(name: str, context: Context) -> Finding:
    try:
        finding: Finding = importlib.import_module(f"{__package__}.{name.replace('-', '_')}").check(context)
    except Exception as error:
        finding = skipped(f"it cannot run here ({describe(error)})")
    return replace(finding, check=name)


def main(channel: child.Channel) -> None:
    faulthandler.enable()
    # What a check starts stays below this process, which in turn stays until the agent kills the whole tree.
    child.prctl(child.PR_SET_CHILD_SUBREAPER, 1)
    request = channel.receive(RunChecks)
    with contextlib.ExitStack() as stack:
        for check in request.checks:
            try:
                run = _load(check, request, stack)
            except BaseException as error:
                channel.send(warned(f"it did not run, because it cannot be loaded: {describe(error)}"))
                continue
            channel.send(CheckBegan())
            channel.send(run())
        while True:
            signal.pause()


def _load(check: Check, request: RunChecks, stack: contextlib.ExitStack) -> Callable[[], Finding]:
    if check.kind == "built-in":
        return functools.partial(run_built_in, check.name, request.context)
    from . import custom

    if check.kind == "platform":
        return functools.partial(custom.run, custom.from_path(check.name))
    return functools.partial(custom.run, custom.from_task(check.name, request.task_command, stack))
