"""The job's one decision maker: members, rounds and the verdict."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ..health.core.gate import HealthGate
from ..leftovers.core.rules import Review
from ..protocol import diagnoses
from ..protocol import messages as m
from ..protocol.actions import Action, Diagnosed, Disconnect, Finish, Log, PodGone, Renew, Resign, Send, Store, Wake
from ..protocol.failure import Failure
from ..protocol.roster import Member, Roster
from ..protocol.wire import Message
from ..settings.platform import Settings
from ..settings.values import format_duration
from ..storage.outage import OUTAGE_TIMEOUT
from .forming import Forming
from .growth import Growth
from .record import Code, Handover, Succession
from .restarts import RestartBudget
from .round import CurrentRound, RoundState
from .round_control import RoundControl
from .system_retries import SystemRetries, asks_for_system_retry
from .term import Term

_SMALL_JOB = 32
_LOOK_GAP_PER_POD = 0.0002
_FIRST_WAITING_NOTICE = 10.0
_LONGEST_NOTICE_GAP = 120.0


class Coordinator:
    """Each public method takes the time and one event, and returns what to do about it."""

    def __init__(
        self,
        settings: Settings,
        lead: m.Hello,
        now: float,
        name_of: Callable[[int], str] = "number {}".format,
        succession: Succession | None = None,
        *,
        any_pod_leads: bool = False,
        replaces_pods: bool = True,
        retries_in_attempt: bool = False,
    ) -> None:
        """Without `succession` the attempt has no other lead, before or after. With it, rounds wait for `renewed`.

        The switches are the Cluster's and the Invocation's of these names.
        """
        is_fenced, succession = succession is not None, succession or Succession()
        handover = succession.handover
        self._settings = settings
        self._began = now - handover.elapsed
        self._total_at = self._began + settings.timeouts.total
        self._last_tick = now
        self.roster = Roster(settings.job, lead.index, name_of)
        self._term = Term(
            settings, self.roster, succession, is_fenced=is_fenced, can_hand_over=is_fenced and any_pod_leads
        )
        self._health_gate = HealthGate(settings, self.roster, succession.term, is_proven=lead.has_run)
        self._leftovers = Review(has_checkpoint=handover.restarts.has_checkpoint)
        self._budget = RestartBudget(settings, handover.restarts)
        self._retries = SystemRetries(settings.system_retries, handover.relaunches)
        self._bounds_retries = retries_in_attempt and is_fenced
        self._restarts_all_pods = self._bounds_retries and not replaces_pods
        self._growth = Growth(settings, self.roster)
        self._predecessor = succession
        self._interruption: Failure | None = None
        self._forming: Forming | None = Forming(settings, self.roster, now)
        self._blocked_since = math.inf
        self._next_notice = now + _FIRST_WAITING_NOTICE
        self._next_look = self._wake_at = now
        self._leavers: list[Member] = []
        self._round: CurrentRound | None = None
        self._asks_for_checkpoints = False
        self._code = handover.code
        self._verdict: m.Verdict | None = None
        self._stored: m.Verdict | None = None
        self._finished = False
        self._actions: list[Action] = []
        self._control = RoundControl(
            settings, self.roster, self._leftovers, self._budget, self._total_at, self._actions
        )
        self._add(now, lead)
        if reason := succession.loss or handover.interruption:
            self._actions.append(Diagnosed(reason))
        if succession.loss and self._restarts_all_pods and not lead.has_run:
            # All pods are new, so this is the system retry that the last lead had no time to count.
            if not asks_for_system_retry(loss := self._retries.charge(succession.loss)):
                self._conclude(now, loss)
        elif succession.loss:
            self._restart_after(now, succession.loss)

    @property
    def is_forming(self) -> bool:
        return self._forming is not None

    @property
    def has_concluded(self) -> bool:
        return self._verdict is not None

    def handover(self, now: float) -> Handover:
        is_last = self._term.is_over or self.has_concluded
        return Handover(
            self._term.last_round,
            self._term.next_round + (not is_last),
            self._budget.account,
            self._interruption,
            round(now - self._began, 1),
            self._code,
            tuple(index for index in self.roster.indexes if index not in self.roster.members),
            self._retries.account,
        )

    def renewed(self, now: float, holds_until: float, stored: Handover) -> list[Action]:
        """The store has that handover, and no pod can take this lead for dead before `holds_until`."""
        self._term.renewed(holds_until, stored.free_round)
        return self._advance(now)

    def joined(self, now: float, hello: m.Hello) -> list[Action]:
        """For a pod that `roster.refusal` lets in."""
        if earlier := self.roster.members.get(hello.index):
            is_same = earlier.hello.incarnation == hello.incarnation
            self._remove(
                now,
                earlier,
                "its connection broke, and it connected again" if is_same else "its container started again",
            )
        member = self._add(now, hello)
        if self.roster.has_restarted(hello):
            self._actions.append(Log(diagnoses.container_restarted(member), warning=True, reported=True))
        if hello.protocol != m.PROTOCOL:
            self._leave_out(now, member, diagnoses.different_protocol(hello, self.roster.lead.hello), fatal=True)
        return self._advance(now)

    def disconnected(self, now: float, index: int) -> list[Action]:
        if index in self.roster.members:
            self._remove(now, self.roster.members[index], "its connection closed")
        return self._advance(now)

    def noted(self, index: int, note: m.Note) -> None:
        """A pod that cannot connect has left word in the blob store."""
        self._term.noted(index, note.serial)
        if note.obstacle:
            self.roster.last_steps[index] = note.obstacle

    def store_was_down(self, since: float, now: float) -> None:
        """Pods need the blob store to find the lead and to get the code, so that time does not count against them."""
        if self._forming:
            self._forming.excuse(since, now)

    def woken(self, now: float) -> list[Action]:
        self._next_look = now
        return self._advance(now)

    def stored(self, now: float, verdict: m.Verdict) -> list[Action]:
        self._stored = verdict
        return self._advance(now)

    def overruled(self, now: float, verdict: m.Verdict) -> list[Action]:
        """Another pod took the lead for dead, and has stored the verdict."""
        self._verdict = self._stored = verdict
        self._forming = None
        self._stop_round(now, m.StopReason.FAILED)
        return self._advance(now)

    def received(self, now: float, index: int, message: Message) -> list[Action]:
        member = self.roster.members.get(index)
        if member is None or self._term.is_over:
            return []
        member.last_heard = now
        if isinstance(message, m.Heartbeat):
            member.heartbeat = message
        elif isinstance(message, m.Ready):
            self._on_ready(now, member, message)
        elif isinstance(message, m.Unfit):
            self._leave_out(now, member, message.failure, fatal=not message.failure.recoverable)
        elif isinstance(message, m.DiskFull):
            member.full_disk = message.directory
        elif isinstance(message, m.Leaving):
            self._on_leaving(now, member)
        elif self._round:
            self._on_round_message(now, self._round, member, message)
        if self._round and self._round.watch and self._round.state is RoundState.RUNNING:
            self._actions += self._round.watch.handle(now, index, message)
        if self._verdict is None:
            self._actions += self._health_gate.handle(now, index, message)
            self._actions += self._leftovers.handle(index, message)
        # Heartbeats are most of the traffic, and decide nothing.
        return self._drain() if isinstance(message, m.Heartbeat) else self._advance(now)

    def tick(self, now: float) -> list[Action]:
        timeout = self._settings.timeouts.node_lost
        # While the lead itself was not running it could hear nobody, and that is not the others' silence.
        stalled = max(0.0, now - self._last_tick - 2 * self._settings.beat_interval)
        self._last_tick = now
        for member in list(self.roster.members.values()):
            member.last_heard = min(now, member.last_heard + stalled)
            if now - member.last_heard > timeout and member is not self.roster.lead:
                self._actions.append(Disconnect(member.index))
                self._remove(now, member, f"it has been silent for {format_duration(timeout)}")
        if self._round:
            self._control.tick(now, self._round)
        if self._forming and now >= self._next_notice:
            self._actions.append(Log(self._forming.describe(now)))
            self._next_notice = now + min(max(now - self._forming.began, _FIRST_WAITING_NOTICE), _LONGEST_NOTICE_GAP)
        if now >= self._total_at and not (self._round and self._round.watch):
            waiting = [self._forming.describe(now)] if self._forming else []
            self._conclude(now, diagnoses.task_timeout(self._settings.timeouts.total).noting(*waiting))
        return self._advance(now)

    def _add(self, now: float, hello: m.Hello) -> Member:
        before = self._predecessor
        if hello.has_run and self._forming and self._forming.after is None:
            # The job has kept some of its pods, so it was not resumed, and this is a restart.
            self._forming.take_over(before.loss or before.handover.interruption, before.handover.absent)
        return self.roster.add(hello, now)

    def _on_ready(self, now: float, member: Member, ready: m.Ready) -> None:
        member.ready = ready
        self._growth.pod_became_ready(now, member.index)
        if self._forming:
            self._forming.pod_became_ready(now)
        if self._term.has_opened_a_round:
            news = "is back" if member.index in self.roster.departed else "has come"
            self._actions.append(Log(f"{member.label} {news}, and is ready for the next round."))
        if member.index in self.roster.indexes:
            code = self._code = self._code or Code(member.name, ready.digest)
            if ready.digest != code.digest:
                failure = diagnoses.different_code(member, ready.digest, code.pod, code.digest)
                self._leave_out(now, member, failure, fatal=True)

    def _leave_out(self, now: float, member: Member, failure: Failure, *, fatal: bool) -> None:
        """A fatal fault ends a job that has not begun. Later, healthy work goes on without the pod if it can."""
        member.unfit = member.unfit or failure
        if member.index not in self.roster.indexes or (fatal and self._term.last_round < 0):
            self._conclude(now, failure)
        elif self._settings.job.pods > 1:
            self._actions.append(Log(f"Leaving out {member.label}: {failure.summary}", warning=True, reported=True))

    def _on_leaving(self, now: float, member: Member) -> None:
        member.leaving = True
        self._leavers.append(member)
        round = self._round
        failure = diagnoses.preempted(member, round.unfinished_on(member.index) if round else ())
        is_lead = member is self.roster.lead
        if round and round.stop_reason is not m.StopReason.FINISHED and (is_lead or round.needs(member.index)):
            round.fail(failure, now)
            self._stop_round(now, m.StopReason.PREEMPTED)
        elif round:
            round.departures[member.index] = failure
        if is_lead and not self._term.is_leaving:
            self._term.sigterm_at, self._interruption = now, self._interruption or failure
            self._actions += [Renew(), Wake(self._term.hand_over_at(ranks_are_gone=True))]

    def _remove(self, now: float, member: Member, how: str) -> None:
        self.roster.remove(member, how)
        self._growth.pod_left(now, member.index)
        self._actions.append(PodGone(member.index, how, now - member.last_heard))
        round = self._round
        if round and member.index in {*round.assignments, round.rendezvous_host}:
            round.stopping.discard(member.index)
            failure = diagnoses.node_lost(member, round.unfinished_on(member.index), how)
            if round.stop_reason is not m.StopReason.FINISHED and round.needs(member.index):
                round.fail(failure, now)
                return
            round.departures.setdefault(member.index, failure)
        if self._verdict is None and not member.leaving:
            self._actions.append(Log(f"{member.label} is gone: {how}", warning=True))

    def _on_round_message(self, now: float, round: CurrentRound, member: Member, message: Message) -> None:
        if isinstance(message, m.Progressed):
            self._on_checkpoint(now, round, message)
        elif isinstance(message, m.Resumed):
            self._on_resumed(message.step)
        elif isinstance(message, m.AskedForCheckpoint):
            self._asks_for_checkpoints = True
        else:
            self._control.handle(now, round, member, message)

    def _on_resumed(self, step: int | None) -> None:
        self._budget.resumed(step)
        self._asks_for_checkpoints = True
        if self._retries.resumed(step):
            self._actions.append(Renew())

    def _on_checkpoint(self, now: float, round: CurrentRound, saved: m.Progressed) -> None:
        was_used = self._budget.used
        if not self._budget.saved(saved.step):
            return
        if (saved.is_stored and self._retries.progressed(saved.step)) or self._budget.used != was_used:
            self._actions.append(Renew())
        is_training = round.state is RoundState.RUNNING and not (round.failure or round.returned or round.awaiting)
        can_stop = is_training and saved.is_whole and self._asks_for_checkpoints
        if can_stop and (newcomers := self._growth.newcomers(now, round.assignments)):
            round.fail(diagnoses.growing(newcomers), now)
            self._stop_round(now, m.StopReason.PREEMPTED)  # Ranks that save on SIGTERM get their time.

    def _advance(self, now: float) -> list[Action]:
        if self._term.is_over:
            return self._drain()
        if self._health_gate.failure:
            self._conclude(now, self._health_gate.failure)
        if self._round:
            self._advance_round(now, self._round)
        if self._term.is_leaving and self._verdict is None:
            self._advance_leaving(now)
        elif self._forming and self._may_look_at_every_pod(now):
            self._advance_forming(now, self._forming)
        if self._verdict is None and not self._term.is_leaving:
            self._dismiss_leavers(now)
        elif self._stored and self._round is None and not self._finished:
            self._finished = True
            self._actions.append(Finish(self._stored))
        return self._drain()

    def _may_look_at_every_pod(self, now: float) -> bool:
        """In a large job, a look for each pod's each message would be quadratic. They are taken together instead."""
        pods = self._settings.job.pods
        if now >= self._next_look:
            self._next_look = now + (pods * _LOOK_GAP_PER_POD if pods > _SMALL_JOB else 0.0)
            return True
        if self._wake_at != self._next_look:
            self._wake_at = self._next_look
            self._actions.append(Wake(self._next_look))
        return False

    def _advance_round(self, now: float, round: CurrentRound) -> None:
        if round.state is not RoundState.STOPPING and self._control.advance(now, round):
            self._conclude(now, None, round.outputs)
        if round.state is not RoundState.STOPPING or round.stopping:
            return
        self._round = None
        failure = round.diagnosis()
        if self._verdict or failure is None:
            return
        survivors = [self.roster.members[index] for index in round.assignments if index in self.roster.members]
        failure, orders = self._leftovers.round_failed(now, self._health_gate.explain(failure, survivors))
        self._actions += [*orders, Diagnosed(failure)]
        self._forming = Forming(self._settings, self.roster, now, after=failure)
        self._next_notice = now + _FIRST_WAITING_NOTICE
        if self._restart_after(now, failure, round.watch.collectives if round.watch else 0):
            self._actions += self._health_gate.round_failed(now, failure, survivors)

    def _restart_after(self, now: float, failure: Failure, collectives: int = 0) -> bool:
        """Ends the job if the budget allows no restart."""
        if final := self._budget.refusal(failure, collectives):
            self._conclude(now, final)
            return False
        if not self._term.is_leaving:
            count = self._budget.describe_next(failure)
            self._actions.append(
                Log(f"Restarting ({count}) after {failure.code}: {failure.summary}", warning=True, reported=True)
            )
        if failure.code == "Preempted":  # It may yet turn out to be a suspension, which is free.
            self._interruption = failure
        else:
            self._budget.charge(self._term.last_round, failure, collectives)
        return True

    def _advance_leaving(self, now: float) -> None:
        """The lead has had SIGTERM."""
        assert self._interruption is not None
        round = self._round
        cause = round.diagnosis() if round else None
        if round and cause and (final := self._budget.refusal(cause, round.watch.collectives if round.watch else 0)):
            self._conclude(now, final)
        elif not self._term.has_a_successor:
            earlier = cause or (self._forming.after if self._forming else None)
            # Such a cluster deletes this pod because another has gone.
            is_echo = self._restarts_all_pods and earlier is not None and earlier.code in ("NodeLost", "Preempted")
            # At once: the ranks may use up the pod's grace period.
            self._conclude(now, earlier if is_echo else self._interruption)
        elif final := self._budget.refusal(self._interruption):
            self._conclude(now, final)
        elif now >= self._term.hand_over_at(ranks_are_gone=round is None):
            self._resign("it got SIGTERM")

    def _resign(self, reason: str) -> None:
        self._term.is_over, self._forming = True, None
        self._actions += [Log(f"Leaving the lead to another pod: {reason}.", warning=True), Resign()]

    def _advance_forming(self, now: float, forming: Forming) -> None:
        chosen = forming.choose(now)
        self._actions += self._health_gate.advance(now, chosen)
        if self._term.is_cut_off():
            how = "the other pods cannot reach it"
            cut_off = diagnoses.lead_lost(self.roster.lead.name, how)
            self._interruption = self._interruption or replace(cut_off, charged=False)  # The round's end was charged.
            self._resign(how)
        elif failure := self._health_gate.failure or (None if self._health_gate.busy else forming.failure(now)):
            self._conclude(now, failure)
        elif not (chosen and all(member.usable for member in chosen) and self._health_gate.has_cleared(chosen)):
            self._blocked_since = math.inf
        elif not self._term.may_open(now):
            self._blocked_since = min(self._blocked_since, now)
            if now - self._blocked_since >= OUTAGE_TIMEOUT:
                self._conclude(now, diagnoses.store_outage(OUTAGE_TIMEOUT))
        elif self._charge_interruption(now):
            self._forming, self._blocked_since, self._asks_for_checkpoints = None, math.inf, False
            self._budget.round_opened()
            self._round = self._control.open(now, self._term.open_round(), chosen)
            self._actions.append(Renew())

    def _charge_interruption(self, now: float) -> bool:
        """False if the last lead's is more than the budget allows."""
        inherited, self._predecessor = self._predecessor.handover.interruption, Succession()
        has_kept_pods = any(member.hello.has_run for member in self.roster.hosts())
        if inherited and has_kept_pods and not self._restart_after(now, inherited):
            return False
        if self._interruption:
            self._budget.charge(self._term.last_round, self._interruption)
        self._interruption = None
        return True

    def _stop_round(self, now: float, stop_reason: m.StopReason) -> None:
        if self._round and self._round.state is not RoundState.STOPPING:
            self._control.stop(now, self._round, stop_reason)

    def _dismiss_leavers(self, now: float) -> None:
        """A leaving pod stays until the round's fate is known: if that is a verdict, it may exit cleanly."""
        round = self._round
        self._leavers = [member for member in self._leavers if self.roster.members.get(member.index) is member]
        for member in {member.index: member for member in self._leavers}.values():
            if not (round and round.state is RoundState.STOPPING and member.index in round.assignments):
                self._actions.append(Send(member.index, m.Dismiss("it got SIGTERM")))
                self._actions.append(Disconnect(member.index))
                self.roster.remove(member, "it got SIGTERM")
                self._growth.pod_left(now, member.index)

    def _conclude(self, now: float, failure: Failure | None, outputs: m.HeldOutputs | None = None) -> None:
        if self._verdict is not None or self._term.is_over:
            return
        if failure:
            failure = failure.noting(*diagnoses.full_disks(self.roster.hosts()), *self._budget.history(failure))
            failure = self._retries.charge(failure) if self._bounds_retries else failure
        self._verdict = m.Verdict(failure, outputs)
        self._forming = None
        self._actions.append(Store(self._verdict))
        self._stop_round(now, m.StopReason.FAILED if failure else m.StopReason.FINISHED)

    def _drain(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions
