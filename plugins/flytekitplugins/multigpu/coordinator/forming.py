"""The wait for pods before a round: when to start, with whom, and when to give up."""

from __future__ import annotations

from collections.abc import Collection

from ..protocol import diagnoses
from ..protocol.failure import Failure, name_some
from ..protocol.roster import Member, Roster
from ..settings.platform import Settings
from ..settings.values import format_duration
from ..storage.outage import OUTAGE_TIMEOUT

# In which the pods of the last lead find the new one.
_REJOIN_TIME = 5.0


class Forming:
    def __init__(self, settings: Settings, roster: Roster, now: float, after: Failure | None = None) -> None:
        self._settings = settings
        self._roster = roster
        self.began = now
        self.after = after
        """What ended the round before this one."""
        self._counted_from = self._last_arrival = self._excused_until = now
        self._expected: set[int] = set()

    def take_over(self, after: Failure | None, absent: Collection[int]) -> None:
        """Turns a first start into a restart. All pods but those `absent` were with the last lead."""
        self.after, self._expected = after, set(self._roster.indexes).difference(absent)

    def pod_became_ready(self, now: float) -> None:
        self._last_arrival = now

    def excuse(self, since: float, now: float) -> None:
        """Puts every deadline off by that span, and by one longest outage at most."""
        span = min(now - max(since, self._excused_until), self.began + OUTAGE_TIMEOUT - self._counted_from)
        self._excused_until = now
        self._counted_from += span
        self._last_arrival = min(now, self._last_arrival + span)

    def choose(self, now: float) -> list[Member] | None:
        """The pods of the next round, or None while it is better to wait."""
        job = self._settings.job
        chosen = self._roster.usable()[: job.max_pods]
        lead = self._roster.lead  # One that cannot host ranks can still lead.
        if len(chosen) < job.min_pods or not (lead.ready or lead.unfit):
            return None
        full = len(chosen) == job.max_pods
        awaited = [index for index in self.missing() if not full or index < chosen[-1].index]
        if self.after is not None:
            # Every second of a restart is paid on all the other GPUs, so it waits only for pods that are nearly there.
            near = self._roster.members.keys() | (self._expected if now < self.began + _REJOIN_TIME else ())
            awaited = [] if full else [index for index in awaited if index in near]
        deadline = min(
            self._last_arrival + self._settings.last_call, self._counted_from + self._settings.timeouts.startup
        )
        return chosen if not awaited or now >= deadline else None

    def missing(self) -> list[int]:
        """The pods that are not ready, and may yet be."""
        members = self._roster.members
        indexes = sorted({self._roster.lead_index, *self._roster.indexes})
        return [i for i in indexes if i not in members or not (members[i].ready or members[i].unfit)]

    def failure(self, now: float) -> Failure | None:
        """Why the job cannot form, once that is certain."""
        job, timeouts = self._settings.job, self._settings.timeouts
        hosts = self._roster.hosts()
        unfit = [member.unfit for member in hosts if member.unfit]
        if job.pods - len(unfit) < job.min_pods:
            return unfit[0]
        in_sight = sum(not member.unfit and not member.leaving for member in hosts)
        if self.after and in_sight < job.min_pods and now >= self._counted_from + timeouts.node_lost:
            # A round that was stopped at no charge met no fault, so the cause is in what happened since.
            is_cause = self.after.charged or self.after.code == "NodeLost"
            cause = self.after if is_cause else diagnoses.pods_gone(self._roster, self.missing())
            return (unfit[0] if unfit else cause).noting(
                f"The job needs {job.min_pods} pods and has {in_sight}. "
                f"No replacement came within {format_duration(timeouts.node_lost)}."
            )
        if now >= self._counted_from + timeouts.startup and self.choose(now) is None:
            return diagnoses.startup_timeout(self._roster, self.missing(), job.min_pods, timeouts.startup)
        return None

    def describe(self, now: float) -> str:
        pods = name_some((f"{self._roster.name_of(i)} ({self._roster.step_of(i)})" for i in self.missing()), 3)
        return f"Waiting for {pods or 'health checks'}; {format_duration(now - self.began)} so far"
