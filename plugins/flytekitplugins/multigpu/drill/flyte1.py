"""A flytekit task in a drill."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import IO

from flytekit import FlyteContextManager

from ..adapters.flyte1.workload import Flyte1
from ..settings.job import JobRequest
from ..tasks.local import LocalJob
from ..tasks.supervised import SupervisedTask
from . import inputs
from .task import DrilledTask


class Flyte1Task(DrilledTask):
    deck_name = Flyte1.deck_name
    retries_in_attempt = False

    def __init__(self, task: SupervisedTask, pairs: Sequence[str]) -> None:
        self.job, self.environment, self.retries = task.job, task.environment or {}, task.metadata.retries
        self._task = task
        self._inputs = inputs.parse(task, pairs)

    def agents(self, job: JobRequest, directory: Path, prefix: Path, previous: Path | None, log: IO[str]) -> LocalJob:
        task, context = self._task, FlyteContextManager.current_context()
        return LocalJob(
            task, job, task.launcher_command(), context, self._inputs, directory, prefix, previous=previous, log=log
        )
