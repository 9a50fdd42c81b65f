"""Bounds system retries where they start new pods in the same attempt, since Flyte then never stops them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..protocol.diagnoses import SYSTEM_RETRY
from ..protocol.failure import Failure
from ..protocol.messages import Verdict
from ..settings.platform import SYSTEM_RETRIES

# Saves without a step show only that their bytes are new, which a timestamp in them is enough for.
_MOST_WITHOUT_A_STEP = 30


@dataclass(frozen=True)
class Relaunches:
    """The attempt's account, which passes from lead to lead."""

    in_a_row: int = 0
    """Since the last progress."""
    without_a_step: int = 0
    """Since the last progress by a checkpoint that has a step."""
    newest_step: int | None = None


class SystemRetries:
    def __init__(self, most: int, account: Relaunches) -> None:
        self._most = most
        self.account = account

    def progressed(self, step: int | None) -> bool:
        """For a checkpoint in the blob store: new pods find no other. Returns whether that takes back a retry."""
        before = self.account
        if step is None:
            self.account = replace(before, in_a_row=0)
        else:
            self.account = Relaunches(newest_step=max(step, before.newest_step or 0))
        return (before.in_a_row, before.without_a_step) != (0, self.account.without_a_step)

    def resumed(self, step: int | None) -> bool:
        """As `progressed`. A save on SIGTERM comes after the verdict, so only the next lead learns of it."""
        newest = self.account.newest_step
        return step is not None and (newest is None or step > newest) and self.progressed(step)

    def charge(self, failure: Failure) -> Failure:
        """Counts the retry that it asks for. If none is left, returns it as the user's, with the reason."""
        if not asks_for_system_retry(failure):
            return failure
        rule = f"up to {self._most} times in a row without a newer checkpoint ({SYSTEM_RETRIES})"
        remedy = failure.remedy.replace(SYSTEM_RETRY, f"Flyte retries this at no cost to `retries`, {rule}.")
        failure, account = replace(failure, remedy=remedy), self.account
        if account.in_a_row >= self._most:
            spent = f"{self._most} in a row have led to no newer checkpoint" if self._most else "none is allowed"
            return _as_the_users(failure, f"{spent} ({SYSTEM_RETRIES})")
        if account.without_a_step >= max(self._most, _MOST_WITHOUT_A_STEP):
            return _as_the_users(failure, f"{account.without_a_step} have led to no checkpoint that has a step")
        self.account = replace(account, in_a_row=account.in_a_row + 1, without_a_step=account.without_a_step + 1)
        return failure


def asks_for_system_retry(failure: Failure | None) -> bool:
    return failure is not None and failure.origin == "system" and failure.recoverable


def without_system_retry(final: Verdict) -> Verdict:
    """The pods of a retry would only find that verdict, and ask for another."""
    if final.failure is None or not asks_for_system_retry(final.failure):
        return final
    return replace(final, failure=_as_the_users(final.failure, "this attempt cannot be resumed"))


def _as_the_users(failure: Failure, reason: str) -> Failure:
    return replace(failure, origin="user", remedy=failure.remedy.replace(SYSTEM_RETRY, "").strip()).noting(
        f"No further system retry: {reason}. This failure counts against the task's `retries`."
    )
