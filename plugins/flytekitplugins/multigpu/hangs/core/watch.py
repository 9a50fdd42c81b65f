"""Watches one round. Heartbeats can suggest a hang; only fresh rank states from every pod can confirm it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from ...protocol.actions import Action, Log, Send, Stalled
from ...protocol.failure import Failure
from ...protocol.messages import PodAssignment, RoundFailed
from ...protocol.wire import Message
from ...settings.platform import Settings
from ...settings.values import format_duration
from .analysis import HangFinding, assess
from .reports import (
    Overview,
    OverviewWanted,
    RankState,
    RankStatesReply,
    RankStatesRequest,
    StackGroup,
    StallHeartbeat,
    settle_time,
)
from .wording import Scene

# For `total` and for an overview, which go ahead without a pod that is slow. A hang verdict waits for every pod.
SHORT_REPLY_TIMEOUT = 5.0
_REPLY_TIMEOUT = 60.0
# An analysis of this many ranks each second takes a few per cent of a core.
_RANKS_PER_SECOND = 1500


@dataclass
class _StatesRequest:
    number: int
    began: float
    unheard: set[int]
    stacks: list[StackGroup] = field(default_factory=list)


class HangWatch:
    """In the lead's coordinator: decides when a round has hung.

    Lives from the start of a round's ranks until the round fails or is told to stop.
    """

    def __init__(
        self, settings: Settings, round: int, assignments: tuple[PodAssignment, ...], now: float, total_at: float
    ) -> None:
        self._settings = settings
        self._round = round
        self._assignments = {assignment.index: assignment for assignment in assignments}
        self._total_deadline = total_at
        self._settle = settle_time(settings.timeouts)
        self._states = [RankState(rank) for assignment in assignments for rank in assignment.ranks]
        self._reported_at = dict.fromkeys(self._assignments, now)
        self._request: _StatesRequest | None = None
        self._requests = 0
        self._next_look = now
        self._askers: set[int] = set()
        self._told: set[tuple[str, bool]] = set()
        self.failure: Failure | None = None
        """Setting this ends the round."""
        self.missed: tuple[int, ...] = ()
        """The ranks that others were last seen to wait for."""
        self.collectives = 0
        """How far the round got. A failure that repeats no further on is not restarted."""

    def handle(self, now: float, index: int, message: Message) -> list[Action]:
        """Sees every message from every pod."""
        if isinstance(message, StallHeartbeat | RankStatesReply) and message.round == self._round:
            self._record(now, index, message.states)
        if isinstance(message, RankStatesReply) and (request := self._request):
            if (message.round, message.number) == (self._round, request.number) and index in request.unheard:
                request.unheard.remove(index)
                request.stacks += (stack for stack in message.stacks if self._are_on(index, stack.ranks))
                return [] if request.unheard else self._conclude(now, request)
        elif isinstance(message, OverviewWanted):
            self._askers.add(index)
            return self._request_states(now)
        elif isinstance(message, RoundFailed) and message.round == self._round:
            rank = message.failure.rank
            if rank is not None and self._are_on(index, (rank,)) and message.failure.role == "cause":
                self.collectives = self._states[rank].collectives
        return []

    def tick(self, now: float) -> list[Action]:
        if request := self._request:
            timeout = SHORT_REPLY_TIMEOUT if self._askers or now >= self._total_deadline else _REPLY_TIMEOUT
            return self._conclude(now, request) if now - request.began >= timeout else []
        if now >= self._total_deadline:
            return self._request_states(now)
        if now < self._next_look:
            return []
        finding = self._assess(self._expected_at(now))
        self.missed = finding.culprits if finding and finding.cause in ("absent", "working") else ()
        self._next_look = now + min(len(self._states) / _RANKS_PER_SECOND, self._time_to_next_mark(finding))
        if finding is None or not finding.worrying:
            # Work that comes and goes must not make one long wait look like many.
            if finding is None or max(finding.lasted, finding.waited) < finding.warn_at:
                self._told.clear()
            return []
        return self._request_states(now) if self._news(finding) else []

    def _assess(self, states: list[RankState]) -> HangFinding | None:
        return assess(states, self._settings.timeouts, self._settings.job.timeouts.explicit())

    def _time_to_next_mark(self, finding: HangFinding | None) -> float:
        if finding is None or finding.overdue:
            return math.inf
        return (finding.timeout if finding.worrying else finding.warn_at) - finding.lasted

    def _are_on(self, index: int, ranks: tuple[int, ...]) -> bool:
        return index in self._assignments and all(rank in self._assignments[index].ranks for rank in ranks)

    def _record(self, now: float, index: int, states: tuple[RankState, ...]) -> None:
        if index in self._assignments and [state.rank for state in states] == list(self._assignments[index].ranks):
            self._states[states[0].rank : states[-1].rank + 1] = states
            self._reported_at[index] = now
            self.collectives = max(self.collectives, *(state.collectives for state in states))

    def _expected_at(self, now: float) -> list[RankState]:
        """The states as they would be now, if nothing had changed since they were reported."""
        return [
            self._aged(self._states[rank], now - self._reported_at[index])
            for index, assignment in self._assignments.items()
            for rank in assignment.ranks
        ]

    def _aged(self, state: RankState, by: float) -> RankState:
        # A pod speaks up when a rank stops moving, so its silence means that the rank still moves.
        stalled = by if state.still >= self._settle or state.section else 0.0
        if not stalled and min(state.since_section, state.since_lone_work) == math.inf:
            return state
        section = state.section and replace(state.section, age=state.section.age + by)
        return replace(
            state,
            still=state.still + stalled,
            quiet=state.quiet + stalled,
            side_still=state.side_still + stalled,
            since_lone_work=state.since_lone_work + by,
            since_section=state.since_section + by,
            section=section,
        )

    def _news(self, finding: HangFinding) -> bool:
        return finding.worrying and (finding.timeout_name, finding.overdue) not in self._told

    def _request_states(self, now: float) -> list[Action]:
        if self._request:
            return []
        self._requests += 1
        self._request = _StatesRequest(self._requests, now, set(self._assignments))
        return [Send(index, RankStatesRequest(self._round, self._requests)) for index in self._assignments]

    def _conclude(self, now: float, request: _StatesRequest) -> list[Action]:
        self._request = None
        timeouts = self._settings.timeouts
        scene = Scene(tuple(self._assignments.values()), self._states, request.stacks, request.unheard)
        actions: list[Action] = [Send(index, Overview(scene.overview())) for index in sorted(self._askers)]
        self._askers.clear()
        finding = None if request.unheard else self._assess(self._states)
        if finding and finding.overdue and self._news(finding):
            lasted = max(finding.lasted, finding.waited)
            actions.append(Stalled(scene.failure(finding), finding.culprits, finding.waiters, lasted))
        if finding and finding.overdue and not self._settings.report_only:
            self.failure = scene.failure(finding)
            self.collectives = max(state.collectives for state in self._states)
        elif now >= self._total_deadline:
            self.failure = scene.task_timeout(timeouts.total, finding)
        elif finding and self._news(finding):
            self._told.add((finding.timeout_name, finding.overdue))
            actions.append(Log(f"{self._outlook(finding)}\n{scene.failure(finding).text()}", warning=True))
        return actions

    def _outlook(self, finding: HangFinding) -> str:
        if self._settings.report_only:
            return f"{'A hang' if finding.overdue else 'Possible hang'}. report_only is set, so the ranks go on."
        if finding.timeout == math.inf:
            return "Possible hang. It has no limit, so the ranks go on."
        left = format_duration(finding.timeout - finding.lasted)
        return f"Possible hang. Unless it ends, the ranks are stopped in {left}."
