"""Takes one round from its opening to its stop: what its pods are told, and what their messages mean for it."""

from __future__ import annotations

from ..hangs.core.watch import HangWatch
from ..leftovers.core.rules import Review
from ..protocol import diagnoses
from ..protocol import messages as m
from ..protocol.actions import Action, Diagnosed, Log, Send
from ..protocol.failure import name_some
from ..protocol.roster import Member, Roster
from ..protocol.wire import Message
from ..settings.platform import Settings
from .restarts import RestartBudget
from .round import CurrentRound, RoundState

# How long a killed rank may take to disappear. Freeing a GPU's memory alone can take many seconds.
KILL_TIMEOUT = 60.0
_SLOW_STOP_NOTICE = 10.0


class RoundControl:
    def __init__(
        self,
        settings: Settings,
        roster: Roster,
        leftovers: Review,
        budget: RestartBudget,
        total_at: float,
        actions: list[Action],
    ) -> None:
        """It adds to `actions`, which are the coordinator's."""
        self._settings = settings
        self._roster = roster
        self._leftovers = leftovers
        self._budget = budget
        self._total_at = total_at
        self._actions = actions

    def open(self, now: float, number: int, chosen: list[Member]) -> CurrentRound:
        assignments = self._roster.assignments(chosen)
        # horovodrun runs on the lead; torch expects its store beside rank 0.
        host = self._roster.lead if self._settings.job.launcher == "horovod" else chosen[0]
        round = CurrentRound(number, {assignment.index: assignment for assignment in assignments}, host.index, now)
        self._actions += [Log(text, warning=True) for text in diagnoses.version_warnings(chosen)]
        pods = name_some(assignment.name for assignment in assignments)
        self._actions.append(Log(f"Round {number}: starting a world of {round.world_size} on {pods}"))
        self._actions.append(Send(host.index, m.Open(number, self._roster.address_of(host, chosen), assignments)))
        return round

    def handle(self, now: float, round: CurrentRound, member: Member, message: Message) -> None:
        if isinstance(message, m.Finishing) and member.index in round.stopping:
            round.stop_deadline = max(round.stop_deadline, now + KILL_TIMEOUT)
            if round.failure and now >= round.first_failed_at + _SLOW_STOP_NOTICE and not round.delay_explained:
                round.delay_explained = True
                ending = f"Round {round.number} ended with {round.failure.code}: {round.failure.summary}"
                self._actions.append(Log(f"{ending} The job waits while {member.label} is {message.work}."))
        if getattr(message, "round", None) != round.number:
            return
        round.heard(member.index, message)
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
                self._actions += [Send(index, message)] if index in self._roster.members else []
        elif isinstance(message, m.Stopped):
            round.stopping.discard(member.index)

    def tick(self, now: float, round: CurrentRound) -> None:
        if round.state is RoundState.RUNNING and round.watch and round.failure is None:
            self._actions += round.watch.tick(now)
        elif round.state is RoundState.OPENING and now >= round.began + self._settings.timeouts.startup:
            rendezvous_host = self._roster.members[round.rendezvous_host]
            round.fail(diagnoses.rendezvous_timeout(rendezvous_host, self._settings.timeouts.startup), now)
        elif now >= round.stop_deadline:
            for member in (self._roster.members[index] for index in sorted(round.stopping)):
                member.unfit = diagnoses.node_lost(member, (), "its ranks outlived SIGKILL, as on a wedged GPU")
                self._actions.append(Log(member.unfit.summary, warning=True))
            round.stopping.clear()

    def advance(self, now: float, round: CurrentRound) -> bool:
        """For a round that has not been told to stop. Returns whether it has succeeded."""
        if round.may_convert or len(round.returned) < round.world_size or self._leftovers_allow(is_final=False):
            self._actions += round.advance_outputs(now)
        if round.succeeded and self._leftovers_allow(is_final=True):
            return True
        if round.watch and round.watch.failure:
            round.fail_by_hang(round.watch.failure, now)
        elif round.failure is None and (objection := self._leftovers.objection(now)):
            round.fail(objection, now)
        self._actions += round.advance_hearing(now)
        if round.cause_is_known(now, self._settings.timeouts.shutdown):
            self.stop(now, round, m.StopReason.FAILED)
        return False

    def stop(self, now: float, round: CurrentRound, stop_reason: m.StopReason) -> None:
        round.stop_reason = stop_reason
        round.stopping = {*round.assignments, round.rendezvous_host} & self._roster.members.keys()
        round.stop_deadline = now + self._settings.timeouts.shutdown + KILL_TIMEOUT
        if failure := round.diagnosis():
            self._actions.append(Diagnosed(failure))
        is_last = bool(failure and self._budget.refusal(failure, round.watch.collectives if round.watch else 0))
        stop = m.Stop(round.number, stop_reason, failure.rank if failure else None, is_last)
        self._actions += [Send(index, stop) for index in sorted(round.stopping)]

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
                self._budget.account.total,
                self._budget.left,
            )
            self._actions.append(Send(assignment.index, start))

    def _leftovers_allow(self, *, is_final: bool) -> bool:
        cleared, requests = self._leftovers.clear(self._roster.members, is_final=is_final)
        self._actions += requests
        return cleared
