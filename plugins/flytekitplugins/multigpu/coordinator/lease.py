"""Whether the lead lives, as a pod that does not hear it can tell from the blob store. No I/O."""

from __future__ import annotations

import math

from ..protocol import diagnoses
from ..protocol.failure import Failure
from ..settings.timeouts import ResolvedTimeouts
from ..settings.values import format_duration
from ..storage.outage import ANSWER_TIMEOUT, OUTAGE_TIMEOUT

CLAIM_TIMEOUT = 2 * ANSWER_TIMEOUT
# Lower indexes go first, so that pods rarely race for the verdict. The store's conditional write settles the rest.
_TURN = 0.5
_MOST_TURNS = 10


def write_interval(node_lost: float) -> float:
    """Of the lead's renewals, and of other pods' notes. GCS takes one write a second to an object."""
    return max(node_lost / 6, min(1.0, node_lost / 3))


class LeadLease:
    """The lead counts as silent only while this pod's own reads and writes go through, and promptly."""

    def __init__(self, timeouts: ResolvedTimeouts, index: int, now: float) -> None:
        self._timeouts = timeouts
        self._turn = _TURN * min(index, _MOST_TURNS)
        self._began = self._silent_since = self._wrote_at = self._store_worked_at = now
        self._store_failed_at = -math.inf
        self._is_claimed = False

    @property
    def silent_since(self) -> float:
        return self._silent_since

    def lead_heard(self, now: float) -> None:
        self._silent_since = self._wrote_at = self._store_worked_at = now

    def record_changed(self, now: float) -> None:
        if not self._is_claimed:
            self._is_claimed, self._wrote_at = True, now
        self._silent_since = now

    def must_write(self, now: float) -> bool:
        is_expected = self._is_claimed or now - self._began > self._timeouts.startup - self._timeouts.node_lost
        return is_expected and now - self._wrote_at >= write_interval(self._timeouts.node_lost)

    def wrote(self, now: float) -> None:
        self._wrote_at = now

    def store_answered(self, asked: float, now: float) -> None:
        self._store_worked_at = now
        if now - asked > max(1.0, self._timeouts.node_lost / 3):  # The library may have waited out a short outage.
            self._silent_since = now

    def store_failed(self, now: float) -> None:
        """The lead may be unable to write for the same reason, so its silence says nothing."""
        self._silent_since = self._store_failed_at = now

    def is_hopeless(self, now: float) -> bool:
        return now - self._store_worked_at > max(self._timeouts.startup, OUTAGE_TIMEOUT)

    def failure(self, asked: float, lead_name: str) -> Failure | None:
        """What this pod should propose as the verdict, given what the store held when it `asked`."""
        now, timeouts = asked - self._turn, self._timeouts
        # After an outage, a lead that was waiting to claim the attempt needs time to do so.
        if not self._is_claimed and now > max(
            self._began + timeouts.startup, self._store_failed_at + 2 * CLAIM_TIMEOUT
        ):
            return diagnoses.lead_never_came(lead_name, timeouts.startup)
        if self._is_claimed and now - self._silent_since > timeouts.node_lost:
            silence = format_duration(timeouts.node_lost)
            return diagnoses.lead_lost(lead_name, f"it has been silent for {silence}, in the blob store too")
        return None
