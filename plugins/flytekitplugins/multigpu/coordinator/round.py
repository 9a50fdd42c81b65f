"""One run of the ranks: who has finished, and the first cause if it failed."""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass, field
from enum import Enum, auto

from ..hangs.core.reports import RankStatesReply
from ..hangs.core.watch import HangWatch
from ..outputs.core.collection import Collection
from ..protocol import diagnoses
from ..protocol.actions import Action, Send, Wake
from ..protocol.failure import Failure, name_ranks
from ..protocol.messages import AllReturned, HeldOutputs, PodAssignment, RankFinished, ReturnedFiles, StopReason
from ..protocol.raising import RankRaising
from ..protocol.wire import Message
from .causes import Causes
from .inquiry import Inquiry
from .raising import Raising

# A bystander's error can outrun its cause: the culprit may close its sockets in a `finally` block first.
WAIT_FOR_CAUSE = 5.0
# How long the other ranks are heard after an exception, unless all have spoken. A crash is not waited upon.
_MOMENT = 0.5
# After a plain `raise` or exit, by whether a restart is waiting. The rank that really failed may be saving its batch.
_LONGER_MOMENT = {True: 1.0, False: 2.5}
# After a timeout, for the other waiting ranks to run into it too.
_MOMENT_AFTER_TIMEOUT = 1.0


class RoundState(Enum):
    """A round goes through these in order, and can go to STOPPING from any. It is over when every pod has stopped."""

    OPENING = auto()
    """One pod opens the rendezvous."""
    RUNNING = auto()
    """The ranks run, and later the pods store returned files. After a failure it stays so until the cause is known."""
    STOPPING = auto()
    """The pods have been told to stop. A failure may still yield to its cause, but no rank can finish."""


