"""Returned files, as a pod's agent sees to them."""

from __future__ import annotations

import asyncio
import signal
import time

from ...agent.context import Pod
from ...agent.ranks import Rank
from ...agent.service import Service
from ...protocol import wire
from ...protocol.failure import Failed, Failure
from ...protocol.messages import AllReturned, CollectFiles, FilesCollected, RankReturned, Relay, RoundFailed, Start
from ...protocol.rank_messages import OTHERS_AT_WORK
from ...protocol.steps import Step
from ...protocol.wire import Message
from ...settings.values import format_duration
from ...storage.outage import OUTAGE_TIMEOUT
from ...system.logs import ProcessLog, log
from ...system.spawner import ChildProcess
from ..core import datasets
from ..core.datasets import DatasetsReturned
from ..core.records import CollectorAnswer, CollectorAwaits, CollectorOrder, RankFolders
from . import collector


class Collecting(Service):
    """Starts no process for a task that returns no file."""

    def __init__(self, pod: Pod) -> None:
        super().__init__(pod)
        self._began = time.time()
        self._start: Start | None = None
        self._ranks: list[Rank] = []
        self._folders: dict[int, RankFolders] = {}
        self._datasets: list[DatasetsReturned] = []
        self._collector: ChildProcess | None = None
        self._step: asyncio.Task[None] | None = None

    def round_started(self, start: Start, ranks: list[Rank]) -> None:
        self._start, self._ranks, self._folders, self._datasets = start, ranks, {}, []

    def from_rank(self, rank: Rank, message: Message) -> None:
        if isinstance(message, RankFolders) and rank in self._ranks:
            self._folders[rank.number] = message
        elif isinstance(message, DatasetsReturned) and rank in self._ranks and self._start:
            self.pod.send(Relay(self._start.round, 0, wire.encode(message).decode()))
        elif isinstance(message, RankReturned):
            self.pod.send(message)

    def from_coordinator(self, message: Message) -> None:
        if self._start is None or getattr(message, "round", None) != self._start.round:
            return
        if isinstance(message, AllReturned):
            self._ranks[0].directory.joinpath(OTHERS_AT_WORK).unlink(missing_ok=True)
            for warning in datasets.warnings(self._datasets):
                log.warning(warning)
            self._datasets.clear()
        elif isinstance(message, Relay) and isinstance(sent := wire.decode(message.line.encode()), DatasetsReturned):
            self._datasets.append(sent)
        elif isinstance(message, CollectFiles):
            self._step = self.pod.background(self._collect(self._start, message))

    async def round_ended(self, deadline: float) -> None:
        self._start = None
        if self._step:
            self._step.cancel()
            await asyncio.wait([self._step])
        if self._collector:
            self._collector.link.close()
            self._collector.process.signal(signal.SIGKILL)
            await self._collector.output_tail()
        self._collector = self._step = None

    async def _collect(self, start: Start, request: CollectFiles) -> None:
        try:
            self._collector = self._collector or await self._begin(start, request)
            await self._ask(self._collector, request)
        except Failed as error:
            self.pod.send(RoundFailed(start.round, error.failure))
        except OSError as error:
            self.pod.send(RoundFailed(start.round, self._failure(str(error))))
        else:
            self.pod.send(FilesCollected(start.round, request.step))

    async def _begin(self, start: Start, request: CollectFiles) -> ChildProcess:
        pod, timeouts = self.pod, self.pod.settings.timeouts
        pod.step = Step.STORING_FILES
        self._collector = worker = await pod.spawner.start(
            collector.__name__, "outputs", ProcessLog("multigpu"), lasting=True
        )
        folders = tuple(self._folders[number] for number in sorted(self._folders))
        worker.link.send(CollectorOrder(request.prefix, start.position, request.pods, folders, self._began))
        # Native code may flush its files only as the process exits, and only then are its children known to stay.
        exits = [asyncio.ensure_future(rank.worker.process.wait()) for rank in self._ranks if rank.worker]
        await asyncio.wait(exits, timeout=timeouts.shutdown)
        pids = tuple(process.pid for process in pod.tree.orphans())
        await self._ask(worker, CollectorAwaits(pids, timeouts.shutdown, timeouts.idle))
        await pod.tree.sweep()
        return worker

    async def _ask(self, worker: ChildProcess, request: Message) -> None:
        timeouts = self.pod.settings.timeouts
        timeout = OUTAGE_TIMEOUT + max(timeouts.startup, 2 * timeouts.shutdown)
        worker.link.send(request)
        try:
            while not isinstance(answer := await asyncio.wait_for(worker.link.receive(), timeout), CollectorAnswer):
                if answer is None:
                    raise Failed(self._failure("its process died").with_output_tail(await worker.output_tail()))
        except asyncio.TimeoutError:
            raise Failed(self._failure(f"no byte has moved for {format_duration(timeout)}")) from None
        if answer.error:
            raise Failed(self._failure(answer.error, recoverable=answer.recoverable))

    def _failure(self, reason: str, *, recoverable: bool = True) -> Failure:
        name = self.pod.identity.name
        return Failure(
            "OutputsIncomplete",
            f"pod {name} could not store its files of the task's outputs: {reason}.",
            "finish writing before the task returns, and check that the pod can read the files and write the store.",
            recoverable=recoverable,
            pod=name,
        )
