"""The rank's side of the Workload seam: how a task is run, and what the features are told of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..protocol.failure import Failure
from ..protocol.messages import HeldOutputs, ReturnedFiles


@dataclass
class Execution:
    """How the task ended in this rank."""

    finished: bool = False
    owes_outputs: bool = False
    """Whether its function was called, and declares any."""
    outputs: HeldOutputs | None = None
    files: ReturnedFiles | None = None
    error: BaseException | None = None
    error_document: Failure | None = None
    """The error as a plain task would have stored it."""


@dataclass(frozen=True)
class RankHooks:
    function_ended: Callable[[], None]
    failed: Callable[[BaseException | None, bool], None]
    """Gets the error, and whether it is restarted."""


class TaskRun(Protocol):
    """It is made first in a rank, while the environment is still the one that the process was started with."""

    def run(self, on_function_end: Callable[[], None]) -> Execution:
        """Holds the outputs back from the engine, and stores no error."""

    def as_plain_task(self, error: BaseException) -> Failure:
        """What the engine would have stored, had the task's function raised `error`.

        It is `restartable` if the error asks for another try.
        """

    def exit_handlers_ended(self) -> None: ...
