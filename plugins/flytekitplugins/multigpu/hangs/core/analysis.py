"""From the ranks' states to the limit that is nearest to running out, and who is to blame for it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ...settings.timeouts import Limits
from .reports import RankState, Wait, unpack_ranks

Cause = Literal["absent", "working", "mismatch", "network", "idle", "section"]
LimitName = Literal["startup", "hang", "collective", "idle", "section"]

_WARNING_WITHOUT_LIMIT = 900.0
# So that the error is a diagnosis, and not a bystander's timeout.
_AHEAD_OF_TORCH = 10.0


@dataclass(frozen=True)
class Finding:
    limit_name: LimitName
    limit: float
    lasted: float
    """What counts against the limit."""
    warn_at: float
    cause: Cause
    culprits: tuple[int, ...]
    waiters: tuple[int, ...] = ()
    wait: Wait | None = None
    waited: float = 0.0
    section_rank: int | None = None

    @property
    def overdue(self) -> bool:
        return self.lasted >= self.limit

    @property
    def worrying(self) -> bool:
        return self.lasted >= self.warn_at


@dataclass(eq=False)
class _Meeting:
    """The ranks that wait in one group, or for one transfer."""

    waits: dict[int, Wait] = field(default_factory=dict)
    blockers: list[int] = field(default_factory=list)
    waited: float = 0.0
    quiet: float = math.inf
    """Seconds since any rank that it depends on, however indirectly, did anything."""

    @property
    def first(self) -> Wait:
        return min(self.waits.values(), key=lambda wait: wait.number)

    @property
    def may_be_queued(self) -> list[int]:
        """With nobody missing, the members on whose GPU it may stand in line behind another group's operation."""
        return [] if self.blockers else [rank for rank, wait in self.waits.items() if wait.spins == "gpu"]


def assess(states: Sequence[RankState], limits: Limits) -> Finding | None:
    """`states` is indexed by rank. Takes time in proportion to the ranks and the members of the groups they wait in."""
    if all(state.condition == "finished" for state in states):
        return None
    return _Analysis(states, limits).finding()


