"""From the ranks' states to the limit that is nearest to running out, and who is to blame for it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ...settings.timeouts import ResolvedTimeouts
from .reports import RankState, Wait, unpack_ranks

Cause = Literal["absent", "working", "mismatch", "network", "idle", "section"]
TimeoutName = Literal["startup", "hang", "collective", "idle", "section"]

_WARNING_WITHOUT_TIMEOUT = 900.0
# So that the error is a diagnosis, and not a bystander's timeout. In seconds, and at most this share of the timeout.
_AHEAD_OF_TORCH, _SHARE_AHEAD = 10.0, 0.02


@dataclass(frozen=True)
class HangFinding:
    timeout_name: TimeoutName
    timeout: float
    lasted: float
    """What counts against the limit."""
    warn_at: float
    cause: Cause
    culprits: tuple[int, ...]
    waiters: tuple[int, ...] = ()
    wait: Wait | None = None
    waited: float = 0.0
    section_rank: int | None = None
    own_timeout: float = 0.0
    """The timeout in the code, if that has replaced the named limit."""

    @property
    def overdue(self) -> bool:
        return self.lasted >= self.timeout

    @property
    def worrying(self) -> bool:
        return self.lasted >= self.warn_at


@dataclass(eq=False)
class _SharedWait:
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
    def allowance(self) -> float:
        return max(wait.allowance for wait in self.waits.values())

    @property
    def may_be_queued(self) -> list[int]:
        """With nobody missing, the members on whose GPU it may stand in line behind another group's operation."""
        return [] if self.blockers else [rank for rank, wait in self.waits.items() if wait.spins == "gpu"]


def assess(states: Sequence[RankState], timeouts: ResolvedTimeouts, chosen: Collection[str] = ()) -> HangFinding | None:
    """`states` is indexed by rank, and `chosen` names the limits that the task itself has set.

    Takes time in proportion to the ranks and the members of the groups they wait in.
    """
    if all(state.condition == "finished" for state in states):
        return None
    aside = {state.rank for state in states if state.side_still < math.inf}
    own = [replace(state, waits=()) if state.rank in aside else state for state in states]
    finding = _Analysis(own, timeouts, chosen).finding()
    if not aside or (finding.wait and finding.overdue):
        return finding
    # Training may run in a side thread. Its waits can show a hang, but a heartbeat's must not excuse one.
    sided = [replace(state, still=min(state.still, state.side_still)) for state in states]
    return max(_Analysis(sided, timeouts, chosen).finding(), finding, key=lambda f: (f.overdue, f.worrying))


