"""A Flyte 2 task in a drill."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ..adapters.flyte2 import internals
from ..adapters.flyte2.workload import Flyte2
from ..settings.job import JobRequest
from ..tasks.flyte2.local import LocalJob
from .task import DrilledTask, DrillError, input_values


class Flyte2Task(DrilledTask):
    deck_name = Flyte2.deck_name
    retries_in_attempt = True

    def __init__(self, task: Any, pairs: Sequence[str]) -> None:
        self.job, self.environment, self.retries = task.job, task.env_vars or {}, task.retries.count
        self._task = task
        declared = task.native_interface.inputs
        optional = [name for name, (_, default) in declared.items() if default is not inspect.Parameter.empty]
        values = input_values(pairs, declared, optional, lambda name, text: internals.typed_in(declared[name][0], text))
        try:
            self._inputs = asyncio.run(internals.serialized_inputs(task, **values))
        except Exception as error:
            raise DrillError(f"The inputs do not fit the task: {error}") from error

    def agents(self, job: JobRequest, directory: Path, prefix: Path, previous: Path | None, log: IO[str]) -> LocalJob:
        return LocalJob(
            self._task, job, self._inputs, directory, prefix, raw_data=str(prefix), previous=previous, log=log
        )
