"""Learns the early variables that the task's code computes, so that the ranks of a restart can be forked."""

from __future__ import annotations

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...protocol.messages import Start
from ...protocol.wire import Message
from ...system.logs import log
from ..core import names
from ..core.messages import ImportedUnder


class EarlyVariables(Service):
    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._reports: list[dict[str, str]] = []
        self._ranks = 0
        self._has_learnt = False

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        self._reports, self._ranks = [], len(ranks)

    def from_rank(self, rank: Rank, message: Message) -> None:
        if not isinstance(message, ImportedUnder) or self._has_learnt:
            return
        spawner, variables = self.pod.spawner, message.variables
        present = names.among(spawner.environment)
        self._reports.append(variables)
        if variables != present:
            spawner.lacks_early_variables = True
        if self._reports.count(variables) < self._ranks:  # One fork server cannot serve values that differ by rank.
            return
        self._has_learnt = True
        if variables == present:
            spawner.lacks_early_variables = False
        elif self.pod.settings.max_restarts and not self.pod.code_needs_fresh_process:
            self.pod.background(self._replace_fork_server(present, variables))

    async def _replace_fork_server(self, old: dict[str, str], new: dict[str, str]) -> None:
        spawner = self.pod.spawner
        others = {name: value for name, value in spawner.environment.items() if name not in old}
        await spawner.warm_up(spawner.modules, {**others, **new})
        spawner.lacks_early_variables = False
        log.info(f"Ranks can be forked from now on, with the task's own {', '.join(sorted(new))}.")
