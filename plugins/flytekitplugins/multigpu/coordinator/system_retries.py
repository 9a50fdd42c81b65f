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


class SystemRetries:
    def __init__(self, most: int, account: Relaunches) -> None:
        self._most = most
        self.account = account

    def progressed(self, step: int | None) -> bool:
        """Whether that changes the account."""
        before = self.account
        self.account = Relaunches(0, before.without_a_step if step is None else 0)
        return self.account != before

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
        self.account = Relaunches(account.in_a_row + 1, account.without_a_step + 1)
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
