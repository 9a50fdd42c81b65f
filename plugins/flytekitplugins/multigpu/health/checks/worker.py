"""The process in which checks run."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...protocol import wire
from ...protocol.workload import workload
from ...system import child
from ...system.wording import describe_error
from ..core.messages import Finding
from . import stand_in
from .base import Context, failed, skipped, warned
from .catalogue import BY_NAME, CheckSpec

# An image need not have these.
_OPTIONAL_PACKAGES = ("pynvml", "torch", "horovod")
_TRACE_FRAMES = 5


@dataclass(frozen=True)
class RunChecks(wire.Message):
    """Each is answered by `CheckBegan` once it is loaded, and then by a `Finding`."""

    checks: tuple[CheckSpec, ...]
    context: Context
    task_command: tuple[str, ...] = ()


@dataclass(frozen=True)
class CheckBegan(wire.Message):
    pass


def run_built_in(name: str, context: Context) -> Finding:
    try:
        finding: Finding = importlib.import_module(BY_NAME[name].module).check(context)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL_PACKAGES:
            finding = skipped(f"{error.name} is not installed")
        else:
            finding = warned(f"it could not be carried out: {_with_trace(error)}")
    return replace(finding, check=name)


def _with_trace(error: BaseException) -> str:
    return "".join([describe_error(error), "\n", *traceback.format_tb(error.__traceback__, -_TRACE_FRAMES)]).rstrip()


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
                print(_with_trace(error), file=sys.stderr)
                remedy = "correct the check's name, or what keeps its module from being imported."
                channel.send(failed(f"it cannot be loaded: {describe_error(error)}", remedy))
                continue
            channel.send(CheckBegan())
            channel.send(run())
        while True:
            signal.pause()


def _load(check: CheckSpec, request: RunChecks, stack: contextlib.ExitStack) -> Callable[[], Finding]:
    if check.kind == "built-in":
        return functools.partial(run_built_in, check.name, request.context)
    from . import custom

    def importing() -> custom.Function:
        if check.kind == "platform":
            return custom.from_path(check.name)
        return workload().load_checks(request.task_command, stack)[check.name]

    return functools.partial(custom.run, stand_in.load(importing, request.context))