class _Analysis:
    """In the lead's coordinator: works out who waits for whom, from one set of rank states."""

    def __init__(self, states: Sequence[RankState], timeouts: ResolvedTimeouts, chosen: Collection[str]) -> None:
        self._states = states
        self._timeouts = timeouts
        self._chosen = chosen
        self._since_section = min((s.since_section for s in states if not s.section), default=math.inf)
        self._since_lone_work = min(state.since_lone_work for state in states)
        self._shared_waits_of: dict[int, list[_SharedWait]] = defaultdict(list)
        self._shared_waits = self._gather()
        self._spread_activity()

    def finding(self) -> HangFinding:
        ordinary = self._among_waits() if self._shared_waits else self._idleness()
        return self._under_section(ordinary) or ordinary

    def _gather(self) -> list[_SharedWait]:
        shared_waits: dict[tuple[str, ...], _SharedWait] = defaultdict(_SharedWait)
        for state in self._states:
            for wait in state.waits:
                shared = shared_waits[wait.kind, wait.group, wait.members, wait.operation * (wait.kind == "call")]
                if state.rank not in shared.waits:
                    shared.waits[state.rank] = wait
                    shared.waited = max(shared.waited, min(state.still, self._since_section))
                    self._shared_waits_of[state.rank].append(shared)
        everyone = range(len(self._states))
        for (_, _, packed, _), shared in shared_waits.items():
            members = unpack_ranks(packed) if packed else everyone
            shared.blockers = [rank for rank in members if rank not in shared.waits and rank in everyone]
        return list(shared_waits.values())

    def _spread_activity(self) -> None:
        """From the most recently active rank down, so that each shared wait is reached once."""
        blocked_by: dict[int, list[_SharedWait]] = defaultdict(list)
        sources = [(self._since_lone_work, [shared for shared in self._shared_waits if shared.blockers])]
        for shared in self._shared_waits:
            sources.append((min(self._quiet_in(wait, rank) for rank, wait in shared.waits.items()), [shared]))
            for rank in shared.blockers:
                blocked_by[rank].append(shared)
        sources += [(self._states[rank].quiet, list(shared_waits)) for rank, shared_waits in blocked_by.items()]
        for shared in self._shared_waits:
            for rank in shared.may_be_queued:
                blocked_by[rank].append(shared)
        # A rank that waits within its author's timeout is as good as at work, for those who wait for it in turn.
        patient = {s for s in self._shared_waits if self._limit("hang", s) > self._timeouts.hang}
        excused = {rank for shared in patient for rank in shared.waits}
        sources.append((0.0, [shared for rank in excused for shared in blocked_by[rank] if shared not in patient]))
        for quiet, reached in sorted(sources, key=lambda source: source[0]):
            while reached:
                if (shared := reached.pop()).quiet > quiet:
                    shared.quiet = quiet
                    for rank in shared.waits:
                        reached += blocked_by.pop(rank, ())
        for shared in self._shared_waits:
            shared.quiet = min(shared.quiet, shared.waited)

    def _quiet_in(self, wait: Wait, rank: int) -> float:
        """A waiter's own work counts if the wait need not block it, as one on a GPU does not."""
        state = self._states[rank]
        return state.quiet if state.runs_on or wait.spins == "gpu" else state.still

    def _among_waits(self) -> HangFinding:
        def urgency(candidate: tuple[TimeoutName, float, float, _SharedWait]) -> tuple[bool, bool, bool, float]:
            name, timeout, lasted, _ = candidate
            # A hang can be cured by a restart, so it wins when both limits have run out.
            return (
                lasted >= timeout,
                lasted >= timeout and name == "hang",
                lasted >= self._warn_at(timeout),
                lasted - timeout,
            )

        name, timeout, lasted, shared = max(self._candidates(), key=urgency)
        cause, culprits, blocked = self._blame(shared)
        waiters = tuple(rank for rank in self._shared_waits_of if rank not in culprits or cause == "network")
        return HangFinding(
            name,
            timeout,
            lasted,
            self._warn_at(timeout),
            cause,
            tuple(sorted(culprits)),
            tuple(sorted(waiters)),
            blocked.first,
            shared.waited,
            own_timeout=shared.allowance if timeout == _ahead_of(shared.allowance) else 0.0,
        )

    def _limit(self, name: Literal["startup", "hang", "collective"], shared: _SharedWait) -> float:
        """A longer timeout in the code replaces a limit that the task has not set."""
        limit: float = getattr(self._timeouts, name)
        is_replaced = name not in self._chosen and any(wait.is_authors for wait in shared.waits.values())
        return max(limit, _ahead_of(shared.allowance)) if is_replaced else limit

    def _warn_at(self, timeout: float) -> float:
        return min(timeout / 2, self._timeouts.hang, _WARNING_WITHOUT_TIMEOUT)

    def _candidates(self) -> Iterator[tuple[TimeoutName, float, float, _SharedWait]]:
        timeouts = self._timeouts
        unjoined = {s.rank for s in self._states if not s.joined and s.condition != "finished"}
        gone = {s.rank for s in self._states if s.condition == "finished"}
        for shared in self._shared_waits:
            joining = shared.first.kind == "join" and gone.isdisjoint(shared.blockers)
            if joining or (unjoined and self._depends_on(shared, unjoined)):
                startup = self._limit("startup", shared)
                head_start = max(0.0, startup - timeouts.hang)
                yield "startup", startup, min(shared.waited, shared.quiet + head_start), shared
                yield "startup", max(startup, self._limit("collective", shared)), shared.waited, shared
                continue
            yield "hang", self._limit("hang", shared), shared.quiet, shared
            # With equal limits, the moment that it takes to see idleness must not turn a hang into the other kind.
            if self._is_active(shared) or timeouts.hang > timeouts.collective:
                timeout, waited = min(self._timeouts_of(shared), key=lambda each: each[0] - each[1])
                yield "collective", timeout, waited, shared

    def _timeouts_of(self, shared: _SharedWait) -> Iterator[tuple[float, float]]:
        for rank, wait in shared.waits.items():
            allowance = wait.allowance if "collective" not in self._chosen or wait.allowance == math.inf else 0.0
            timeout = max(self._timeouts.collective, _ahead_of(allowance))
            yield timeout, min(self._states[rank].still, self._since_section)

    def _depends_on(self, shared: _SharedWait, ranks: set[int]) -> bool:
        """NCCL forms its groups lazily, so a rank that is yet to join may be missed in a first collective."""
        return not ranks.isdisjoint(shared.blockers) or shared.first.number <= 1

    def _is_active(self, shared: _SharedWait) -> bool:
        return shared.quiet < min(shared.waited, self._timeouts.hang) / 2

    def _absent(self, shared: _SharedWait) -> list[int]:
        """Leaves out members that did their part and went on, as the root of a broadcast does."""
        first = shared.first
        behind = [
            rank
            for rank in shared.blockers
            if self._states[rank].entered.get(first.group, 0) < first.number
            or self._states[rank].condition in ("stopped", "silent")
        ]
        return behind or shared.blockers

    def _blame(self, start: _SharedWait) -> tuple[Cause, set[int], _SharedWait]:
        """Follows who waits for whom. Returns the culprits, and a shared wait at which one of them is missed."""
        reached, seen = [start], {start}
        missed_at: dict[int, _SharedWait] = {}
        for shared in reached:
            absent = self._absent(shared)
            missed_at.update({rank: shared for rank in absent if rank not in missed_at})
            for rank in absent or shared.may_be_queued:
                for further in self._shared_waits_of.get(rank, ()):
                    if further not in seen:
                        seen.add(further)
                        reached.append(further)
        ends = {rank for rank in missed_at if rank not in self._shared_waits_of}
        if self._is_active(start) and (working := self._working(missed_at, ends, start)):
            return "working", working, missed_at.get(min(working), start)
        if ends:
            culprits = {rank for rank in ends if self._states[rank].condition == "stopped"} or ends
            return "absent", culprits, missed_at[min(culprits)]
        for shared in reached:
            if not shared.blockers:
                first = shared.first
                rivals = {r: w for r, w in shared.waits.items() if w.by_name or w.number == first.number}
                if len({wait.operation for wait in rivals.values()}) > 1:
                    return "mismatch", _minority(rivals), shared
                if first.kind == "transfer":
                    return "mismatch", set(shared.waits), shared
                return "network", set(shared.waits), shared
        if pair := _matched_transfer(reached):
            return "network", pair, start
        return "mismatch", _minority({r: w for shared in reached for r, w in shared.waits.items()}), start

    def _working(self, missed: dict[int, _SharedWait], ends: set[int], shared: _SharedWait) -> set[int]:
        recently = min(shared.waited, self._timeouts.hang) / 2
        active = {rank for rank in missed if self._states[rank].quiet < recently}
        alone = {state.rank for state in self._states if state.since_lone_work < recently and not state.waits}
        return (active & ends) or active or (alone if ends else set())

    def _idleness(self) -> HangFinding:
        live = [state for state in self._states if state.condition != "finished"]
        lasted = min(self._since_section, *(state.quiet for state in live))
        culprits = [state for state in live if state.condition == "stopped"] or live
        warn_at = min(self._timeouts.idle / 2, _WARNING_WITHOUT_TIMEOUT)
        return HangFinding(
            "idle", self._timeouts.idle, lasted, warn_at, "idle", tuple(state.rank for state in culprits)
        )

    def _under_section(self, ordinary: HangFinding) -> HangFinding | None:
        """Of several open sections, the one that ends last decides. A collective starts a section's time anew."""
        inside = [(s.section.timeout, min(s.section.age, s.still), s.rank) for s in self._states if s.section]
        if not inside:
            return None
        timeout, lasted, rank = max(inside, key=lambda entry: entry[0] - entry[1])
        warn_at = timeout / 2 if timeout < math.inf else _WARNING_WITHOUT_TIMEOUT
        finding = replace(ordinary, timeout_name="section", timeout=timeout, lasted=lasted, warn_at=warn_at)
        if ordinary.cause == "idle":
            return replace(finding, cause="section", culprits=tuple(r for _, _, r in inside), section_rank=rank)
        return replace(finding, waited=lasted, section_rank=rank)


def _ahead_of(timeout: float) -> float:
    return timeout - min(_AHEAD_OF_TORCH, _SHARE_AHEAD * timeout)


def _matched_transfer(shared_waits: list[_SharedWait]) -> set[int]:
    """Two ranks of which one sends what the other receives."""
    waits = {(str(r), w.operation, w.members) for s in shared_waits for r, w in s.waits.items() if w.kind == "transfer"}
    sends = sorted((rank, peer) for rank, operation, peer in waits if operation == "send")
    return next(({int(rank), int(peer)} for rank, peer in sends if (peer, "recv", rank) in waits), set())


def _minority(waits: dict[int, Wait]) -> set[int]:
    """The ranks that differ from the largest faction. Everybody, if no faction is the largest."""
    (largest, size), *others = Counter((w.operation, w.group) for w in waits.values()).most_common(2)
    if not others or others[0][1] == size:
        return set(waits)
    return {rank for rank, wait in waits.items() if (wait.operation, wait.group) != largest}
