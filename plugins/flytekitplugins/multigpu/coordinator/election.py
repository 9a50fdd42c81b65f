"""What a pod that does not hear the lead should do, as far as it can tell from the blob store. No I/O."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..protocol import diagnoses
from ..protocol.failure import Failure
from ..protocol.messages import Verdict
from ..settings.timeouts import ResolvedTimeouts
from ..settings.values import format_duration
from ..storage.outage import ANSWER_TIMEOUT, OUTAGE_TIMEOUT
from .record import LeadRecord, Succession

CLAIM_TIMEOUT = 2 * ANSWER_TIMEOUT
# Lower indexes go first, so that pods rarely race. The store's conditional write settles the rest.
_TURN = 0.5
_MOST_TURNS = 10


def write_interval(node_lost: float) -> float:
    """Of the lead's renewals, and of other pods' notes. GCS takes one write a second to an object."""
    return max(node_lost / 6, min(1.0, node_lost / 3))


@dataclass(frozen=True)
class Plan:
    """At `due`, unless the record changes first: take the lead, propose a failure, or accept a verdict."""

    due: float
    step: Succession | Failure | Verdict


class Election:
    """The lead counts as silent only while this pod's own reads and writes go through, and promptly."""

    def __init__(
        self,
        timeouts: ResolvedTimeouts,
        index: int,
        now: float,
        *,
        may_lead: bool,
        first_lead: str,
        retries_in_attempt: bool = False,
    ) -> None:
        """`may_lead` is whether this pod can take the place of a lead with another index."""
        self._timeouts = timeouts
        self._index = index
        self._first_lead = first_lead
        self._retries_in_attempt = retries_in_attempt
        self.may_lead = may_lead
        self.record: LeadRecord | None = None
        self._turn = _TURN * min(max(index, 0), _MOST_TURNS)
        self._began = self.silent_since = self._wrote_at = self._store_worked_at = now
        self._store_failed_at, self._first_answer_at = -math.inf, math.inf
        self._has_taken_part = self._has_seen_life = self._stands_back = False

    def lead_heard(self, now: float) -> None:
        self.silent_since = self._wrote_at = self._store_worked_at = now
        self._has_taken_part = self._has_seen_life = True
        self._stands_back = False

    def stand_back(self, now: float) -> None:
        """Other pods should lead, if there are any: this one was turned away, or has just lost the lead."""
        self.lead_heard(now)
        self._stands_back = True

    def record_read(self, now: float, record: LeadRecord) -> None:
        if self.record is None:
            self._wrote_at = now
        if record != self.record:
            self._has_seen_life |= self.record is not None
            self.record, self.silent_since = record, now

    def must_write(self, now: float) -> bool:
        is_expected = self.record or now - self._began > self._timeouts.startup - self._timeouts.node_lost
        return bool(is_expected) and now - self._wrote_at >= write_interval(self._timeouts.node_lost)

    def wrote(self, now: float) -> None:
        self._wrote_at = now

    def store_answered(self, asked: float, now: float) -> None:
        self._store_worked_at, self._first_answer_at = now, min(self._first_answer_at, now)
        if now - asked > max(1.0, self._timeouts.node_lost / 3):  # The library may have waited out a short outage.
            self.silent_since = now

    def store_failed(self, now: float) -> None:
        """The lead may be unable to write for the same reason, so its silence says nothing."""
        self.silent_since = self._store_failed_at = now

    def is_hopeless(self, now: float) -> bool:
        return now - self._store_worked_at > max(self._timeouts.startup, OUTAGE_TIMEOUT)

    def plan(self) -> Plan:
        if self.record is None:
            return self._without_a_record()
        if self.record.verdict:
            return self._after_a_verdict(self.record, self.record.verdict)
        return self._without_a_verdict(self.record)

    def _without_a_record(self) -> Plan:
        # After an outage, a lead that was waiting to claim the attempt needs time to do so.
        earliest, timeouts = self._store_failed_at + 2 * CLAIM_TIMEOUT, self._timeouts
        if self.may_lead:
            # The first lead takes as long as this pod did to reach the store, and then has its claim to make.
            patience = self._first_answer_at + max(timeouts.node_lost, 2 * CLAIM_TIMEOUT)
            return Plan(max(min(patience, self._began + timeouts.startup), earliest) + self._turn, Succession())
        never_came = diagnoses.lead_never_came(self._first_lead, timeouts.startup)
        return Plan(max(self._began + timeouts.startup, earliest) + self._turn, never_came)

    def _after_a_verdict(self, record: LeadRecord, verdict: Verdict) -> Plan:
        """Pods that have had the verdict exit with 0, which ends the job. So a pod resumes only on a sign that the job
        was not ended: it replaces the lead, or the lead was taken away and nobody has deleted this pod since.
        Where a retry stays within the attempt, the last is enough: this pod may be the retry's."""
        since, timeouts = self.silent_since + self._turn, self._timeouts
        if not verdict.is_provisional or (self._has_taken_part and (self.may_lead or not record.has_left)):
            return Plan(-math.inf, verdict)
        if self._replaces(record):
            return Plan(-math.inf, record.succession(""))
        if self._has_taken_part or not (record.has_left or self._retries_in_attempt):
            return Plan(since + timeouts.node_lost, verdict)
        if self.may_lead:
            return Plan(since + timeouts.node_lost, record.succession(""))
        return Plan(since + timeouts.startup, verdict)

    def _without_a_verdict(self, record: LeadRecord) -> Plan:
        timeouts, is_fenced = self._timeouts, record.handover is not None
        wait = 0.0 if record.has_left else timeouts.node_lost
        if self._stands_back:
            wait += 2 * timeouts.node_lost
        if is_fenced and not (self.may_lead or self._has_seen_life):
            wait = timeouts.startup  # All pods may be new, and the lead's still on its way.
        due = self.silent_since + wait + self._turn
        how = f"it has been silent for {format_duration(timeouts.node_lost)}, in the blob store too"
        if self._replaces(record):
            due, how = -math.inf, "it started again"
        if is_fenced and (self.may_lead or record.index == self._index):
            return Plan(due, record.succession(how))
        return Plan(due, diagnoses.lead_lost_for_good(record.name, how, is_fenced=is_fenced))

    def _replaces(self, record: LeadRecord) -> bool:
        return record.index == self._index and not self._has_taken_part
