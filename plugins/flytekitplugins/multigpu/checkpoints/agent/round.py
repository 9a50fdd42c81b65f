"""One round's checkpoint calls in one pod. It joins the ranks, the worker, and the first pod's grouper."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...hangs.core.rank_messages import COUNTS_WANTED, DOORBELL, CollectivesBegun
from ...protocol import wire
from ...protocol.failure import name_ranks
from ...protocol.messages import Progressed, RankFinished, Relay, RoundFailed, Start
from ...protocol.wire import Message
from ...system.logs import log
from ..core import messages as c
from ..core import training_messages as t
from ..core.grouping import Grouper, is_further
from .worker_link import CheckpointWorker, Standby

_NOTICE_AFTER = 30.0
_WAIT_FOR_DECISION = 2.0
_WAIT_FOR_INSPECTION = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


@dataclass
class _Call:
    id: int
    step: int
    at: float
    """The time of day."""
    is_working: bool = False
    is_noticed: bool = False


@dataclass
class _Undecided:
    counts: dict[str, int]
    went_on: set[int] = field(default_factory=set)
    wait: float = _WAIT_FOR_DECISION
    """For the grouper's word, once the pod's ranks have ended."""


class CheckpointRound:
    def __init__(
        self,
        pod: Pod,
        order: c.KeepCheckpoints,
        start: Start,
        ranks: list[Rank],
        scratch: Path,
        standby: Standby,
    ) -> None:
        self.number = start.round
        self._pod = pod
        self._position = start.position
        self._scratch = scratch
        self._ranks = {rank.number: rank for rank in ranks}
        self._worker = CheckpointWorker(pod, order, standby, self._from_worker, self._worker_lost)
        wait = min(pod.settings.timeouts.hang, pod.settings.timeouts.idle) / 2
        self._grouper = Grouper(start.round, start.pods, start.world_size, wait) if start.position == 0 else None
        self._calls: dict[int, _Call] = {}
        self._ids = itertools.count()
        self._fetches: dict[int, tuple[int, int]] = {}
        """For each request to the worker, the rank and its own id."""
        self._snapshots: set[tuple[c.SaveId, int]] = set()
        self._undecided: dict[c.SaveId, _Undecided] = {}
        self._held: set[c.SaveId] = set()
        """The saves of which this pod has a part."""
        self._last_step: int | None = None
        self._kept: t.StoreSnapshot | None = None
        """A training's newest snapshot, if it has not been sent to the store."""
        self._ended: dict[int, c.Ending] = {}
        self._has_told_ranks = self._is_hurried = self._is_advancing = False
        self._look_time = 0.0
        self._asking: asyncio.Task[None] | None = None
        self._pause = _FIRST_PAUSE

    @property
    def is_in_use(self) -> bool:
        return self._worker.is_running

    def from_rank(self, rank: Rank, message: Message) -> None:
        if rank is not self._ranks.get(rank.number):
            return
        match message:
            case c.LatestWanted():
                self._fetches[id := next(self._ids)] = rank.number, message.id
                self._worker.send(replace(message, id=id))
            case t.TrainingRequest():
                self._fetches[id := next(self._ids)] = rank.number, message.id
                self._for_training(replace(message, id=id))
            case t.SnapshotKept(request):
                self._kept = request
            case c.SaveWanted():
                self._calls[rank.number] = _Call(message.id, message.step, time.time())
                self._to_grouper(c.SaveCalled(self._position, rank.number, message))
            case CollectivesBegun(counts):
                self._compare(rank.number, counts)
            case RankFinished():
                self._end([rank.number], c.Ending.RETURNED)
            case RoundFailed(_, failure) if self._is_hurried and failure.code in ("RankCrashed", "Preempted"):
                self._end([rank.number], c.Ending.RETURNED)  # After SIGTERM, a rank reports its return so.

    def relayed(self, relay: Relay) -> None:
        self._receive(wire.decode(relay.line.encode()))

    def hurry(self) -> None:
        self._is_hurried = True
        if self._worker.is_running:
            self._worker.send(c.Hurry())

    def beat(self) -> None:
        if self._pod.leave_deadline < math.inf and not self._is_hurried:
            self.hurry()
        if self._is_hurried:
            gone = [n for n, rank in self._ranks.items() if rank.worker and rank.worker.process.status is not None]
            self._end(gone, c.Ending.PREEMPTED)
        if self._grouper:
            self._advance_soon(self._grouper)
        overdue = time.time() - min(_NOTICE_AFTER, self._pod.settings.timeouts.hang / 2)
        late = [call for call in self._calls.values() if call.at < overdue and not (call.is_working or call.is_noticed)]
        if late and (missing := self._ranks.keys() - self._calls.keys()):
            log.warning(f"The save of step {late[0].step} is waiting for {name_ranks(missing)}, which may be writing.")
        for call in late:
            call.is_noticed = True

    async def finish(self, *, may_be_last: bool) -> None:
        """The ranks are gone. Other pods' may still save, so this goes on answering the grouper until `close`."""
        if self._kept and (may_be_last or self._is_hurried):
            self._for_training(replace(self._kept, id=next(self._ids)))
        self._end(list(self._ranks), c.Ending.PREEMPTED if self._is_hurried else c.Ending.FAILED)
        if self._last_step is None:
            if not (self._undecided or self._is_hurried):
                await self._worker.stop()
            return
        began = time.monotonic()
        while waits := [self._undecided[save].wait for save in self._held & self._undecided.keys()]:
            if time.monotonic() > min(began + max(waits), self._pod.leave_deadline):
                break
            await asyncio.sleep(0.01)
        await self._worker.finish(self._last_step)

    async def close(self) -> None:
        self._undecided.clear()
        await self._worker.stop()

    def _for_training(self, request: t.TrainingRequest) -> None:
        if isinstance(request, t.StoreSnapshot):
            self._last_step, self._kept = request.save.step, None
            if self._is_hurried:
                self._worker.send(c.Hurry())
        self._worker.send(request)

    def _to_grouper(self, message: Message) -> None:
        self._report_ranks()
        self._deliver([(0, message)])

    def _report_ranks(self) -> None:
        """Not before some rank saves, so that a job without checkpoints sends nothing."""
        if not self._has_told_ranks:
            self._has_told_ranks = True
            self._deliver([(0, c.PodRanks(self._position, tuple(self._ranks)))])
            self._deliver([(0, c.RanksEnded((rank,), how)) for rank, how in self._ended.items()])

    def _deliver(self, messages: list[tuple[int, Message]]) -> None:
        """Later, so that no handler runs inside another."""
        soon = asyncio.get_running_loop().call_soon
        for position, message in messages:
            if position == self._position:
                soon(self._receive, message)
            else:
                soon(self._pod.send, Relay(self.number, position, wire.encode(message).decode()))

    def _receive(self, message: Message) -> None:
        match message:
            case c.SaveBegun(save, call):
                self._report_ranks()
                self._undecided[save] = _Undecided(call.counts)
                self._pause = _FIRST_PAUSE
                if self._asking:
                    self._asking.cancel()
                self._asking = self._pod.background(self._ask_for_counts())
                if call.volume:
                    self._worker.send(message)
            case c.TakeSnapshot():
                self._snapshot(message)
            case c.AnswerRanks(ranks, outcome, text):
                for rank in self._calls.keys() & ranks:
                    self._calls[rank].is_working = True
                    self._answer(rank, c.CheckpointAnswer(self._calls[rank].id, outcome, text))
                    if outcome != c.Outcome.WORKING:
                        del self._calls[rank]
            case c.InspectPath():
                self._worker.send(replace(message, path=str(self._scratch / message.path)))
            case c.SaveIsInspected(save):
                self._undecided.get(save, _Undecided({})).wait = _WAIT_FOR_INSPECTION
            case c.SaveIsWhole(save) | c.SaveIsVoid(save):
                self._undecided.pop(save, None)
                if save in self._held:
                    self._worker.send(message)
            case c.SavesAreUnclear():
                self._last_step = self._last_step or 0
                self._worker.send(message)
            case _ if self._grouper:
                self._grouper.handle(time.monotonic(), message)
                self._advance_soon(self._grouper)

    def _advance_soon(self, grouper: Grouper) -> None:
        """A look at every rank for each rank's message would be quadratic, so looks get a fifth of the time at most."""

        def advance() -> None:
            began = time.monotonic()
            self._deliver(grouper.advance(began))
            self._is_advancing, self._look_time = False, time.monotonic() - began

        if not self._is_advancing:
            self._is_advancing = True
            asyncio.get_running_loop().call_later(min(4 * self._look_time, _LONGEST_PAUSE), advance)

    def _snapshot(self, order: c.TakeSnapshot) -> None:
        askers = {rank for source in order.sources for rank in source.ranks}
        absent = [rank.worker.process.pid for n, rank in self._ranks.items() if rank.worker and n not in askers]
        self._snapshots.add((order.save, order.part))
        self._held.add(order.save)
        self._last_step = order.save.step
        if self._is_hurried:
            self._worker.send(c.Hurry())
        self._worker.send(
            replace(
                order,
                sources=tuple(replace(source, path=str(self._scratch / source.path)) for source in order.sources),
                called_at=max((call.at for rank, call in self._calls.items() if rank in askers), default=0.0),
                absent_pids=tuple(absent) if order.early else (),
            )
        )

    async def _ask_for_counts(self) -> None:
        """Often at first, since a saver may be waiting to hear that its pod's other ranks are not coming."""
        while True:
            await asyncio.sleep(self._pause)
            self._pause = min(1.3 * self._pause, _LONGEST_PAUSE)
            watched = [each for each in self._undecided.values() if each.counts]
            behind = {rank for each in watched for rank in self._ranks.keys() - each.went_on - self._ended.keys()}
            if not behind:
                return
            for rank in behind - self._calls.keys():
                with contextlib.suppress(OSError):
                    bell = os.open(self._ranks[rank].directory / DOORBELL, os.O_WRONLY | os.O_NONBLOCK)
                    try:
                        os.write(bell, COUNTS_WANTED)
                    finally:
                        os.close(bell)

    def _compare(self, rank: int, counts: dict[str, int]) -> None:
        for save, each in self._undecided.items():
            if rank not in each.went_on and is_further(counts, each.counts):
                each.went_on.add(rank)
                self._to_grouper(c.RanksWentOn(save, (rank,)))

    def _end(self, ranks: list[int], how: c.Ending) -> None:
        new = tuple(rank for rank in ranks if rank not in self._ended)
        self._ended.update(dict.fromkeys(new, how))
        if new and self._has_told_ranks:
            self._to_grouper(c.RanksEnded(new, how))

    def _from_worker(self, message: Message) -> None:
        match message:
            case Progressed():
                self._pod.send(message)
            case c.CheckpointAnswer():
                if asker := self._fetches.pop(message.id, None):
                    self._answer(asker[0], replace(message, id=asker[1]))
            case c.WorkMoved():
                working = [(rank, call.id) for rank, call in self._calls.items() if call.is_working]
                for rank, id in (*working, *self._fetches.values()):
                    self._answer(rank, c.CheckpointAnswer(id, c.Outcome.WORKING))
            case _:
                if isinstance(message, c.SnapshotTaken):
                    self._snapshots.discard((message.save, message.part))
                self._to_grouper(message)

    def _worker_lost(self, text: str) -> None:
        for id in list(self._fetches):
            self._from_worker(c.CheckpointAnswer(id, c.Outcome.UNAVAILABLE, text))
        for save, part in list(self._snapshots):
            self._from_worker(c.SnapshotTaken(save, part, c.Outcome.UNAVAILABLE, text))

    def _answer(self, rank: int, answer: c.CheckpointAnswer) -> None:
        if worker := self._ranks[rank].worker:
            worker.link.send(answer)
