"""Builds the report from the messages and actions that pass through the lead. It does no I/O and decides nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...protocol import actions
from ...protocol import messages as m
from ...protocol.roster import Roster
from ...protocol.wire import Message
from . import accounts, succession, trimming
from .event_log import EventLog
from .messages import PodStatus
from .model import Cause, Check, Event, Phase, PodRun, Report, Round
from .round_observer import RoundObserver

_PODS_WITH_REASONS = 100


class Observer:
    """In the lead's agent: the report so far.

    `now` is always in seconds since the start of `blank`, the report in which nothing has happened yet. The report's
    own times count from an earlier start once it continues another.
    """

    def __init__(self, blank: Report, on_event: Callable[[Event], None], roster: Roster | None = None) -> None:
        self.blank = blank
        self._offset = 0.0
        self._takeover = succession.Takeover(0.0)
        self._roster = roster
        self._on_event = on_event
        self._event_log = EventLog(on_event)
        self._pods: list[PodRun] = []
        self._positions: dict[int, int] = {}
        self._shared_checks: dict[tuple[Check, ...], tuple[Check, ...]] = {}
        self._rounds: list[Round] = []
        self._round: RoundObserver | None = None
        self._concluded = False

    def report(self, now: float) -> Report:
        return accounts.with_totals(self._with_events(self._records(self._time(now))))

    @property
    def has_opened_a_round(self) -> bool:
        return self._round is not None

    def took_over(self, now: float, name: str, last_contact: float | None, last_round: int = -1) -> None:
        """The attempt has had a lead before. `last_contact` is None in a pod that never heard from one."""
        self._takeover = succession.Takeover(now, last_contact, last_round=last_round)
        self._event_log.add(Event(now, "lead_changed", f"pod {name} leads the job from here on.", name))

    def continue_from(self, now: float, earlier: Report) -> None:
        """`earlier` is what that lead stored. It may come after this one has begun."""
        own = self._with_events(self._records(now))
        self._offset = succession.offset_of(own, earlier, self._takeover)
        whole = succession.joined(earlier, own, self._takeover)
        self._event_log.restore(whole.events, whole.events_dropped)
        self._keep(whole)
        told = set(map(id, (*earlier.events, *own.events)))
        for event in whole.events:
            if id(event) not in told:  # What became of the last lead and its round.
                self._on_event(event)
        if self._round:
            self._round.shift(self._offset)

    def conclude(self, now: float, verdict: m.Verdict) -> Report:
        cause = Cause.of(verdict.failure) if verdict.failure else None
        if not self._concluded:
            self._concluded = True
            self._note_unfit(self._time(now))
            self._event_log.add(accounts.verdict_event(self._time(now), cause))
        return accounts.concluded(self.report(now), cause)

    def heard(self, now: float, index: int, message: Message) -> None:
        now = self._time(now)
        if isinstance(message, m.Hello):
            self._on_hello(now, message)
        elif index in self._positions:
            pod = self._pods[self._positions[index]]
            if isinstance(message, PodStatus):
                self._on_status(now, pod, message)
            elif isinstance(message, m.Ready):
                pod.slots = message.slots
                self._event_log.add(Event(now, "pod_ready", f"pod {pod.name} is ready.", pod.name))
            elif isinstance(message, m.Leaving) and not self._concluded:
                pod.fate = "preempted"
                self._event_log.add(Event(now, "pod_preempted", f"pod {pod.name} got SIGTERM.", pod.name))
            if self._round:
                self._round.heard(now, index, message)

    def decided(self, now: float, action: actions.Action) -> None:
        now = self._time(now)
        match action:
            case actions.Send(_, m.Open(number, _, assignments)):
                self._open_round(now, number, assignments)
            case actions.Send(index, m.Dismiss()):
                self._pods[self._positions[index]].left = now
            case actions.PodGone(index, how, silence):
                self._on_gone(now, index, how, silence)
            case actions.Log(text, warning=True, reported=reported):
                self._note_unfit(now)
                if not reported:
                    self._event_log.add(Event(now, "warning", " ".join(text.splitlines()[:2])))
            case _ if self._round:
                self._round.decided(now, action)
            case actions.Diagnosed(failure):
                self._takeover = replace(self._takeover, reason=failure)

    def _time(self, now: float) -> float:
        return round(now + self._offset, 3)

    def _records(self, now: float) -> Report:
        return replace(self.blank, seconds=now, pods=tuple(self._pods), rounds=tuple(self._rounds))

    def _with_events(self, report: Report) -> Report:
        return replace(report, events=self._event_log.events, events_dropped=self._event_log.dropped)

    def _keep(self, report: Report) -> None:
        report = trimming.trimmed(report)
        self.blank = replace(self.blank, started=report.started, dropped=report.dropped)
        self._pods, self._rounds = list(report.pods), list(report.rounds)
        self._positions = {pod.index: position for position, pod in enumerate(self._pods)}
        self._shared_checks = {pod.checks: pod.checks for pod in self._pods}

    def _on_hello(self, now: float, hello: m.Hello) -> None:
        # The coordinator has yet to drop a predecessor that is still connected.
        if self._roster and hello.index in self._roster.members and hello.index in self._positions:
            self._lose(now, hello.index, "it connected again")
        pod = self._pods[self._positions[hello.index]] if hello.index in self._positions else None
        if pod and pod.incarnation == hello.incarnation[:64]:
            pod.left, pod.fate = None, "stayed"
        else:
            if len(self._pods) > (trimming.ROUNDS_IN_FULL + 2) * len(self._positions) + trimming.MOST_FORMER_PODS:
                self._keep(self._records(now))  # A spare can come and go without any new round.
            self._positions[hello.index] = len(self._pods)
            self._pods.append(
                PodRun(hello.index, hello.name[:253], hello.node[:253], now, incarnation=hello.incarnation[:64])
            )
        where = f" on node {hello.node}" if hello.node else ""
        self._event_log.add(Event(now, "pod_joined", f"pod {hello.name} joined{where}.", hello.name))

    def _on_gone(self, now: float, index: int, how: str, silence: float) -> None:
        member = self._roster.members.get(index) if self._roster else None
        if member is None:  # Otherwise its successor is there, and `_on_hello` has seen to this one.
            self._lose(now, index, how)
        if self._round and silence > self.blank.limits.get("node_lost", silence):
            self._round.fell_silent(now - silence, index)

    def _lose(self, now: float, index: int, how: str) -> None:
        pod = self._pods[self._positions[index]]
        pod.left = now
        if pod.fate == "stayed" and not self._concluded:
            pod.fate = "lost"
            self._event_log.add(Event(now, "pod_lost", f"pod {pod.name} was lost: {how}.", pod.name))

    def _on_status(self, now: float, pod: PodRun, status: PodStatus) -> None:
        pod.phases = tuple(Phase(name, round(now - age, 3)) for name, age in status.phase_ages.items())
        pod.joined = min([pod.joined, *(phase.began for phase in pod.phases)])
        known = {check.name for check in pod.checks if check.status == "fail"}
        for check in status.checks:
            if check.status == "fail" and check.name not in known:
                text = f"pod {pod.name} failed the health check {check.name}: {check.reason}"
                self._event_log.add(Event(now, "check_failed", text, pod.name, code=check.name))
        checks = status.checks
        if len(self._shared_checks) > _PODS_WITH_REASONS and checks not in self._shared_checks:
            checks = tuple(replace(check, reason="") for check in checks)
        pod.checks, pod.gpus = self._shared_checks.setdefault(checks, checks), status.gpus

    def _note_unfit(self, now: float) -> None:
        for index, member in self._roster.members.items() if self._roster else ():
            if member.unfit and (pod := self._pods[self._positions[index]]).fate == "stayed":
                pod.fate = "left_out"
                self._event_log.add(Event(now, "pod_left_out", member.unfit.summary, pod.name, code=member.unfit.code))

    def _open_round(self, now: float, number: int, assignments: tuple[m.PodAssignment, ...]) -> None:
        positions = tuple(self._positions[assignment.index] for assignment in assignments)
        gpus = sum(len(self._pods[position].gpus) for position in positions)
        self._rounds.append(Round(number, now, sum(assignment.slots for assignment in assignments), gpus, positions))
        self._round = RoundObserver(self._rounds[-1], assignments, self._event_log, self.blank.report_only)
        self._keep(self._records(now))
