"""The different failures of one round, each with its ranks, and the one that the evidence points to."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace

from ..protocol.failure import ROLES, Failure, name_ranks, shorten

_MOST_KEPT = 32
_MOST_SHOWN = 5
_SHORTEST_QUOTE = 12
_MAX_NOTE_CHARACTERS = 600
_MAX_TRACE_CHARACTERS = 3000

# Among causes. A crash or a hang that comes first is the cause, and one that follows an exception rarely is.
_TOLD, _LATE, _RAISED, _KEPT, _FIRST = range(5)
_WEIGHTS = {"told": _TOLD, "bare": _LATE, "unclear": _RAISED, "own": _RAISED, "kept": _KEPT}


@dataclass
class _Group:
    """The ranks that failed in the same way."""

    failure: Failure
    weight: int
    order: int
    ranks: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.message = self.failure.summary.partition(": ")[2] if self.failure.provenance else ""

    def quotes(self, other: _Group) -> bool:
        quote = other.message
        return len(quote) >= _SHORTEST_QUOTE and quote in self.message and not self.message.startswith(quote)


class Causes:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._groups: dict[tuple[object, ...], _Group] = {}
        self._order = itertools.count()
        self._raised_at: Counter[int] = Counter()
        self._dropped: set[int] = set()
        self._leading: _Group | None = None

    @property
    def leader(self) -> Failure | None:
        return self._leading.failure if self._leading else None

    @property
    def is_passed_on(self) -> bool:
        """Whether the best so far only answers a failure that has yet to be heard."""
        return bool(self._leading and (self._leading.failure.role != "cause" or self._leading.weight == _TOLD))

    def add(self, failure: Failure) -> None:
        weight, key = self._weigh(failure), _key(failure)
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = _Group(failure, weight, next(self._order))
            self._find_quotes(group)
        elif failure.provenance and _preference(failure) > _preference(group.failure):
            if failure.provenance != group.failure.provenance:
                group.weight = weight
            group.failure = failure
        if failure.rank is not None:
            group.ranks.add(failure.rank)
        if failure.provenance == "unclear":
            self._raised_at[hash(failure.location)] += 1
        ranked = sorted(self._groups.values(), key=self._strength)
        if len(ranked) > _MOST_KEPT:
            self._dropped |= self._groups.pop(_key(ranked[0].failure)).ranks
        self._leading = ranked[-1]

    def timeouts(self) -> list[tuple[Failure, set[int]]]:
        """Where ranks gave up waiting."""
        return [(group.failure, group.ranks) for group in self._groups.values() if group.failure.timed_out]

    def with_the_rest(self, failure: Failure) -> Failure:
        """Adds every other exception to the leader's text, since the evidence can mislead."""
        leading = self._leading
        raised = [group for group in self._groups.values() if group.failure.provenance and group is not leading]
        raised.sort(key=self._strength, reverse=True)
        notes, traces = [], []
        if leading and leading.failure.provenance and len(leading.ranks) > 1:
            notes.append(f"The same happened on {name_ranks(leading.ranks - {failure.rank})}.")
        for group in raised[:_MOST_SHOWN]:
            other = group.failure
            several = f"on {name_ranks(group.ranks)}: " if len(group.ranks) > 1 else ""
            notes.append(f"Also, {several}{shorten(other.summary, _MAX_NOTE_CHARACTERS)}")
            notes += [f"  at {other.location}"] if other.location else []
            if group.weight != _TOLD and other.location != failure.location:
                traces.append(f"On rank {other.rank}:\n{shorten(other.detail, _MAX_TRACE_CHARACTERS)}")
        if rest := self._dropped.union(*(group.ranks for group in raised[_MOST_SHOWN:])):
            notes.append(f"For the errors of {name_ranks(rest)}, see their logs.")
        return replace(failure.noting(*notes), detail="\n\n".join([failure.detail, *traces]))

    def _weigh(self, failure: Failure) -> int:
        if failure.role != "cause":
            return failure.timed_out
        if failure.provenance:
            return _WEIGHTS[failure.provenance]
        return _LATE if self.leader and self.leader.role == "cause" else _FIRST

    def _find_quotes(self, new: _Group) -> None:
        """An exception that repeats another's message, with words around it, passes that one on."""
        for old in self._groups.values():
            for quoting, quoted in ((new, old), (old, new)):
                if quoting.weight == _RAISED and quoting.quotes(quoted):
                    quoting.weight = _TOLD

    def _strength(self, group: _Group) -> tuple[int, int, bool, int]:
        failure = group.failure
        # When most ranks stop at one `raise`, they do so for the sake of the few that failed elsewhere.
        alike = self._raised_at[hash(failure.location)] if failure.provenance == "unclear" else 0
        return ROLES.index(failure.role), group.weight, 2 * alike <= self._world_size, -group.order


def _key(failure: Failure) -> tuple[object, ...]:
    if failure.role == "bystander":  # Their texts differ by addresses and ports.
        return failure.timed_out, failure.location if failure.timed_out else ""
    return failure.role, failure.code, failure.location, failure.symptom or failure.summary


def _preference(failure: Failure) -> tuple[int, bool, int]:
    """Among equal exceptions. The lowest rank is the same in every round, which shows a repeat for what it is."""
    return _WEIGHTS.get(failure.provenance, _LATE), failure.rank in failure.blames, -(failure.rank or 0)
