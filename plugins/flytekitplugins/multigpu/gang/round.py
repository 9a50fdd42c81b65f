"""One run of the ranks: who has finished, and the first cause if it failed."""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass, field

from ..failure import ROLES, Failure
from . import diagnoses
from .hangs import HangWatch
from .messages import HeldOutputs, Seat, StopManner

# A bystander's error can outrun its cause: the culprit may close its sockets in a `finally` block first.
WAIT_FOR_CAUSE = 5.0


@dataclass
class Round:
    number: int
    seats: dict[int, Seat]
    opener: int
    began: float
    watch: HangWatch | None = None
    """Set once the ranks have been started."""
    finished: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)
    outputs: HeldOutputs | None = None
    failure: Failure | None = None
    first_failed_at: float = math.inf
    finished_before_failure: frozenset[int] = frozenset()
    checkpointed: bool = False
    manner: StopManner | None = None
    """Set once the pods have been told to stop."""
    stopping: set[int] = field(default_factory=set)
    stop_deadline: float = math.inf

    def __post_init__(self) -> None:
        self.world_size = sum(seat.slots for seat in self.seats.values())

    @property
    def succeeded(self) -> bool:
        return self.failure is None and len(self.finished) == self.world_size

    def hosts(self, index: int, rank: int) -> bool:
        return index in self.seats and rank in self.seats[index].ranks

    def unfinished_on(self, index: int) -> list[int]:
        return [rank for rank in self.seats[index].ranks if rank not in self.finished] if index in self.seats else []

    def needs(self, index: int) -> bool:
        return bool(self.unfinished_on(index)) or (index == self.opener and self.watch is None)

    def finish(self, rank: int, outputs: HeldOutputs | None) -> None:
        if self.manner is None and rank not in self.failed:
            self.finished.add(rank)
            if rank == 0:
                self.outputs = outputs

    def fail(self, failure: Failure, now: float) -> None:
        """Keeps the first failure of the highest role."""
        if failure.rank is not None:
            self.failed.add(failure.rank)
        if self.failure is None:
            self.first_failed_at = now
            self.finished_before_failure = frozenset(self.finished)
        if self.failure is None or ROLES.index(failure.role) > ROLES.index(self.failure.role):
            self.failure = failure

    def cause_is_known(self, now: float, patience: float) -> bool:
        """When most ranks have lost a peer, the few that say nothing are probably it, and get `patience`."""
        if self.failure is None:
            return False
        unheard = self.world_size - len(self.finished) - len(self.failed)
        few = self.failure.role == "bystander" and unheard <= len(self.failed)
        wait = max(WAIT_FOR_CAUSE, patience) if few else WAIT_FOR_CAUSE
        return self.failure.role == "cause" or unheard <= 0 or now >= self.first_failed_at + wait

    def _pods_of(self, ranks: Set[int]) -> list[str]:
        return [seat.name for seat in self.seats.values() if not ranks.isdisjoint(seat.ranks)]

    def diagnosis(self) -> Failure | None:
        if self.failure is None or self.failure.role != "bystander":
            return self.failure
        # Across pods, news of a rank's return can arrive after the error that its exit caused.
        if gone := self.finished_before_failure or self.finished:
            return diagnoses.left_early(self.failure, gone, self._pods_of(gone))
        unheard = set(range(self.world_size)) - self.failed
        if 0 < len(unheard) <= len(self.failed):
            return diagnoses.left_without_a_word(self.failure, unheard, self._pods_of(unheard))
        return self.failure