@dataclass
class CurrentRound:
    """The coordinator's knowledge of the round that is under way."""

    number: int
    assignments: dict[int, PodAssignment]
    rendezvous_host: int
    began: float
    watch: HangWatch | None = None
    """Set once the ranks have been started."""
    awaiting: dict[int, str] = field(default_factory=dict)
    """What ranks wait for whose function has returned."""
    returned: set[int] = field(default_factory=set)
    may_convert: bool = False
    files: ReturnedFiles | None = None
    collection: Collection | None = None
    departures: dict[int, Failure] = field(default_factory=dict)
    """Of pods that left when their ranks had finished, which matters only if they hold returned files."""
    finished: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    outputs: HeldOutputs | None = None
    inquiry: Inquiry | None = None
    first_failed_at: float = math.inf
    finished_before_failure: frozenset[int] = frozenset()
    stop_reason: StopReason | None = None
    """Set once the pods have been told to stop."""
    stopping: set[int] = field(default_factory=set)
    stop_deadline: float = math.inf
    delay_explained: bool = False

    def __post_init__(self) -> None:
        self.world_size = sum(assignment.slots for assignment in self.assignments.values())
        self._causes = Causes(self.world_size)
        self._raising = Raising()
        self._first_cause_at = math.inf
        self._wake_at: set[float] = set()

    @property
    def failure(self) -> Failure | None:
        """The one that the evidence so far points to."""
        return self._causes.leader

    @property
    def state(self) -> RoundState:
        return RoundState.STOPPING if self.stop_reason else RoundState.RUNNING if self.watch else RoundState.OPENING

    @property
    def succeeded(self) -> bool:
        is_collected = self.collection.is_complete if self.collection else self.files is None
        return self.failure is None and len(self.finished) == self.world_size and is_collected

    def hosts(self, index: int, rank: int) -> bool:
        return index in self.assignments and rank in self.assignments[index].ranks

    def unfinished_on(self, index: int) -> list[int]:
        return (
            [rank for rank in self.assignments[index].ranks if rank not in self.finished]
            if index in self.assignments
            else []
        )

    def needs(self, index: int) -> bool:
        collects = self.collection is not None and index in self.collection.pods
        return collects or bool(self.unfinished_on(index)) or (index == self.rendezvous_host and self.watch is None)

    def finish(self, result: RankFinished) -> None:
        if self.state is not RoundState.STOPPING and result.rank not in self.failed:
            self.finished.add(result.rank)
            self.returned.add(result.rank)
            self.awaiting.pop(result.rank, None)
            if result.rank == 0:
                self.outputs, self.files = result.outputs, result.files

    def advance_outputs(self, now: float) -> list[Action]:
        """Lets rank 0 convert its outputs, and later has the pods add their files."""
        if self.failure or 0 not in self.returned:
            return []
        if not self.may_convert and 0 not in self.finished:
            # Ranks that wait for rank 0 in a collective will not return, and its exit is what tells them.
            self.may_convert = len(self.returned) == self.world_size or bool(self.watch and 0 in self.watch.missed)
            return [Send(min(self.assignments), AllReturned(self.number))] if self.may_convert else []
        if not (self.files and len(self.finished) == self.world_size):
            return []
        self.collection = self.collection or Collection(self.number, self.files, list(self.assignments.values()))
        for index in self.departures.keys() & self.collection.pods:
            self.fail(self.departures[index].noting("Its files of the returned directory were not yet stored."), now)
        return [] if self.failure else self.collection.advance()

    def fail_by_hang(self, failure: Failure, now: float) -> None:
        awaited = {rank: what for rank, what in self.awaiting.items() if what}
        # When all have returned, the rest may only be waiting for the one that has something left.
        rank = min(awaited, default=None) if len(self.returned | awaited.keys()) == self.world_size else failure.rank
        rank = failure.rank if failure.rank in awaited else rank
        if failure.code == "RankHung" and rank is not None and rank in awaited:
            failure = diagnoses.never_exited(failure, rank, self._pods_of({rank})[0], awaited[rank])
        self.fail(failure, now)

    def fail(self, failure: Failure, now: float) -> None:
        for earlier in self._raising.take_before(failure):
            self.fail(earlier, now)
        if failure.rank is not None:
            self.failed.add(failure.rank)
        if self.failure is None:
            self.first_failed_at = now
            self.finished_before_failure = frozenset(self.finished)
        if failure.role == "cause":
            self._first_cause_at = min(self._first_cause_at, now)
        self._causes.add(failure)

    def heard(self, index: int, message: Message) -> None:
        """Sees every message of this round."""
        if self.inquiry and isinstance(message, RankStatesReply):
            self.inquiry.heard(index, message)
        elif isinstance(message, RankRaising) and self.hosts(index, message.rank):
            self._raising.heard(message)
            if self.failure and message.failure:
                self.fail(message.failure, self.first_failed_at)

    def advance_hearing(self, now: float) -> list[Action]:
        """Asks where the silent ranks are, and has the coordinator look again when their time is up."""
        if self.failure is None or self._unheard <= 0:
            return []
        actions: list[Action] = []
        deadline = self._heard_out_at()
        if self.failure.role == "bystander" and self.inquiry is None:
            # Mostly the cause follows at once, and nobody need be asked.
            deadline = self.first_failed_at + (0.0 if self.failure.timed_out else _MOMENT)
            if now >= deadline:
                self.inquiry = Inquiry(self.number, self.assignments)
                actions += self.inquiry.requests()
        if now < deadline < math.inf and deadline not in self._wake_at:
            self._wake_at.add(deadline)
            actions.append(Wake(deadline))
        return actions

    def cause_is_known(self, now: float, timeout: float) -> bool:
        """When most ranks only answer a failure, the few that say nothing are probably it, and get `timeout`."""
        if self.failure is None:
            return False
        few = self.failure.role != "suspect" and self._unheard <= len(self.failed)
        wait = max(WAIT_FOR_CAUSE, timeout) if few else WAIT_FOR_CAUSE
        return self._unheard <= 0 or now >= min(self._heard_out_at(), self.first_failed_at + wait)

    @property
    def _unheard(self) -> int:
        return self.world_size - len(self.finished) - len(self.failed)

    @property
    def _has_timed_out(self) -> bool:
        return bool(self.failure and self.failure.timed_out)

    def _heard_out_at(self) -> float:
        """Infinite while there is no cause in sight."""
        if self._has_timed_out and self.inquiry and self.inquiry.is_complete:
            return self.first_failed_at + _MOMENT_AFTER_TIMEOUT
        if self.failure is None or self._causes.is_passed_on:
            return math.inf
        if self.failure.provenance in ("bare", "unclear"):
            return self._first_cause_at + _LONGER_MOMENT[self.failure.restartable]
        return self._first_cause_at + (_MOMENT if self.failure.provenance else 0.0)

    def _pods_of(self, ranks: Set[int]) -> list[str]:
        return [assignment.name for assignment in self.assignments.values() if not ranks.isdisjoint(assignment.ranks)]

    def diagnosis(self) -> Failure | None:
        failure = self.failure
        if failure is None:
            return None
        if failure.provenance == "told" and (silent := set(range(self.world_size)) - self.failed):
            failure = failure.noting(f"It may only pass on a failure. See the log of {name_ranks(silent)}.")
        if failure.role != "bystander":
            return self._causes.with_the_rest(failure)
        # Across pods, news of a rank's return can arrive after the error that its exit caused.
        gone = self.finished_before_failure or self.finished
        inquiry = self.inquiry or Inquiry(self.number, self.assignments)
        if self._has_timed_out and self.world_size > 1:
            waits = [(each.location, ranks) for each, ranks in self._causes.timeouts()]
            gave_up = {rank for _, ranks in waits for rank in ranks}
            if (absent := inquiry.absent(self.failed | self.finished, gave_up)) or not gone:
                return inquiry.scene(self.failed - absent).library_timeout(failure, absent, waits)
        if gone:
            return diagnoses.left_early(failure, gone, self._pods_of(gone))
        unheard = set(range(self.world_size)) - self.failed
        if 0 < len(unheard) <= len(self.failed):
            failure = diagnoses.left_without_a_word(failure, unheard, self._pods_of(unheard))
        if self.inquiry and (absent := inquiry.absent(self.failed, self.failed)):
            return inquiry.scene(self.failed).whereabouts(failure, absent)
        return failure
