"""One process, with nobody to meet."""

from __future__ import annotations

from collections.abc import Mapping

from ..agent.context import Pod
from ..agent.launcher import RankLauncher
from ..protocol.messages import Open, Rendezvous, Start
from ..settings.platform import Settings


class SingleLauncher(RankLauncher):
    def pod_environment(self, settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
        return {}

    async def open(self, pod: Pod, request: Open) -> Rendezvous:
        return Rendezvous()

    def rank_environment(self, pod: Pod, start: Start, rank: int) -> dict[str, str]:
        return {}
