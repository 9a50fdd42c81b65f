"""The little that differs between torch, Horovod and a single process."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import ClassVar

from ..protocol.messages import Open, Rendezvous, Start
from ..settings.platform import Settings
from .context import Pod


class RankLauncher(abc.ABC):
    required_packages: ClassVar[Mapping[str, str]] = {}
    """Each with what to do if it is missing."""
    preloaded_modules: ClassVar[tuple[str, ...]] = ()
    task_modules: ClassVar[tuple[str, ...]] = ()
    """What loading the task will import from this package."""

    @abc.abstractmethod
    def pod_environment(self, settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
        """Variables that libraries read when they are imported, and so must be set before the fork server starts."""

    @abc.abstractmethod
    async def open(self, pod: Pod, request: Open) -> Rendezvous:
        """Starts the round's meeting point, which the sweep at the round's end takes down. Raises Failed."""

    @abc.abstractmethod
    def rank_environment(self, pod: Pod, start: Start, rank: int) -> dict[str, str]: ...
