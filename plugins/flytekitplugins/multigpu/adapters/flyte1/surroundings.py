"""Gives the task's code what it would find around it without this package."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
from flytekit import FlyteContext
from flytekit.bin import entrypoint

from ... import supervisor
from ...early_variables.core.messages import ImportedUnder
from ...early_variables.rank import watch
from ...hangs.core.rank_messages import DOORBELL, STACK_SIGNAL
from ...protocol.rank_messages import EXCEPTIONS_VARIABLE, RankAssignment
from ...rank import debugger, local_exception
from ...system import caller, child, round_folders
from . import folders


def install(assignment: RankAssignment, channel: child.Channel) -> None:
    """Called first in a rank, while its environment is still the one that it was started with."""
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
    for folder in folders.of_import():
        round_folders.register(Path(assignment.pod_directory), folder)
    dispatch = entrypoint._dispatch_execute

    def dispatch_in_surroundings(ctx: FlyteContext, load_task: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        def load() -> Any:
            with contextlib.ExitStack() as stack:
                # For one process no library is imported early, and a local run has its caller's variables.
                if assignment.launcher != "single" and not is_local:
                    stack.enter_context(watch.while_task_loads(start_again, lambda v: channel.send(ImportedUnder(v))))
                task = load_task()
            if _asks_for_fork(task):
                _share_working_directory(ctx, assignment)
            return task

        for folder in folders.of_execution(ctx):
            round_folders.register(Path(assignment.pod_directory), folder)
        return dispatch(ctx, load, *args, **kwargs)

    entrypoint._dispatch_execute = dispatch_in_surroundings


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


def _asks_for_fork(task: Any) -> bool:
    mapped = getattr(task, "python_function_task", task)
    return getattr(getattr(mapped, "task_config", None), "start_method", None) == "fork"


def _share_working_directory(ctx: FlyteContext, assignment: RankAssignment) -> None:
    """The stock plugin's forked ranks inherit one context."""
    shared = Path(assignment.directory).with_name("working-directory")
    shared.mkdir(exist_ok=True)
    ctx.user_space_params._working_directory = str(shared)
