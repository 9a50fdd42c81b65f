"""Tells the lead what the report needs to know of this pod's ranks."""

from __future__ import annotations

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...hangs.core.rank_messages import GroupJoined, RankStatus, ReporterStarted
from ...protocol.messages import Start, Stop
from ...protocol.rank_messages import CredentialsSet
from ...protocol.wire import Message
from ...redaction import remember
from ..core.messages import LastOutput, Pace, RanksRunning
from ..core.stragglers import WaitCount
from .recorder import Recorder
from .safety import harmless

_BEATS_PER_PACE = 20


class Reporting(Service):
    """In the agent: tells the lead when this pod's ranks run, how often they wait, and what a failed one printed."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        pod.listener = self._recorder = Recorder(pod)
        self._round = -1
        self._ranks: dict[int, Rank] = {}
        self._wait_counts: dict[int, WaitCount] = {}
        self._not_running: set[int] = set()
        self._sign_of_running = ReporterStarted if pod.settings.job.launcher == "single" else GroupJoined
        self._failed_rank: int | None = None
        self._beats = 0

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        self._round, self._failed_rank = start.round, None
        self._ranks = {rank.number: rank for rank in ranks}
        self._wait_counts = {rank.number: WaitCount() for rank in ranks}
        self._not_running = set(self._ranks)

    @harmless
    def from_rank(self, rank: Rank, message: Message) -> None:
        if isinstance(message, CredentialsSet):
            remember(message.values)
        if self._ranks.get(rank.number) is not rank:
            return
        if isinstance(message, RankStatus) and message.waiting is not None:
            self._wait_counts[rank.number].add(message.moves, message.waiting)
        elif isinstance(message, self._sign_of_running) and rank.number in self._not_running:
            self._not_running.remove(rank.number)
            if not self._not_running:
                self.pod.send(RanksRunning(self._round))

    def from_coordinator(self, message: Message) -> None:
        if isinstance(message, Stop):
            self._failed_rank = message.failed_rank

    @harmless
    def beat(self) -> None:
        self._recorder.beat()
        self._beats += 1
        if self._beats % _BEATS_PER_PACE == 0 and any(wait_count.looks for wait_count in self._wait_counts.values()):
            looks, waits = zip(*(wait_count.take() for wait_count in self._wait_counts.values()), strict=True)
            self.pod.send(Pace(self._round, looks, waits))

    async def round_ended(self, deadline: float) -> None:
        ranks, self._ranks, self._wait_counts = self._ranks, {}, {}
        if self._failed_rank in ranks and (worker := ranks[self._failed_rank].worker):
            self.pod.send(LastOutput(self._round, await worker.output_tail()))
