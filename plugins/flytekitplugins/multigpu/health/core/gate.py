"""Decides which pods are healthy enough for the next round."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from ...protocol.actions import Action, Log, Send
from ...protocol.failure import Failure, name_some
from ...protocol.roster import Member, Roster
from ...protocol.wire import Message
from ...settings.platform import Settings
from ...settings.values import format_duration
from . import failures, messages, pairing
from .failures import Fault
from .messages import Checked, Finding
from .peer_checks import PeerChecks

# How long a job that cannot start still waits for the other pods' findings, to learn whether all of them fail.
FINDINGS_TIMEOUT = 30.0
_MOST_PEER_CHECKS_ABANDONED = 3
_SLOW_MATMUL_MARGIN = 0.002
# Pods remember the highest request that they have answered.
_IDS_PER_TERM = 2**32


def points_to_hardware(failure: Failure) -> bool:
    """Hangs, lost connections that no rank caused, device errors, and crashes that were not a plain kill or exit."""
    return failure.code == "RankHung" or failure.role != "cause" or failure.hardware_suspected


@dataclass
class _Record:
    """Of one run of a pod's container. It outlasts the connection, so that dialling again clears nobody."""

    report: Checked
    fault: Fault | None = None
    peer_checked: bool = False
    asked: int = 0
    answer_deadline: float = math.inf

    @property
    def is_checking(self) -> bool:
        return self.report.answers < self.asked


