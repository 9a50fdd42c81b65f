"""Gives the task's code what it would find around it without this package."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import psutil

from ... import supervisor
from ...early_variables.core.messages import ImportedUnder
from ...early_variables.rank import watch
from ...hangs.core.rank_messages import DOORBELL, STACK_SIGNAL
from ...protocol.rank_messages import EXCEPTIONS_VARIABLE, RankAssignment
from ...rank import debugger, local_exception
from ...system import caller, child


def install(assignment: RankAssignment, channel: child.Channel) -> Callable[[], AbstractContextManager[object]]:
    """Called first in a rank, while its environment is still the one that it was started with.

    Returns the context in which to load the task.
    """
    start_again = _prepare_second_start(assignment, channel)
    is_local = EXCEPTIONS_VARIABLE in os.environ
    local_exception.forget_earlier(assignment)
    if is_local:
        debugger.install()
    if supervisor.is_guard():
        _hide_own_buffering()
    # One process imports no library early, and a copy of the caller cannot be made again.
    if assignment.launcher != "single" and caller.COPY_VARIABLE not in os.environ:
        watch.expect_scripts(start_again)
    # For one process no library is imported early, and a local run has its caller's variables.
    if assignment.launcher == "single" or is_local:
        return contextlib.nullcontext
    return lambda: watch.while_task_loads(start_again, lambda variables: channel.send(ImportedUnder(variables)))


def _prepare_second_start(assignment: RankAssignment, channel: child.Channel) -> watch.StartAgain:
    environment, directory = dict(os.environ), os.getcwd()

    def start_again(variables: list[str], added: Mapping[str, str]) -> None:
        print(f"Starting afresh, so that torch and NumPy see {', '.join(variables)}.", file=sys.stderr, flush=True)
        os.chdir(directory)
        Path(assignment.directory, DOORBELL).unlink(missing_ok=True)
        signal.signal(STACK_SIGNAL, signal.SIG_IGN)  # Until its handler is back, it would kill the rank.
        channel.start_again({**environment, **added}, assignment)

    return start_again


def _hide_own_buffering() -> None:
    """This process stays unbuffered, for its last output. Its children buffer as they would without the guard."""
    with contextlib.suppress(psutil.Error):
        if "PYTHONUNBUFFERED" not in psutil.Process(os.getppid()).environ():
            os.environ.pop("PYTHONUNBUFFERED", None)
