"""The Workload seam: all that the core needs of the workflow engine's SDK, in whichever process."""

from __future__ import annotations

import abc
import contextlib
import importlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .messages import Verdict

# By name, so that the core imports no adapter.
_CHOOSER = "flytekitplugins.multigpu.adapters.workloads"


@dataclass(frozen=True)
class TaskUse:
    """Which task runs, and as which call of which workflow. Each is empty where unknown."""

    task: str = ""
    workflow: str = ""
    node: str = ""


class CheckpointPrefixes(NamedTuple):
    current: str
    previous: str | None
    output_prefix: str | None
    item: str = ""
    """Which item of a map task this is."""
    use: TaskUse = TaskUse()
    resume_from: str = ""


class Spelling(NamedTuple):
    """How a task's author writes each setting that a remedy names."""

    memory: str
    shared_memory_on: str
    shared_memory_size: str
    variables: str


class Workload(abc.ABC):
    """Importing an implementation loads no SDK, because the agent does that. Its methods load it as they need it."""

    rank_entry: ClassVar[str]
    """The module whose `main(channel)` runs a rank, through `rank.entry.run`."""
    task_server_entry: ClassVar[str]
    """The module whose `main(channel)` loads the task once, and forks a pod's ranks."""
    deck_name: ClassVar[str]
    """The page in the output prefix that the engine's console shows."""
    package: ClassVar[str]
    """The SDK's distribution."""
    spelling: ClassVar[Spelling]

    @abc.abstractmethod
    def names(self) -> tuple[str, str]:
        """The running task's and its execution's. Empty where unknown."""

    @abc.abstractmethod
    def running_function(self) -> Callable[..., object] | None:
        """The function of the innermost task that this thread runs, if any."""

    def local_path(self, value: object) -> str | None:
        """Where a file or directory of the SDK's that is not path-like is on this machine, once it is fetched."""
        return None

    @abc.abstractmethod
    def publish(self, output_prefix: str, verdict: Verdict, closing: str = "") -> None:
        """Writes the file that the engine reads, in place of a withdrawn verdict's. Raises StoreError.

        Any pod may, any number of times. An error ends with `closing`, and is written again if it lacks that.
        """

    @abc.abstractmethod
    def withdraw(self, output_prefix: str) -> bool:
        """Removes the file of a failure, and returns whether there was one. Raises StoreError."""

    @abc.abstractmethod
    def store_settings(self) -> Hashable:
        """Loads the SDK. Connections to the blob store are kept for as long as this stays equal."""

    @abc.abstractmethod
    def filesystem(self, uri: str, *, anonymous: bool) -> Any:
        """A new fsspec file system, with the platform's endpoint and credentials."""

    @abc.abstractmethod
    def checkpoint_prefixes(self) -> CheckpointPrefixes | None:
        """Of the task that runs in this process, where there is no agent."""

    @abc.abstractmethod
    def recoverable_error(self, text: str) -> Exception: ...

    @abc.abstractmethod
    def load_checks(self, command: Sequence[str], stack: contextlib.ExitStack) -> dict[str, Callable[[], object]]:
        """The task's own health checks by name, in a context that lasts as long as `stack`, so that secrets work."""

    @abc.abstractmethod
    def has_statsd(self) -> bool: ...

    @abc.abstractmethod
    def statsd(self, name: Callable[[str, str], str]) -> Any:
        """A client whose prefix is `name(project, domain)`."""

    @abc.abstractmethod
    def reseed(self) -> None:
        """Called in each fork of the fork server."""


def workload() -> Workload:
    found: Workload = importlib.import_module(_CHOOSER).current()
    return found