class HealthGate:
    """In the lead's coordinator: holds a round back until its pods have passed their checks.

    Lives as long as the lead's term. It leaves a pod out by setting `Member.unfit`.
    """

    def __init__(self, settings: Settings, roster: Roster, term: int = 0, *, is_proven: bool = False) -> None:
        """`is_proven` is whether these pods have already trained together, under the lead of an earlier `term`."""
        self.failure: Failure | None = None
        """Setting this ends the job, with no restart."""
        self.busy = False
        """While checks are under way the job does not give up for want of pods, so that one error lists them all."""
        self._settings = settings
        self._roster = roster
        self._records: dict[str, _Record] = {}
        self._ids = itertools.count(1 + term * _IDS_PER_TERM)
        self._peer_checks: PeerChecks | None = None
        self._peer_checked: list[Member] = []
        self._abandoned = 0
        self._thorough = not is_proven
        self._findings_deadline = math.inf

    def handle(self, now: float, index: int, message: Message) -> list[Action]:
        """Sees every message from every pod."""
        if isinstance(message, messages.Probed) and self._peer_checks:
            self._peer_checks.hear(index, message)
        if not isinstance(message, Checked) or index not in self._roster.indexes:
            return []
        member = self._roster.members[index]
        record = self._records.setdefault(member.hello.incarnation, _Record(message))
        record.report = message
        if record.fault:
            member.unfit = member.unfit or failures.of_one_pod(record.fault)
        elif message.failures:
            return self._leave_out(member, message.failures)
        return []

    def explain(self, failure: Failure, members: list[Member]) -> Failure:
        """The real cause of a round's failure, if one of its pods has since been found faulty."""
        faults = self._faults(members)
        is_ours = failure.code == failures.CODE
        if not faults or not (is_ours or failure.code == "RankCrashed" or points_to_hardware(failure)):
            return failure
        cause = self._verdict() if self._is_doomed() else failures.of_one_pod(faults[0])
        return cause if is_ours else cause.noting(f"It showed as {failure.code}: {failure.summary}")

    def round_failed(self, now: float, failure: Failure, members: list[Member]) -> list[Action]:
        """Called when the round's ranks are gone and a restart will follow."""
        self._abandoned = 0
        self._thorough = failure.code != failures.CODE and points_to_hardware(failure)
        if not self._thorough:
            members = [member for member in members if failure.code == "RankCrashed" and member.name == failure.pod]
        actions: list[Action] = []
        for member in members:
            if member.usable and (record := self._record(member)):
                record.asked, record.answer_deadline = next(self._ids), now + self._settings.timeouts.startup
                record.peer_checked = record.peer_checked and not self._thorough
                actions.append(Send(member.index, messages.CheckAgain(record.asked, self._thorough)))
        return actions

    def advance(self, now: float, chosen: list[Member] | None) -> list[Action]:
        """Called between rounds, on every tick and change. `chosen` are the pods that would start now, if any."""
        actions = self._give_up_on_late_checks(now)
        if self._peer_checks and not all(
            self._roster.members.get(m.index) is m and m.usable for m in self._peer_checked
        ):
            self._abandoned += 1  # Its peers' failures to reach a pod that has gone prove nothing.
            actions += self._end_peer_checks()
        if self._peer_checks is None and chosen and all(member.usable for member in chosen):
            actions += self._begin_peer_checks(chosen)
        if peer_checks := self._peer_checks:
            actions += peer_checks.advance(now)
            if peer_checks.done:
                actions += self._conclude_peer_checks(peer_checks)
        self._await_findings(now)
        return actions

    def has_cleared(self, chosen: list[Member]) -> bool:
        records = filter(None, map(self._record, chosen))
        return self._peer_checks is None and all(record.peer_checked and not record.is_checking for record in records)

    def _record(self, member: Member) -> _Record | None:
        return self._records.get(member.hello.incarnation)

    def _faults(self, members: list[Member]) -> list[Fault]:
        return [record.fault for record in map(self._record, members) if record and record.fault]

    def _leave_out(self, member: Member, findings: tuple[Finding, ...], *, proven: bool = True) -> list[Action]:
        fault = Fault(member.name, member.label, findings, proven)
        failure = failures.of_one_pod(fault)
        if self._settings.report_only:
            return [Log(f"{failure.summary} It stays in the job, because report_only is set.", warning=True)]
        self._records[member.hello.incarnation].fault = fault
        member.unfit = member.unfit or failure
        if self._is_doomed():
            return []
        return [Log(f"Leaving out a pod: {failure.summary}", warning=True, reported=True)]

    def _give_up_on_late_checks(self, now: float) -> list[Action]:
        actions: list[Action] = []
        for member in self._roster.usable():
            if (record := self._record(member)) and record.is_checking and now >= record.answer_deadline:
                record.asked = 0
                reason = f"its checks did not end within {format_duration(self._settings.timeouts.startup)}"
                actions += self._leave_out(member, (Finding("fail", reason, "read that pod's log.", "*"),))
        return actions

    def _begin_peer_checks(self, chosen: list[Member]) -> list[Action]:
        needed = list(filter(None, map(self._record, chosen)))
        if all(record.peer_checked for record in needed) or any(record.is_checking for record in needed):
            return []
        # Spares take part: they help to tell who is at fault, and can later step in without delay.
        records = {m.index: r for m in self._roster.usable() if (r := self._record(m)) and not r.is_checking}
        if len(records) < 2 or self._abandoned >= _MOST_PEER_CHECKS_ABANDONED:
            for record in records.values():
                record.peer_checked = True
            gave_up = Log("The checks across pods are skipped, because pods keep leaving.", warning=True)
            return [gave_up] if len(records) >= 2 else []
        skipped = self._settings.skip_checks
        reduces = self._thorough and not messages.is_skipped(messages.ALL_REDUCE, skipped)
        self._peer_checked = [self._roster.members[index] for index in records]
        self._peer_checks = PeerChecks(
            self._roster.assignments(self._peer_checked),
            self._ids,
            dial=not messages.is_skipped(messages.REACHABILITY, skipped),
            backends={index: r.report.backend for index, r in records.items() if reduces and r.report.backend},
            timeout=self._settings.check_timeout,
        )
        timings = {index: r.report.matmul_seconds for index, r in records.items() if r.report.matmul_seconds}
        slow = pairing.stragglers(timings, _SLOW_MATMUL_MARGIN) if self._thorough else {}
        words = "Health check matmul: {} takes {:.1f} times as long as the median pod."
        return [Log(words.format(self._roster.members[i].label, factor), warning=True) for i, factor in slow.items()]

    def _conclude_peer_checks(self, peer_checks: PeerChecks) -> list[Action]:
        actions: list[Action] = []
        for member in self._peer_checked:
            self._records[member.hello.incarnation].peer_checked = True
            if finding := peer_checks.faults.get(member.index):
                actions += self._leave_out(member, (finding,), proven=member.index not in peer_checks.unproven)
        return actions + self._end_peer_checks()

    def _end_peer_checks(self) -> list[Action]:
        members, self._peer_checked, self._peer_checks = self._peer_checked, [], None
        return [
            Send(member.index, messages.StopProbing()) for member in members if member.index in self._roster.members
        ]

    def _is_doomed(self) -> bool:
        job = self._settings.job
        return job.pods - sum(member.unfit is not None for member in self._roster.hosts()) < job.min_pods

    def _await_findings(self, now: float) -> None:
        hosts = self._roster.hosts()
        self.busy = False
        if not (self._faults(hosts) and self._is_doomed()):
            self._findings_deadline = math.inf
            return
        self._findings_deadline = min(self._findings_deadline, now + FINDINGS_TIMEOUT)
        fit = [member for member in hosts if member.unfit is None and not member.leaving]
        pending = [m for m in fit if m.ready is None or ((record := self._record(m)) and record.is_checking)]
        all_may_fail = len(pending) == len(fit) and len(hosts) < self._settings.job.pods
        self.busy = bool(pending or all_may_fail) and now < self._findings_deadline
        if not self.busy:
            absent = [index for index in self._roster.indexes if index not in self._roster.members]
            names = name_some(map(self._roster.name_of, sorted([*absent, *(member.index for member in pending)])))
            verdict = self._verdict()
            self.failure = verdict.noting(f"No findings from {names}.") if names else verdict

    def _verdict(self) -> Failure:
        job, hosts = self._settings.job, self._roster.hosts()
        faults = sorted(self._faults(hosts), key=lambda fault: not fault.proven)
        nodes = {member.hello.node or member.name for member in hosts}
        hopeless = len(faults) == job.pods and len(nodes) >= 2 and all(fault.proven for fault in faults)
        return failures.of_the_job(faults, pods=job.pods, needed=job.min_pods, hopeless=hopeless)
