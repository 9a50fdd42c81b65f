"""A pod's part in the job, lead or not: get ready, then run and stop rounds as the coordinator says."""

from __future__ import annotations

import asyncio
import shutil
import time
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from ..protocol import messages as m
from ..protocol.failure import Failed, Failure, setup_error
from ..protocol.steps import Step
from ..protocol.wire import Message
from ..system import disk, memory, round_folders
from ..system.logs import log, remove_old_files
from .context import Pod
from .launcher import RankLauncher
from .preparation import prepare
from .ranks import Rank, RankGroup
from .service import Service


class RoundRunner:
    def __init__(self, pod: Pod, launcher: RankLauncher, services: Sequence[Service]) -> None:
        self._pod = pod
        self._launcher = launcher
        self._services = services
        self._readiness: m.Ready | m.Unfit | None = None
        self._group: RankGroup | None = None
        self._starting: list[asyncio.Task[None]] = []
        self._stopping: asyncio.Task[None] | None = None
        self._working_directory = Path.cwd()
        self._full_disk = ""
        self.leaving = False

    async def prepare(self, fault: Failure | None = None) -> None:
        """`fault` is one that was found before the agent could report it."""
        try:
            if fault:
                raise Failed(fault)
            ready = await prepare(self._pod, self._launcher)
            for service in self._services:
                await service.pod_prepared(ready)
            self._readiness, self._pod.step = ready, Step.READY
        except Failed as error:
            self._readiness, self._pod.step = m.Unfit(error.failure), error.failure.summary
        self._pod.send(self._readiness)

    def introduce(self) -> None:
        """Tells a new connection what the coordinator must know."""
        self.beat()
        if self.leaving:
            self._pod.send(m.Leaving())
        elif self._stopping and not self._stopping.done():
            self._stopping.add_done_callback(lambda _: self.introduce())  # Rounds do not overlap, under any lead.
        elif self._readiness:
            self._pod.send(self._readiness)

    def beat(self) -> None:
        self._pod.send(m.Heartbeat(self._pod.step, *memory.usage()))
        self._look_at_disks(self._pod.directory.parent)
        if self._pod.unfinished_work:
            self._pod.send(m.Finishing(self._pod.unfinished_work[0]))
        for service in self._services:
            service.beat()

    def handle(self, message: Message) -> None:
        if isinstance(message, m.Open) and not self.leaving:
            self._begin(message.round, self._open(message))
        elif isinstance(message, m.Start) and not self.leaving:
            self._begin(message.round, self._start(message))
        elif isinstance(message, m.Stop):
            self.stop(message.stop_reason).add_done_callback(lambda _: self._pod.send(m.Stopped(message.round)))
        for service in self._services:
            service.from_coordinator(message)

    def leave(self) -> None:
        self.leaving = True
        self._pod.leave_deadline = time.monotonic() + self._pod.settings.timeouts.shutdown
        self._pod.send(m.Leaving())
        self.stop(m.StopReason.PREEMPTED)

    def stop(self, stop_reason: m.StopReason) -> asyncio.Task[None]:
        """The first call of a round decides the manner."""
        if self._stopping is None:
            if self._group:
                self._group.mute()
            for task in self._starting:
                task.cancel()
            self._stopping = self._pod.background(self._stop(stop_reason))
        return self._stopping

    def _begin(self, round: int, work: Coroutine[Any, Any, None]) -> None:
        async def reporting_failure() -> None:
            try:
                await work
            except Failed as error:
                self._pod.send(m.RoundFailed(round, error.failure))
            except OSError as error:
                summary = f"pod {self._pod.identity.name} could not start its ranks: {error}"
                self._pod.send(m.RoundFailed(round, setup_error(summary, recoverable=True)))

        self._stopping = None
        self._starting.append(self._pod.background(reporting_failure()))

    async def _open(self, request: m.Open) -> None:
        disk.make_room(self._pod.directory)
        self._pod.send(m.Opened(request.round, await self._launcher.open(self._pod, request)))

    async def _start(self, start: m.Start) -> None:
        await asyncio.to_thread(self._tidy, start)
        self._pod.step, self._pod.has_run = Step.RUNNING, True
        self._full_disk = ""
        self._pod.send(m.DiskFull(""))
        self._group = group = RankGroup(self._pod, start, self._from_rank)
        shared = {name: value for s in self._services for name, value in s.rank_environment(start).items()}
        for service in self._services:
            service.round_started(start, group.ranks)
        await group.launch(lambda rank: {**self._launcher.rank_environment(self._pod, start, rank), **shared})

    def _tidy(self, start: m.Start) -> None:
        """Not when a round ends: the last one's folders may hold what a local run's caller has been told of."""
        round_folders.remove_all(self._pod.directory)
        if not self._pod.settings.log_dir:
            remove_old_files(self._pod.log_directory, start.assignment.ranks)
        disk.make_room(self._pod.directory)

    def _from_rank(self, rank: Rank, message: Message) -> None:
        if isinstance(message, m.RoundFailed):
            self._look_at_disks(self._pod.directory.parent, self._working_directory)
        for service in self._services:
            service.from_rank(rank, message)

    def _look_at_disks(self, *directories: Path) -> None:
        """What was full stays so for the round, since a rank's exit may free the room that it lacked."""
        if not self._full_disk and (full := next(filter(disk.is_full, directories), None)):
            self._full_disk = str(full)
            log.warning(f"The disk is full at {full}.")
            self._pod.send(m.DiskFull(self._full_disk))

    async def _stop(self, stop_reason: m.StopReason) -> None:
        deadline = time.monotonic() + self._pod.settings.timeouts.shutdown
        await asyncio.gather(*self._starting, return_exceptions=True)
        self._starting.clear()
        group, self._group = self._group, None
        if group:
            if stop_reason is m.StopReason.PREEMPTED:
                log.info("Passing SIGTERM on to the ranks.")
            await group.stop(stop_reason, deadline)
        await self._pod.tree.sweep()
        if group:
            await asyncio.gather(group.flush_output(), *(service.round_ended(deadline) for service in self._services))
            await asyncio.to_thread(shutil.rmtree, group.ranks[0].directory.parent, ignore_errors=True)
            self._pod.step = Step.READY
