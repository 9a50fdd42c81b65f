"""Fills in the report's record of the current round."""

from __future__ import annotations

import math
from dataclasses import replace

from ...hangs.core.reports import RankStatesReply
from ...protocol import actions
from ...protocol import messages as m
from ...protocol.failure import Failure, shorten
from ...protocol.wire import Message
from .event_log import EventLog
from .messages import LastOutput, Pace, RanksRunning
from .model import Cause, Event, EventKind, Round, Stack, Straggler
from .stragglers import StragglerWatch

_MOST_STACKS = 12
_MOST_STACK_CHARACTERS = 6_000
_MOST_STRAGGLERS = 16


class RoundObserver:
    """In the lead's agent: records one round's progress, fault and stragglers."""

    def __init__(
        self, round: Round, assignments: tuple[m.PodAssignment, ...], event_log: EventLog, report_only: bool
    ) -> None:
        self._round = round
        self._assignments = {assignment.index: assignment for assignment in assignments}
        self._event_log = event_log
        self._report_only = report_only
        self._not_running = set(self._assignments)
        self._finished: set[int] = set()
        self._first_sign = math.inf
        self._request = 0
        self._stacks: dict[tuple[str, str], list[int]] = {}
        self._stall: Cause | None = None
        self._last_output = ""
        self._stragglers = StragglerWatch(round.world_size)
        self._paces = 0
        self._stored_step: int | None = None
        self._takes_snapshots = False

    def heard(self, now: float, index: int, message: Message) -> None:
        round = self._round
        if index not in self._assignments or getattr(message, "round", round.number) != round.number:
            return
        match message:
            case m.RankFinished(_, rank) if round.ended is None:
                self._finished.add(rank)
            case m.RoundFailed():
                self._first_sign = min(self._first_sign, now)
            case m.Progressed():
                self._on_checkpoint(now, message)
            case m.Resumed(step) if not round.resumed:
                round.resumed, round.resumed_step = True, step
                self._say(
                    now, "checkpoint_resumed", f"Round {round.number} resumed from {_checkpoint(step)}.", step=step
                )
            case RanksRunning() if index in self._not_running and round.ended is None:
                self._not_running.remove(index)
                if not self._not_running:
                    round.running = now
                    self._say(now, "round_running", f"Every rank of round {round.number} is running.")
            case RankStatesReply(_, number, _, stacks) if number >= self._request:
                if number > self._request:
                    self._request, self._stacks = number, {}
                for stack in stacks:
                    self._stacks.setdefault((stack.text, stack.child), []).extend(stack.ranks)
            case LastOutput(_, text) if round.cause:
                self._last_output = round.cause.last_output = text
            case Pace() if round.ended is None:
                self._on_pace(now, self._assignments[index], message)

    def decided(self, now: float, action: actions.Action) -> None:
        round = self._round
        match action:
            case actions.Send(_, m.Start(position=0)):
                self._say(now, "round_started", f"Round {round.number} started, with a world of {round.world_size}.")
            case actions.Send(_, m.Stop(stop_reason="finished")) if round.ended is None:
                round.ended = now
            case actions.Stalled(failure, culprits, waiters, lasted):
                stacks = self._grouped_stacks(set(culprits))
                stall = replace(Cause.of(failure), culprits=culprits, waiters=waiters, stacks=stacks)
                if self._report_only:
                    round.would_have_killed = stall
                    self._say(now, "would_have_killed", failure.summary, failure=failure)
                else:
                    self._stall, self._first_sign = stall, min(self._first_sign, now - lasted)
            case actions.Diagnosed(Failure(code="Growing") as growing):
                if round.ended is None:
                    round.ended, round.grew = now, True
                    self._say(now, "world_grows", f"Round {round.number} is stopped: {growing.summary}")
            case actions.Diagnosed(failure):
                self._on_diagnosis(now, failure)

    def shift(self, offset: float) -> None:
        self._first_sign += offset

    def fell_silent(self, since: float, index: int) -> None:
        if index in self._assignments and not self._finished.issuperset(self._assignments[index].ranks):
            self._first_sign = min(self._first_sign, since)

    def _on_checkpoint(self, now: float, saved: m.Progressed) -> None:
        """A snapshot keeps work from when it is taken. Only one that is stored is an event."""
        round, step = self._round, saved.step
        is_repeat = step is not None and step == self._stored_step
        if not saved.is_stored or not (is_repeat or self._takes_snapshots):
            round.checkpoints += 1
            round.last_checkpoint, round.last_checkpoint_step = now, step
        self._takes_snapshots |= not saved.is_stored
        if saved.is_stored and not is_repeat:
            self._stored_step = step
            self._say(now, "checkpoint_saved", f"Saved {_checkpoint(step)}.", step=step)

    def _on_diagnosis(self, now: float, failure: Failure) -> None:
        record, cause = self._round, Cause.of(failure)
        if self._stall and self._stall.summary == cause.summary:
            cause = self._stall
        elif failure.code == "TaskTimeout":
            cause = replace(cause, culprits=(), stacks=self._grouped_stacks(set()))
        elif failure.rank is None:
            cause.culprits = next((tuple(s.ranks) for s in self._assignments.values() if s.name == failure.pod), ())
        if record.cause and record.cause.rank == cause.rank:
            cause.last_output = self._last_output
        if record.cause is None or record.cause.summary != cause.summary:
            self._say(now, "fault", failure.summary, failure=failure)
        if record.ended is None:
            record.ended, record.finished = now, tuple(sorted(self._finished))
            record.seconds_to_detect = round(now - min(now, self._first_sign), 3)
        record.cause, record.grew = cause, False

    def _grouped_stacks(self, culprits: set[int]) -> tuple[Stack, ...]:
        """The culprits' come first, and then the rarest."""
        stacks = [Stack(tuple(sorted(set(ranks))), text, child) for (text, child), ranks in self._stacks.items()]
        stacks.sort(key=lambda stack: (culprits.isdisjoint(stack.ranks), bool(stack.child), len(stack.ranks)))
        return tuple(replace(s, text=shorten(s.text, _MOST_STACK_CHARACTERS)) for s in stacks[:_MOST_STACKS])

    def _on_pace(self, now: float, assignment: m.PodAssignment, pace: Pace) -> None:
        for rank, looks, waits in zip(assignment.ranks, pace.looks, pace.waits, strict=False):
            self._stragglers.add(rank, looks, waits)
        self._paces += 1
        if self._paces % len(self._assignments):
            return
        for lag in self._stragglers.judge()[: _MOST_STRAGGLERS - len(self._round.stragglers)]:
            pod = next(each.name for each in self._assignments.values() if lag.rank in each.ranks)
            self._round.stragglers += (Straggler(lag.rank, pod, round(lag.slowdown, 2), round(lag.peers_wait, 3)),)
            text = (
                f"rank {lag.rank} on pod {pod} is a straggler: it takes about {lag.slowdown:.1f} times as long between "
                f"collectives as its peers, which lose {lag.peers_wait:.0%} of their time to it. It is not stopped."
            )
            self._event_log.add(Event(now, "straggler", text, pod, self._round.number, lag.rank))

    def _say(
        self, now: float, kind: EventKind, text: str, *, step: int | None = None, failure: Failure | None = None
    ) -> None:
        event = Event(now, kind, text, round=self._round.number, step=step)
        self._event_log.add(replace(event, pod=failure.pod, rank=failure.rank, code=failure.code) if failure else event)


def _checkpoint(step: int | None) -> str:
    return "Flyte's checkpoint" if step is None else f"the checkpoint of step {step}"
