"""One round's checkpoint calls in one pod: gathers the ranks for each save, and passes the work to the worker."""

from __future__ import annotations

import asyncio
import itertools
import signal
import time
from dataclasses import replace
from pathlib import Path

from ..checkpoints import messages as c
from ..checkpoints.attempts import Attempt
from ..checkpoints.format import Name
from ..failure import name_ranks
from ..gang.messages import Progressed, RankFinished, Resumed, Start
from ..pod.context import Pod
from ..pod.logs import ProcessLog, log
from ..pod.ranks import Rank
from ..pod.spawner import Worker
from ..settings.values import format_duration
from ..wire import Message

_WORKER_ENTRY = "flytekitplugins.multigpu.checkpoints.worker"
_NOTICE_AFTER = 30.0
# Ranks may use up `shutdown`. This much more still leaves a pod time to store the verdict.
_LAST_CHANCE = 2.0
# File times come from a clock that runs up to a tick behind.
_CLOCK_TICK = 0.02
_RULE = "Every rank must call checkpoints.save, with the same step"


class CheckpointRound:
    def __init__(self, pod: Pod, attempt: Attempt, directory: Path, start: Start, ranks: list[Rank]) -> None:
        self._pod = pod
        self._ranks = {rank.number: rank for rank in ranks}
        patience, began = c.outage_patience(pod.settings.limits), time.time() - _CLOCK_TICK
        self._order = c.KeepCheckpoints(
            attempt, start.round, start.position, start.pods, str(directory), began, patience
        )
        self._waiting: dict[int, c.SaveWanted] = {}
        self._notice_at = 0.0
        self._finished: set[int] = set()
        self._last: Name | None = None
        self._ids = itertools.count()
        self._askers: dict[int, dict[int, int]] = {}
        """For each request to the worker, the ranks that await its answer, with their own ids for it."""
        self._worker: Worker | None = None
        self._serving: asyncio.Task[None] | None = None
        self._unsent: list[Message] = []

    def from_rank(self, rank: Rank, message: c.SaveWanted | c.LatestWanted | RankFinished) -> None:
        if rank is not self._ranks.get(rank.number):
            return
        if isinstance(message, c.LatestWanted):
            self._send(c.LatestWanted(self._expect({rank.number: message.id})))
            return
        if isinstance(message, RankFinished):
            self._finished.add(rank.number)
        else:
            if not self._waiting:
                self._notice_at = time.monotonic() + min(_NOTICE_AFTER, self._pod.settings.limits.hang / 2)
            self._waiting[rank.number] = message
        self.look_at_waiting_ranks()

    def look_at_waiting_ranks(self) -> None:
        """The snapshot waits for all the pod's ranks, because until then one may still be writing."""
        if not self._waiting:
            return
        missing = self._ranks.keys() - self._waiting.keys()
        steps = sorted({request.step for request in self._waiting.values()})
        if gone := missing & self._finished:
            self._refuse(f"{name_ranks(gone)} returned from the task without saving step {steps[0]}. {_RULE}")
        elif not missing and len(steps) > 1:
            self._refuse(f"The ranks of one pod are saving different steps, from {steps[0]} to {steps[-1]}. {_RULE}")
        elif not missing:
            self._begin_save(steps[0])
        elif time.monotonic() > self._notice_at:
            self._notice_at = float("inf")
            log.warning(f"The save of step {steps[0]} is waiting for {name_ranks(missing)}. {_RULE}.")

    async def finish(self, deadline: float) -> None:
        if self._serving is None:
            return
        self._send(c.FinishUploads())
        serving = self._serving
        if self._last:
            await asyncio.wait([serving], timeout=max(deadline - time.monotonic(), _LAST_CHANCE))
        if not serving.done():
            serving.cancel()
            if self._last:
                limit = format_duration(self._pod.settings.limits.shutdown)
                log.warning(
                    f"Giving up on the upload of step {self._last.step}, which did not end within `shutdown` "
                    f"({limit}). The last complete checkpoint stands."
                )
            await asyncio.wait([serving])

    def _begin_save(self, step: int) -> None:
        waiting, self._waiting = self._waiting, {}
        askers = {number: request.id for number, request in waiting.items()}
        self._answer(askers, c.CheckpointAnswer(0, "begun"))
        self._last = Name.following(self._last, self._order.round, step)
        paths = tuple(waiting[number].path for number in sorted(waiting))
        self._send(c.SnapshotWanted(self._expect(askers), self._last.era, step, paths))

    def _refuse(self, reason: str) -> None:
        waiting, self._waiting = self._waiting, {}
        self._answer({n: request.id for n, request in waiting.items()}, c.CheckpointAnswer(0, "misuse", reason))

    def _expect(self, askers: dict[int, int]) -> int:
        id = next(self._ids)
        self._askers[id] = askers
        return id

    def _answer(self, askers: dict[int, int], answer: c.CheckpointAnswer) -> None:
        for number, id in askers.items():
            if worker := self._ranks[number].worker:
                worker.link.send(replace(answer, id=id))

    def _send(self, message: Message) -> None:
        if self._worker:
            self._worker.link.send(message)
            return
        self._unsent.append(message)
        self._serving = self._serving or self._pod.background(self._serve())

    async def _serve(self) -> None:
        trouble = "died"
        try:
            await self._run_worker()
        except OSError as error:
            trouble = f"could not start ({error})"
        self._worker = self._serving = None
        self._unsent.clear()
        text = f"The process that keeps the checkpoints of pod {self._pod.identity.name} {trouble}"
        while self._askers:
            self._answer(self._askers.popitem()[1], c.CheckpointAnswer(0, "unavailable", text))

    async def _run_worker(self) -> None:
        worker = await self._pod.spawner.start(_WORKER_ENTRY, "checkpoints", ProcessLog("multigpu"), lasting=True)
        try:
            self._worker = worker
            for message in (self._order, *self._unsent):
                worker.link.send(message)
            async for message in worker.link:
                if isinstance(message, Progressed | Resumed):
                    self._pod.send(message)
                elif isinstance(message, c.CheckpointAnswer):
                    self._answer(self._askers.pop(message.id), message)
            if await worker.process.wait() != 0:
                log.warning(
                    "The process that keeps the checkpoints died, and any upload with it. The next save is safe."
                )
            await worker.last_words()
        finally:
            worker.process.signal(signal.SIGKILL)
            worker.link.close()
