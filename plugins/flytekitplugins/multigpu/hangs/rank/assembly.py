"""Puts the watching of a rank together."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import wrapt

from ...protocol.rank_messages import RankAssignment
from ...sections import DIRECTORY_VARIABLE, SECTIONS
from ...system.child import Channel
from . import answers, horovod_hooks, stack_of_main, stacks, torch_hooks
from .progress import Progress
from .reporter import Reporter


def install(assignment: RankAssignment, channel: Channel) -> Callable[[], None]:
    """Returns what to call when the task's function has ended."""
    directory = Path(assignment.directory)
    (directory / SECTIONS).mkdir(exist_ok=True)
    os.environ[DIRECTORY_VARIABLE] = str(directory / SECTIONS)
    stacks.install(assignment.directory)
    stack_of_main.install(assignment.directory)
    answers.install(assignment.directory)
    progress = Progress(assignment, channel)
    # A single process is in no group of ours, whatever groups its code makes.
    if assignment.launcher != "single":
        hooks = {**torch_hooks.hooks(progress), **horovod_hooks.hooks(progress)}
        for module, hook in hooks.items():
            wrapt.register_post_import_hook(progress.optional(f"watch {module}", hook), module)
    reporter = Reporter(progress, channel, directory)
    reporter.start()
    return reporter.task_returned
