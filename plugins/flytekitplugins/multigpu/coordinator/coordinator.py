"""The job's one decision maker: members, rounds and the verdict."""

from __future__ import annotations

from collections.abc import Callable

from ..hangs.core.watch import HangWatch
from ..health.core.gate import HealthGate
from ..leftovers.core.rules import Review
from ..protocol import diagnoses
from ..protocol import messages as m
from ..protocol.actions import Action, Diagnosed, Disconnect, Finish, Log, PodGone, Send, Store, Wake
from ..protocol.failure import Failure, name_some
from ..protocol.roster import Member, Roster
from ..protocol.wire import Message
from ..settings.platform import Settings
from ..settings.values import format_duration
from .forming import Forming
from .restarts import RestartBudget
from .round import CurrentRound, RoundState

# How long a killed rank may take to disappear. Freeing a GPU's memory alone can take many seconds.
KILL_TIMEOUT = 60.0
_SMALL_JOB = 32
_LOOK_GAP_PER_POD = 0.0002
_FIRST_WAITING_NOTICE = 10.0
_LONGEST_NOTICE_GAP = 120.0


class Coordinator:
    """Each public method takes the time and one event, and returns what to do about it."""

    def __init__(
        self, settings: Settings, lead: m.Hello, now: float, name_of: Callable[[int], str] = "number {}".format
    ) -> None:
        self._settings = settings
        self._total_at = now + settings.timeouts.total
        self._last_tick = now
        self.roster = Roster(settings.job, lead.index, name_of)
        self.roster.add(lead, now)
        self._health_gate = HealthGate(settings, self.roster)
        self._leftovers = Review()
        self._budget = RestartBudget(settings.max_restarts)
        self._forming: Forming | None = Forming(settings, self.roster, now)
        self._next_notice = now + _FIRST_WAITING_NOTICE
        self._next_look = self._wake_at = now
        self._leavers: list[Member] = []
        self._round: CurrentRound | None = None
        self._rounds_opened = 0
        self._code: tuple[str, str | None] | None = None
        self._verdict: m.Verdict | None = None
        self._stored: m.Verdict | None = None
        self._finished = False
        self._actions: list[Action] = []

    @property
    def is_forming(self) -> bool:
        return self._forming is not None

    @property
    def has_concluded(self) -> bool:
        return self._verdict is not None

    @property
    def _has_begun(self) -> bool:
        return self._rounds_opened > 0

    def joined(self, now: float, hello: m.Hello) -> list[Action]:
        """For a pod that `roster.refusal` lets in."""
        if earlier := self.roster.members.get(hello.index):
            is_same = earlier.hello.incarnation == hello.incarnation
            self._remove(
                now,
                earlier,
                "its connection broke, and it connected again" if is_same else "its container started again",
            )
        member = self.roster.add(hello, now)
        if hello.protocol != m.PROTOCOL:
            self._leave_out(now, member, diagnoses.different_protocol(hello, self.roster.lead.hello), fatal=True)
        return self._advance(now)

    def disconnected(self, now: float, index: int) -> list[Action]:
        if index in self.roster.members:
            self._remove(now, self.roster.members[index], "its connection closed")
        return self._advance(now)

    def noted(self, index: int, step: str) -> None:
        """A pod that cannot connect has left word in the blob store."""
        self.roster.last_steps[index] = step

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
        if member is None:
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
            self._tick_round(now, self._round)
        if self._forming and now >= self._next_notice:
            self._actions.append(Log(self._forming.describe(now)))
            self._next_notice = now + min(max(now - self._forming.began, _FIRST_WAITING_NOTICE), _LONGEST_NOTICE_GAP)
        if now >= self._total_at and not (self._round and self._round.watch):
            waiting = [self._forming.describe(now)] if self._forming else []
            self._conclude(now, diagnoses.task_timeout(self._settings.timeouts.total).noting(*waiting))
        return self._advance(now)

    def _on_ready(self, now: float, member: Member, ready: m.Ready) -> None:
        member.ready = ready
        if self._forming:
            self._forming.pod_became_ready(now)
        if self._has_begun:
            news = "is back" if member.index in self.roster.departed else "has come"
            self._actions.append(Log(f"{member.label} {news}, and is ready for the next round."))
        if member.index in self.roster.indexes:
            self._code = self._code or (member.name, ready.digest)
            if ready.digest != self._code[1]:
                self._leave_out(now, member, diagnoses.different_code(member, ready.digest, *self._code), fatal=True)

    def _leave_out(self, now: float, member: Member, failure: Failure, *, fatal: bool) -> None:
        """A fatal fault ends a job that has not begun. Later, healthy work goes on without the pod if it can."""
        member.unfit = member.unfit or failure
        if member.index not in self.roster.indexes or (fatal and not self._has_begun):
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
        if is_lead:
            # Stored at once: the ranks may use up the pod's grace period.
            self._conclude(now, (round.diagnosis() if round else None) or failure)

    def _remove(self, now: float, member: Member, how: str) -> None:
        self.roster.remove(member, how)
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
            round.checkpointed = True
        elif isinstance(message, m.Finishing) and member.index in round.stopping:
            round.stop_deadline = max(round.stop_deadline, now + KILL_TIMEOUT)
            if round.failure and now >= round.first_failed_at + _FIRST_WAITING_NOTICE and not round.delay_explained:
                round.delay_explained = True
                ending = f"Round {round.number} ended with {round.failure.code}: {round.failure.summary}"
                self._actions.append(Log(f"{ending} The job waits while {member.label} is {message.work}."))
        if getattr(message, "round", None) != round.number:
            return
        if (
            isinstance(message, m.Opened)
            and member.index == round.rendezvous_host
            and round.state is RoundState.OPENING
        ):
            self._start_ranks(now, round, message.rendezvous)
        elif isinstance(message, m.RankFinished) and round.hosts(member.index, message.rank):
            round.finish(message)
        elif isinstance(message, m.RankReturned) and round.hosts(member.index, message.rank):
            round.returned.add(message.rank)
        elif isinstance(message, m.RankAwaits) and round.hosts(member.index, message.rank):
            round.awaiting[message.rank] = message.what
        elif isinstance(message, m.FilesCollected) and round.collection:
            round.collection.collected(member.index, message.step)
        elif isinstance(message, m.RoundFailed) and round.stop_reason is not m.StopReason.FINISHED:
            round.fail(message.failure, now)
        elif isinstance(message, m.Relay):
            if 0 <= message.position < len(round.assignments):
                index = list(round.assignments)[message.position]
                self._actions += [Send(index, message)] if index in self.roster.members else []
        elif isinstance(message, m.Stopped):
            round.stopping.discard(member.index)

    def _tick_round(self, now: float, round: CurrentRound) -> None:
        if round.state is RoundState.RUNNING and round.watch and round.failure is None:
            self._actions += round.watch.tick(now)
        elif round.state is RoundState.OPENING and now >= round.began + self._settings.timeouts.startup:
            rendezvous_host = self.roster.members[round.rendezvous_host]
            round.fail(diagnoses.rendezvous_timeout(rendezvous_host, self._settings.timeouts.startup), now)
        elif now >= round.stop_deadline:
            for member in (self.roster.members[index] for index in sorted(round.stopping)):
                member.unfit = diagnoses.node_lost(member, (), "its ranks outlived SIGKILL, as on a wedged GPU")
                self._actions.append(Log(member.unfit.summary, warning=True))
            round.stopping.clear()

    def _advance(self, now: float) -> list[Action]:
        if self._health_gate.failure:
            self._conclude(now, self._health_gate.failure)
        if self._round:
            self._advance_round(now, self._round)
        if self._forming and self._may_look_at_every_pod(now):
            self._advance_forming(now, self._forming)
        if self._verdict is None:
            self._dismiss_leavers()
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
        if round.state is not RoundState.STOPPING:
            if round.may_convert or len(round.returned) < round.world_size or self._leftovers_allow(is_final=False):
                self._actions += round.advance_outputs(now)
            if round.succeeded and self._leftovers_allow(is_final=True):
                self._conclude(now, None, round.outputs)
            elif round.watch and round.watch.failure:
                round.fail_by_hang(round.watch.failure, now)
            elif round.failure is None and (objection := self._leftovers.objection(now)):
                round.fail(objection, now)
            if round.cause_is_known(now, self._settings.timeouts.shutdown):
                self._stop_round(now, m.StopReason.FAILED)
        if round.state is not RoundState.STOPPING or round.stopping:
            return
        self._round = None
        failure = round.diagnosis()
        if self._verdict or failure is None:
            return
        survivors = [self.roster.members[index] for index in round.assignments if index in self.roster.members]
        failure, orders = self._leftovers.round_failed(now, self._health_gate.explain(failure, survivors))
        self._actions += [*orders, Diagnosed(failure)]
        collectives = round.watch.collectives if round.watch else 0
        if final := self._budget.spend(round.number, failure, checkpointed=round.checkpointed, collectives=collectives):
            self._conclude(now, final)
            return
        count = f"{self._budget.used} of {self._settings.max_restarts}" if failure.charged else "at no charge"
        self._actions.append(
            Log(f"Restarting ({count}) after {failure.code}: {failure.summary}", warning=True, reported=True)
        )
        self._forming = Forming(self._settings, self.roster, now, after=failure)
        self._next_notice = now + _FIRST_WAITING_NOTICE
        self._actions += self._health_gate.round_failed(now, failure, survivors)

    def _leftovers_allow(self, *, is_final: bool) -> bool:
        cleared, requests = self._leftovers.clear(self.roster.members, is_final=is_final)
        self._actions += requests
        return cleared

    def _advance_forming(self, now: float, forming: Forming) -> None:
        chosen = forming.choose(now)
        self._actions += self._health_gate.advance(now, chosen)
        if failure := self._health_gate.failure or (None if self._health_gate.busy else forming.failure(now)):
            self._conclude(now, failure)
        elif chosen and all(member.usable for member in chosen) and self._health_gate.has_cleared(chosen):
            self._open_round(now, chosen)

    def _open_round(self, now: float, chosen: list[Member]) -> None:
        assignments = self.roster.assignments(chosen)
        # horovodrun runs on the lead; torch expects its store beside rank 0.
        rendezvous_host = self.roster.lead if self._settings.job.launcher == "horovod" else chosen[0]
        self._forming = None
        self._round = round = CurrentRound(
            self._rounds_opened,
            {assignment.index: assignment for assignment in assignments},
            rendezvous_host.index,
            now,
        )
        self._rounds_opened += 1
        self._actions += [Log(text, warning=True) for text in diagnoses.version_warnings(chosen)]
        pods = name_some(assignment.name for assignment in assignments)
        self._actions.append(Log(f"Round {round.number}: starting a world of {round.world_size} on {pods}"))
        self._actions.append(
            Send(
                rendezvous_host.index,
                m.Open(round.number, self.roster.address_of(rendezvous_host, chosen), assignments),
            )
        )

    def _start_ranks(self, now: float, round: CurrentRound, rendezvous: m.Rendezvous) -> None:
        assignments = tuple(round.assignments.values())
        self._leftovers.round_started(now, round.number)
        round.watch = HangWatch(self._settings, round.number, assignments, now, self._total_at)
        for position, assignment in enumerate(assignments):
            own = m.Rendezvous(
                rendezvous.shared, {str(r): rendezvous.by_rank.get(str(r), {}) for r in assignment.ranks}
            )
            start = m.Start(
                round.number,
                assignment,
                position,
                len(assignments),
                round.world_size,
                own,
                self._budget.used,
                self._settings.max_restarts - self._budget.used,
            )
            self._actions.append(Send(assignment.index, start))

    def _stop_round(self, now: float, stop_reason: m.StopReason) -> None:
        round = self._round
        if round is None or round.state is RoundState.STOPPING:
            return
        round.stop_reason = stop_reason
        round.stopping = {*round.assignments, round.rendezvous_host} & self.roster.members.keys()
        round.stop_deadline = now + self._settings.timeouts.shutdown + KILL_TIMEOUT
        if failure := round.diagnosis():
            self._actions.append(Diagnosed(failure))
        stop = m.Stop(round.number, stop_reason, failure.rank if failure else None)
        self._actions += [Send(index, stop) for index in sorted(round.stopping)]

    def _dismiss_leavers(self) -> None:
        """A leaving pod stays until the round's fate is known: if that is a verdict, it may exit cleanly."""
        round = self._round
        self._leavers = [member for member in self._leavers if self.roster.members.get(member.index) is member]
        for member in {member.index: member for member in self._leavers}.values():
            if not (round and round.state is RoundState.STOPPING and member.index in round.assignments):
                self._actions.append(Send(member.index, m.Dismiss("it got SIGTERM")))
                self._actions.append(Disconnect(member.index))
                self.roster.remove(member, "it got SIGTERM")

    def _conclude(self, now: float, failure: Failure | None, outputs: m.HeldOutputs | None = None) -> None:
        if self._verdict is not None:
            return
        if failure:
            failure = failure.noting(*diagnoses.full_disks(self.roster.hosts()), *self._budget.history(failure))
        self._verdict = m.Verdict(failure, outputs)
        self._forming = None
        self._actions.append(Store(self._verdict))
        self._stop_round(now, m.StopReason.FAILED if failure else m.StopReason.FINISHED)

    def _drain(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions
