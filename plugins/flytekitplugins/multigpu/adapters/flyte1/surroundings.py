"""flytekit's folders in a rank, and the moment at which it loads the task."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flytekit import FlyteContext
from flytekit.bin import entrypoint

from ...protocol.rank_messages import RankAssignment
from ...system import child, round_folders
from ..shared import surroundings
from . import folders


def install(assignment: RankAssignment, channel: child.Channel) -> None:
    """Called first in a rank, while its environment is still the one that it was started with."""
    while_loading = surroundings.install(assignment, channel)
    for folder in folders.of_import():
        round_folders.register(Path(assignment.pod_directory), folder)
    dispatch = entrypoint._dispatch_execute

    def dispatch_in_surroundings(ctx: FlyteContext, load_task: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        def load() -> Any:
            with while_loading():
                task = load_task()
            if _asks_for_fork(task):
                _share_working_directory(ctx, assignment)
            return task

        for folder in folders.of_execution(ctx):
            round_folders.register(Path(assignment.pod_directory), folder)
        return dispatch(ctx, load, *args, **kwargs)

    entrypoint._dispatch_execute = dispatch_in_surroundings


def _asks_for_fork(task: Any) -> bool:
    mapped = getattr(task, "python_function_task", task)
    return getattr(getattr(mapped, "task_config", None), "start_method", None) == "fork"


def _share_working_directory(ctx: FlyteContext, assignment: RankAssignment) -> None:
    """The stock plugin's forked ranks inherit one context."""
    shared = Path(assignment.directory).with_name("working-directory")
    shared.mkdir(exist_ok=True)
    ctx.user_space_params._working_directory = str(shared)
