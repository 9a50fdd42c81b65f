"""Whether a failed round is followed by another."""

from __future__ import annotations

from dataclasses import dataclass

from ..protocol.failure import Failure

_MOST_ROUNDS_LISTED = 5
_TRAINED_A_WHILE = 100


@dataclass(frozen=True)
class _Ending:
    round: int
    failure: Failure
    collectives: int


class RestartBudget:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._endings: list[_Ending] = []

    @property
    def used(self) -> int:
        return len(self._endings)

    def spend(self, round: int, failure: Failure, *, checkpointed: bool, collectives: int) -> Failure | None:
        """None if the job restarts. Otherwise the job's failure, with the reason for giving up."""
        if not failure.restartable:
            return failure
        if not failure.charged:
            return None
        if self.used >= self._max_restarts:
            return failure.noting(f"Not restarted in place: max_restarts is {self._max_restarts}.")
        if not checkpointed and self._repeats(failure, collectives):
            return failure.noting("Not restarted again: the same failure came twice, with no progress in between.")
        self._endings.append(_Ending(round, failure, collectives))
        return None

    def history(self, final: Failure) -> list[str]:
        lines = [
            f"Round {ending.round} ended with {ending.failure.code}: {ending.failure.summary}"
            for number, ending in enumerate(self._endings)
            if (number, ending.failure.summary) != (self.used - 1, final.summary)
        ]
        return lines[-_MOST_ROUNDS_LISTED:]

    def _repeats(self, failure: Failure, collectives: int) -> bool:
        if not self._endings or failure.code in ("NodeLost", "Preempted"):
            return False
        # Two kills from outside look alike by chance, and the code may keep checkpoints of its own.
        if not failure.location and collectives >= _TRAINED_A_WHILE:
            return False
        last = self._endings[-1]
        return _signature(last.failure) == _signature(failure) and collectives <= last.collectives


def _signature(failure: Failure) -> tuple[object, ...]:
    return failure.code, failure.rank, failure.pod, failure.location, failure.symptom
