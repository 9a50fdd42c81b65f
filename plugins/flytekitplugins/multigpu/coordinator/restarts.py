"""Whether a failed round is followed by another."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..protocol.failure import Failure
from ..settings.platform import Settings

_MOST_ROUNDS_LISTED = 5
_TRAINED_A_WHILE = 100
# Saves without a step show only that their bytes are new, which a timestamp in them is enough for.
_MOST_REPEATS = 30


@dataclass(frozen=True)
class Ending:
    round: int
    code: str
    summary: str
    signature: str
    collectives: int


@dataclass(frozen=True)
class Restarts:
    """The attempt's account, which passes from lead to lead."""

    total: int = 0
    in_a_row: int = 0
    """Since the last progress."""
    repeats: int = 0
    """Of the last failure, since the last checkpoint that has a step."""
    has_checkpoint: bool = False
    newest_step: int | None = None
    endings: tuple[Ending, ...] = ()
    """The last few."""


class RestartBudget:
    def __init__(self, settings: Settings, account: Restarts) -> None:
        self._most = settings.max_restarts
        self._is_total = settings.max_restarts_is_total
        self.account = account
        self.round_opened()

    @property
    def used(self) -> int:
        return self.account.total if self._is_total else self.account.in_a_row

    @property
    def left(self) -> int:
        return max(0, self._most - self.used)

    def round_opened(self) -> None:
        # Code that ignores its checkpoints begins anew in each round, and saves the same steps again.
        self._began_at = self.account.newest_step
        self._builds_on_the_last = not self.account.has_checkpoint

    def resumed(self, step: int | None) -> None:
        self._builds_on_the_last = True
        self._began_at = self._began_at if step is None else step
        self._note_checkpoint(step)

    def saved(self, step: int | None) -> bool:
        """Whether that checkpoint is progress, which refills the default budget."""
        self._note_checkpoint(step)
        is_progress = self._builds_on_the_last if step is None else self._began_at is None or step > self._began_at
        if is_progress:
            self.account = replace(self.account, in_a_row=0, repeats=self.account.repeats if step is None else 0)
        return is_progress

    def refusal(self, failure: Failure, collectives: int = 0) -> Failure | None:
        """None if the job may restart. Otherwise the job's failure, with the reason for giving up."""
        if not failure.restartable:
            return failure
        if not failure.charged:
            return None
        if not self.left and (self._is_total or not self._most):
            return failure.noting(f"Not restarted in place: max_restarts is {self._most}.")
        if not self.left:
            return failure.noting(
                f"Not restarted in place: {self._most} restarts in a row have led to no newer checkpoint. "
                "If the task keeps checkpoints of its own, set `max_restarts` to the total that it may use."
            )
        if self._is_total or not self._is_repeat(failure, collectives):
            return None
        if self.account.in_a_row and collectives <= self.account.endings[-1].collectives:
            return failure.noting("Not restarted again: the same failure came twice, with no progress in between.")
        if self.account.repeats >= _MOST_REPEATS:
            return failure.noting(f"Not restarted again: the same failure came {_MOST_REPEATS} times in a row.")
        return None

    def charge(self, round: int, failure: Failure, collectives: int = 0) -> None:
        if not failure.charged:
            return
        account, ending = self.account, Ending(round, failure.code, failure.summary, _signature(failure), collectives)
        self.account = replace(
            account,
            total=account.total + 1,
            in_a_row=account.in_a_row + 1,
            repeats=account.repeats + 1 if self._is_repeat(failure, collectives) else 0,
            endings=(*account.endings[-_MOST_ROUNDS_LISTED:], ending),
        )

    def describe_next(self, failure: Failure) -> str:
        return f"{self.used + 1} of {self._most}" if failure.charged else "at no charge"

    def history(self, final: Failure) -> list[str]:
        endings = list(self.account.endings)
        if endings and endings[-1].summary == final.summary:
            endings.pop()
        return [
            f"{f'Round {each.round}' if each.round >= 0 else 'The start'} ended with {each.code}: {each.summary}"
            for each in endings[-_MOST_ROUNDS_LISTED:]
        ]

    def _note_checkpoint(self, step: int | None) -> None:
        steps = [each for each in (step, self.account.newest_step) if each is not None]
        self.account = replace(self.account, has_checkpoint=True, newest_step=max(steps, default=None))

    def _is_repeat(self, failure: Failure, collectives: int) -> bool:
        if not self.account.endings or failure.code in ("NodeLost", "Preempted"):
            return False
        # Two kills from outside look alike by chance, and the code may keep checkpoints of its own.
        if not failure.location and collectives >= _TRAINED_A_WHILE:
            return False
        last = self.account.endings[-1]
        return last.signature == _signature(failure) and collectives <= max(last.collectives, _TRAINED_A_WHILE)


def _signature(failure: Failure) -> str:
    return ascii((failure.code, failure.rank, failure.pod, failure.location, failure.symptom))