class _Analysis:
    def __init__(self, states: Sequence[RankState], limits: Limits) -> None:
        self._states = states
        self._limits = limits
        self._since_section = min((s.since_section for s in states if not s.section), default=math.inf)
        self._since_lone_work = min(state.since_lone_work for state in states)
        self._meetings_of: dict[int, list[_Meeting]] = defaultdict(list)
        self._meetings = self._gather()
        self._spread_activity()

    def finding(self) -> Finding:
        ordinary = self._among_waits() if self._meetings else self._idleness()
        return self._under_section(ordinary) or ordinary

    def _gather(self) -> list[_Meeting]:
        meetings: dict[tuple[str, ...], _Meeting] = defaultdict(_Meeting)
        for state in self._states:
            for wait in state.waits:
                meeting = meetings[wait.kind, wait.group, wait.members, wait.operation * (wait.kind == "call")]
                if state.rank not in meeting.waits:
                    meeting.waits[state.rank] = wait
                    meeting.waited = max(meeting.waited, min(state.still, self._since_section))
                    self._meetings_of[state.rank].append(meeting)
        everyone = range(len(self._states))
        for (_, _, packed, _), meeting in meetings.items():
            members = unpack_ranks(packed) if packed else everyone
            meeting.blockers = [rank for rank in members if rank not in meeting.waits and rank in everyone]
        return list(meetings.values())

    def _spread_activity(self) -> None:
        """From the most recently active rank down, so that each meeting is reached once."""
        blocked_by: dict[int, list[_Meeting]] = defaultdict(list)
        sources = [(self._since_lone_work, [meeting for meeting in self._meetings if meeting.blockers])]
        for meeting in self._meetings:
            sources.append((min(self._quiet_in(wait, rank) for rank, wait in meeting.waits.items()), [meeting]))
            for rank in meeting.blockers:
                blocked_by[rank].append(meeting)
        sources += [(self._states[rank].quiet, list(meetings)) for rank, meetings in blocked_by.items()]
        for meeting in self._meetings:
            for rank in meeting.may_be_queued:
                blocked_by[rank].append(meeting)
        for quiet, reached in sorted(sources, key=lambda source: source[0]):
            while reached:
                if (meeting := reached.pop()).quiet > quiet:
                    meeting.quiet = quiet
                    for rank in meeting.waits:
                        reached += blocked_by.pop(rank, ())
        for meeting in self._meetings:
            meeting.quiet = min(meeting.quiet, meeting.waited)

    def _quiet_in(self, wait: Wait, rank: int) -> float:
        """A waiter's own work counts if the wait need not block it, as one on a GPU does not."""
        state = self._states[rank]
        return state.quiet if state.runs_on or wait.spins == "gpu" else state.still

    def _among_waits(self) -> Finding:
        def urgency(candidate: tuple[LimitName, float, float, _Meeting]) -> tuple[bool, bool, bool, float]:
            name, limit, lasted, _ = candidate
            # A hang can be cured by a restart, so it wins when both limits have run out.
            return lasted >= limit, lasted >= limit and name == "hang", lasted >= self._warn_at(limit), lasted - limit

        name, limit, lasted, meeting = max(self._candidates(), key=urgency)
        cause, culprits, blocked = self._blame(meeting)
        waiters = tuple(rank for rank in self._meetings_of if rank not in culprits or cause == "network")
        return Finding(
            name,
            limit,
            lasted,
            self._warn_at(limit),
            cause,
            tuple(sorted(culprits)),
            tuple(sorted(waiters)),
            blocked.first,
            meeting.waited,
        )

    def _warn_at(self, limit: float) -> float:
        return min(limit / 2, self._limits.hang, _WARNING_WITHOUT_LIMIT)

    def _candidates(self) -> Iterator[tuple[LimitName, float, float, _Meeting]]:
        limits = self._limits
        unjoined = {s.rank for s in self._states if not s.joined and s.condition != "finished"}
        gone = {s.rank for s in self._states if s.condition == "finished"}
        for meeting in self._meetings:
            joining = meeting.first.kind == "join" and gone.isdisjoint(meeting.blockers)
            if joining or (unjoined and self._depends_on(meeting, unjoined)):
                head_start = max(0.0, limits.startup - limits.hang)
                yield "startup", limits.startup, min(meeting.waited, meeting.quiet + head_start), meeting
                yield "startup", max(limits.startup, limits.collective), meeting.waited, meeting
                continue
            yield "hang", limits.hang, meeting.quiet, meeting
            # With equal limits, the moment that it takes to see idleness must not turn a hang into the other kind.
            if self._is_active(meeting) or limits.hang > limits.collective:
                limit, waited = min(self._patience(meeting), key=lambda each: each[0] - each[1])
                yield "collective", limit, waited, meeting

    def _patience(self, meeting: _Meeting) -> Iterator[tuple[float, float]]:
        for rank, wait in meeting.waits.items():
            limit = max(self._limits.collective, wait.allowance - _AHEAD_OF_TORCH)
            yield limit, min(self._states[rank].still, self._since_section)

    def _depends_on(self, meeting: _Meeting, ranks: set[int]) -> bool:
        """NCCL forms its groups lazily, so a rank that is yet to join may be missed in a first collective."""
        return not ranks.isdisjoint(meeting.blockers) or meeting.first.number <= 1

    def _is_active(self, meeting: _Meeting) -> bool:
        return meeting.quiet < min(meeting.waited, self._limits.hang) / 2

    def _absent(self, meeting: _Meeting) -> list[int]:
        """Leaves out members that did their part and went on, as the root of a broadcast does."""
        first = meeting.first
        behind = [
            rank
            for rank in meeting.blockers
            if self._states[rank].entered.get(first.group, 0) < first.number
            or self._states[rank].condition in ("stopped", "silent")
        ]
        return behind or meeting.blockers

    def _blame(self, start: _Meeting) -> tuple[Cause, set[int], _Meeting]:
        """Follows who waits for whom. Returns the culprits, and a meeting at which one of them is missed."""
        reached, seen = [start], {start}
        missed_at: dict[int, _Meeting] = {}
        for meeting in reached:
            absent = self._absent(meeting)
            missed_at.update({rank: meeting for rank in absent if rank not in missed_at})
            for rank in absent or meeting.may_be_queued:
                for further in self._meetings_of.get(rank, ()):
                    if further not in seen:
                        seen.add(further)
                        reached.append(further)
        ends = {rank for rank in missed_at if rank not in self._meetings_of}
        if self._is_active(start) and (working := self._working(missed_at, ends, start)):
            return "working", working, missed_at.get(min(working), start)
        if ends:
            culprits = {rank for rank in ends if self._states[rank].condition == "stopped"} or ends
            return "absent", culprits, missed_at[min(culprits)]
        for meeting in reached:
            if not meeting.blockers:
                first = meeting.first
                rivals = {r: w for r, w in meeting.waits.items() if w.by_name or w.number == first.number}
                if len({wait.operation for wait in rivals.values()}) > 1:
                    return "mismatch", _minority(rivals), meeting
                if first.kind == "transfer":
                    return "mismatch", set(meeting.waits), meeting
                return "network", set(meeting.waits), meeting
        return "mismatch", _minority({r: w for meeting in reached for r, w in meeting.waits.items()}), start

    def _working(self, missed: dict[int, _Meeting], ends: set[int], meeting: _Meeting) -> set[int]:
        recently = min(meeting.waited, self._limits.hang) / 2
        active = {rank for rank in missed if self._states[rank].quiet < recently}
        alone = {state.rank for state in self._states if state.since_lone_work < recently and not state.waits}
        return (active & ends) or active or (alone if ends else set())

    def _idleness(self) -> Finding:
        live = [state for state in self._states if state.condition != "finished"]
        lasted = min(self._since_section, *(state.quiet for state in live))
        culprits = [state for state in live if state.condition == "stopped"] or live
        warn_at = min(self._limits.idle / 2, _WARNING_WITHOUT_LIMIT)
        return Finding("idle", self._limits.idle, lasted, warn_at, "idle", tuple(state.rank for state in culprits))

    def _under_section(self, ordinary: Finding) -> Finding | None:
        """Of several open sections, the one that ends last decides. A collective starts a section's time anew."""
        inside = [(s.section.limit, min(s.section.age, s.still), s.rank) for s in self._states if s.section]
        if not inside:
            return None
        limit, lasted, rank = max(inside, key=lambda entry: entry[0] - entry[1])
        warn_at = limit / 2 if limit < math.inf else _WARNING_WITHOUT_LIMIT
        finding = replace(ordinary, limit_name="section", limit=limit, lasted=lasted, warn_at=warn_at)
        if ordinary.cause == "idle":
            return replace(finding, cause="section", culprits=tuple(r for _, _, r in inside), section_rank=rank)
        return replace(finding, waited=lasted, section_rank=rank)


def _minority(waits: dict[int, Wait]) -> set[int]:
    """The ranks that differ from the largest faction. Everybody, if no faction is the largest."""
    (largest, size), *others = Counter((w.operation, w.group) for w in waits.values()).most_common(2)
    if not others or others[0][1] == size:
        return set(waits)
    return {rank for rank, wait in waits.items() if (wait.operation, wait.group) != largest}
